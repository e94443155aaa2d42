"""`Detector` for a file that `export` wrote."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from detectron2.structures import Instances

from ..config import get_default_config
from ..data.history import KEY_SIZE, History
from ..errors import UserError
from ..log import logger
from .detector import Detector, Threshold, resolve_threshold
from .limits import MODEL_LIMITS, Limits
from .objects import Detection, OutputFields, convert_to_detections
from .onnx_model import OnnxModel, read_onnx_file
from .predictor import PendingResults, paste_box_masks


class OnnxPredictor:
    """`Predictor`'s interface. The graph's own threshold and limits cannot be exceeded."""

    batch_size = 1

    def __init__(self, model: OnnxModel) -> None:
        self.model = model
        self.threshold = self.min_threshold = float(model.metadata["score_threshold"])

    def require_threshold(self, threshold: float) -> float:
        """Return `threshold`. Raises UserError if the graph drops scores above it."""
        if threshold < self.min_threshold:
            raise UserError(
                f"The threshold is {threshold:g}, but the file returns only scores above "
                f"{self.min_threshold:g}. Export it again with a lower --threshold."
            )
        return threshold

    def predict_stream[Source](
        self,
        sources: Iterable[Source],
        get_pixels: Callable[[Source], np.ndarray | None],
        paste_masks: bool = False,
        limits: Limits = MODEL_LIMITS,
    ) -> Iterator[tuple[Source, Instances | None]]:
        for source in sources:
            pixels = get_pixels(source)
            yield source, None if pixels is None else self._detect(pixels, paste_masks, limits)

    def submit(
        self,
        images: Sequence[np.ndarray],
        paste_masks: bool = False,
        limits: Limits = MODEL_LIMITS,
    ) -> PendingResults:
        return lambda: [self._detect(pixels, paste_masks, limits) for pixels in images]

    def _detect(self, pixels: np.ndarray, paste_masks: bool, limits: Limits) -> Instances:
        threshold = self.threshold if limits.threshold is None else limits.threshold
        instances = self.model.detect(pixels)
        instances = instances[instances.scores > self.require_threshold(threshold)]
        return paste_box_masks(instances, "cpu") if paste_masks else instances


class OnnxDetector(Detector):
    """Runs the file at `path` in ONNX Runtime, on the CPU. `Detector.load` builds one."""

    def __init__(self, path: Path, threshold: Threshold | None) -> None:
        self.model, self.checkpoint_path = OnnxModel(read_onnx_file(path)), path
        self.predictor = predictor = OnnxPredictor(self.model)
        metadata = self.model.metadata
        self.class_names = json.loads(metadata["class_names"])
        self.history = History(
            json.loads(metadata["held_out"]),
            np.frombuffer(base64.b64decode(metadata.get("trained_on", "")), np.uint8).reshape(
                -1, KEY_SIZE
            ),
            json.loads(metadata.get("class_selection", "[]")),
        )
        self.uses_int8 = "int8_loss" in metadata
        recommended = max(float(metadata["recommended_threshold"]), predictor.min_threshold)
        self.threshold = self.recommended_threshold = recommended
        if threshold is not None:
            threshold = predictor.require_threshold(resolve_threshold(threshold, recommended))
            self.threshold = predictor.threshold = threshold
        self.cfg = cfg = get_default_config()
        cfg.INPUT.PIXEL_RANGE = self.model.pixel_range
        cfg.INPUT.TILE_SIZE = int(metadata.get("tile_size", 0))
        cfg.TEST.DETECTIONS_PER_IMAGE = int(metadata["max_detections"])
        cfg.MODEL.MASK_ON = self.model.has_masks
        self._fields, self._has_reached_limit = OutputFields(self.model.has_masks, 0), False

    def _complete_detections(
        self, pixels: np.ndarray, instances: Instances, limits: Limits
    ) -> list[Detection]:
        limit = self.cfg.TEST.DETECTIONS_PER_IMAGE
        if (instances.scores >= self.threshold).sum() >= limit > 0 and not self._has_reached_limit:
            logger.info(f"An image may have more objects than the file's {limit}. Add --tile.")
            self._has_reached_limit = True
        return convert_to_detections(instances)
