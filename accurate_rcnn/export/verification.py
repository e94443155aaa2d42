"""The comparison of an exported graph with its model."""

from collections.abc import Iterable

import numpy as np
import onnx
from detectron2.structures import Instances
from PIL import Image

from ..data.images.pixel_range import convert_to_8_bits
from ..errors import UserError
from ..inference.detector import Detector
from ..inference.onnx_model import OnnxModel
from ..structures.limits import DetectionLimits
from .graph import set_threshold

_MIN_AGREEMENT = 0.9


def verify_graph(
    detector: Detector, graph: onnx.ModelProto, images: Iterable[np.ndarray], threshold: float
) -> int:
    """Compare `graph` with `detector` in ONNX Runtime, and leave it set to `threshold`.

    Args:
        images: uint8 [H, W, 3] RGB images to compare on, in addition to two generated textures.

    Returns:
        The number of detections that were compared.

    Raises:
        UserError: the detections differ.
    """
    textures = [_generate_texture(240, 320), _generate_texture(451, 301)]
    # Threshold 0, because a trained model may otherwise detect nothing in a texture.
    compared_count = _compare_detections(detector, graph, textures[1:], 0.0)
    return compared_count + _compare_detections(detector, graph, [textures[0], *images], threshold)


def _generate_texture(height: int, width: int) -> np.ndarray:
    coarse = np.random.default_rng(height).integers(0, 256, (9, 9, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def _compare_detections(
    detector: Detector, graph: onnx.ModelProto, images: list[np.ndarray], threshold: float
) -> int:
    set_threshold(graph, threshold)
    model, matched_count, total_count = OnnxModel(graph, paste_masks=True), 0, 0
    for image in images:
        pixels, _ = model.fit_image(image)
        pixels = convert_to_8_bits(model.convert_to_input(pixels), model.pixel_range)
        actual = model.detect(pixels)
        (expected,) = detector.predictor.submit([pixels], DetectionLimits(threshold))()
        total_count += max(len(expected), len(actual))
        matched_count += sum(_has_match(actual, expected[i]) for i in range(len(expected)))
    # Rounding may move a detection across the threshold, or change which of two is suppressed.
    if total_count - matched_count > max((1 - _MIN_AGREEMENT) * total_count, 1):
        raise UserError(
            f"ONNX Runtime reproduces only {matched_count} of the model's {total_count} "
            "detections, so no file was written."
        )
    return total_count


def _has_match(actual: Instances, expected: Instances) -> bool:
    """Return whether one of `actual` is close to the single detection in `expected`."""
    box_errors = (actual.pred_boxes.tensor - expected.pred_boxes.tensor).abs().amax(1)
    candidates = actual[
        (box_errors < 0.002 * max(actual.image_size))
        & ((actual.scores - expected.scores).abs() < 0.01)
        & (actual.pred_classes == expected.pred_classes)
    ]
    if expected.has("pred_masks"):
        error_counts = (candidates.pred_masks != expected.pred_masks).sum((1, 2))
        return bool((error_counts <= 0.05 * expected.pred_masks.sum() + 8).any())
    return len(candidates) > 0
