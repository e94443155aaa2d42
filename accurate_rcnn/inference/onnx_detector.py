"""`Detector` for a file that `export` wrote."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from detectron2.structures import Instances

from ..config import get_default_config
from ..data.history import KEY_SIZE, History
from ..errors import UserError
from ..evaluation.detections import Detections
from ..log import logger
from ..modeling.limits import MODEL_LIMITS, DetectionLimits
from .detector import Detector, Threshold, resolve_threshold
from .onnx_model import OnnxModel, read_onnx_file
from .predictor import PendingResults, Predictor


class OnnxPredictor(Predictor):
    """Runs an exported graph, whose own threshold and limits cannot be exceeded."""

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

    def _is_asynchronous(self) -> bool:
        return False

    def submit(
        self, images: Sequence[np.ndarray], limits: DetectionLimits = MODEL_LIMITS
    ) -> PendingResults:
        threshold = self.require_threshold(float(limits.get_score_threshold(self.threshold)))
        return lambda: [self.model.detect(pixels, threshold) for pixels in images]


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
        self._has_reached_limit = False

    def _repeat_if_crowded(
        self, pixels: np.ndarray, instances: Instances, limits: DetectionLimits
    ) -> Detections:
        """The graph's limits are fixed, so this only logs the first crowded image."""
        limit = self.cfg.TEST.DETECTIONS_PER_IMAGE
        if (instances.scores >= self.threshold).sum() >= limit > 0 and not self._has_reached_limit:
            logger.info(f"An image may have more objects than the file's {limit}. Add --tile.")
            self._has_reached_limit = True
        return Detections.from_instances(instances)
