"""A model for `DefaultTrainer.test` that detects in tiles, as `predict` does."""

from functools import cached_property
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import nn

from ..data.images import read_record_image
from ..inference.objects import (
    Detection,
    OutputFields,
    convert_to_detections,
    convert_to_instances,
    encode_masks,
)
from ..inference.predictor import Predictor
from ..inference.tiles import detect_in_tiles


class TiledModel(nn.Module):
    """Reads each example's file again, since the example's image is downscaled.

    Args:
        paste_masks: return `pred_masks`, which other evaluators than ours need, or `rle_masks`.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module, paste_masks: bool) -> None:
        super().__init__()
        self.cfg, self.model, self.paste_masks = cfg, model, paste_masks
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
            results.append({"instances": self._build_instances(detections, pixels.shape[:2])})
        return results

    def _detect(self, images: list[np.ndarray]) -> list[list[Detection]]:
        return list(map(convert_to_detections, self.predictor.submit(images)()))

    def _build_instances(self, detections: list[Detection], size: tuple[int, ...]) -> Instances:
        model = self.cfg.MODEL
        keypoint_count = model.KEYPOINT_ON * model.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS
        fields = OutputFields(model.MASK_ON and self.paste_masks, keypoint_count)
        instances = convert_to_instances(detections, size, fields)
        if model.MASK_ON and not self.paste_masks:
            instances.rle_masks = encode_masks(detections, size)
        return instances
