"""A model for `DefaultTrainer.test` that detects in tiles, as `predict` does."""

from functools import cached_property
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import nn

from ...data.images.decoding import read_record_image
from ...evaluation.detections import Detections
from ...inference.predictor import Predictor
from ...inference.tiles import detect_in_tiles


class TiledModel(nn.Module):
    """Reads each example's file again, because the example's image is downscaled."""

    def __init__(self, cfg: CfgNode, model: nn.Module) -> None:
        super().__init__()
        self.cfg, self.model = cfg, model
        self.training = model.training

    @cached_property
    def predictor(self) -> Predictor:
        """Built on first use, when the model is in evaluation mode."""
        return Predictor(self.model, self.cfg)

    def forward(self, examples: list[dict[str, Any]]) -> list[dict[str, Instances]]:
        results, tile_size = [], self.cfg.INPUT.TILE_SIZE
        for example in examples:
            pixels = read_record_image(example, self.cfg.INPUT.PIXEL_RANGE)
            detections = detect_in_tiles(self._detect, pixels, tile_size, self.predictor.batch_size)
            results.append({"instances": detections.to_instances(pixels.shape[:2])})
        return results

    def _detect(self, images: list[np.ndarray]) -> list[Detections]:
        return list(map(Detections.from_instances, self.predictor.submit(images)()))
