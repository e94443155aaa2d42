"""Comparison of a fast path's results with a reference's.

Each `compare_*` function returns errors by name, as fractions of a tolerance. The tolerances allow
for rounding in half precision. A reference that is not finite is skipped.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ..backends import Backend
from ..ops.geometry import get_geometry
from ..structures.padded import PaddedDetections

_LOSS_TOLERANCE = 0.05
_TENSOR_TOLERANCE = 0.3
_SCORE_RATIO_TOLERANCE = 1.35
_MASK_TOLERANCE = 0.1
_UNMATCHED_DETECTION_TOLERANCE = 0.2
_BOX_TOLERANCE = 0.02


class BackendMismatchError(RuntimeError):
    """A fast path's result differs from its reference by more than rounding explains."""


def check_errors(errors: dict[str, float]) -> None:
    """Raise BackendMismatchError if an error exceeds its tolerance or is NaN."""
    if failures := [f"{name} ({error:.1f}x)" for name, error in errors.items() if not error <= 1]:
        raise BackendMismatchError(f"Errors exceed their tolerance in {', '.join(failures)}.")


def compare_losses(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    values = {name: (float(actual[name]), float(loss)) for name, loss in expected.items()}
    floor = 0.05 * sum(abs(reference) for _, reference in values.values()) + 1e-12
    return {
        name: abs(value - reference) / (abs(reference) + floor) / _LOSS_TOLERANCE
        for name, (value, reference) in values.items()
        if math.isfinite(floor)
    }


def compare_tensors(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    """The relative error by the first two segments of each name, such as "roi_heads.box_pooler"."""
    squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    for name, reference in expected.items():
        component = ".".join(name.split(".")[:2]).rstrip("0123456789")
        norms = torch.stack([(actual[name] - reference).norm(), reference.norm()])
        squares[component] += norms.cpu().double() ** 2
    # Without a floor, a component with a negligible gradient would count its rounding as an error.
    floor = 1e-6 * sum(float(norm) for _, norm in squares.values()) + 1e-30
    return {
        component: float(error / (norm + floor)) ** 0.5 / _TENSOR_TOLERANCE
        for component, (error, norm) in squares.items()
        if math.isfinite(floor)
    }


def compare_detections(actual: PaddedDetections, expected: PaddedDetections) -> dict[str, float]:
    """The fraction of both sides' detections that have no counterpart on the other side."""
    is_matched = torch.cat(
        [
            _find_matched(first, second, image)
            for first, second in ((actual, expected), (expected, actual))
            for image in range(len(first.boxes))
        ]
    )
    fraction = float((~is_matched).sum()) / max(len(is_matched), 10)
    return {"detections": fraction / _UNMATCHED_DETECTION_TOLERANCE}


def _find_matched(first: PaddedDetections, second: PaddedDetections, image: int) -> Tensor:
    """Return whether each detection of `first` has a counterpart in `second`.

    The match is loose, because rounding changes which boxes pass NMS and the detection limit.
    """
    own, other = (image, first.is_valid[image]), (image, second.is_valid[image])
    boxes, other_boxes = first.boxes[own][:, None], second.boxes[other]
    distance = (boxes - other_boxes).abs().amax(2)
    ratio = (first.scores[own][:, None] + 1e-6) / (second.scores[other] + 1e-6)
    has_similar_score = (ratio < _SCORE_RATIO_TOLERANCE) & (1 / ratio < _SCORE_RATIO_TOLERANCE)
    is_same = has_similar_score & (first.classes[own][:, None] == second.classes[other])
    is_same &= (get_geometry(boxes).compute_iou(boxes, other_boxes) > 0.4) | (distance < 2)
    is_matched = is_same.any(1) | has_similar_score[:, -1:].any(1)
    if first.masks is not None and second.masks is not None:
        rows, columns = (is_same & (distance < 1)).nonzero().unbind(1)
        difference = (first.masks[own][rows] - second.masks[other][columns]).abs().mean((1, 2))
        is_matched[rows[~(difference <= _MASK_TOLERANCE)]] = False
    return is_matched


def compare_matching(
    backend: Backend, reference: Backend, boxes: Iterable[Tensor]
) -> dict[str, float]:
    """The fraction of boxes that are matched differently, with every 20th as an object."""
    fraction = 0.0
    for image_boxes in filter(len, boxes):
        objects = image_boxes[None, ::20]
        arguments = objects, image_boxes.new_full((1,), objects.shape[1]).long(), image_boxes[None]
        actual, expected = (
            torch.stack(
                [*side.find_overlaps(*arguments, 0.5, 0.0), side.assign_objects(*arguments)]
            )
            for side in (backend, reference)
        )
        is_same = torch.isclose(actual, expected, rtol=0, atol=1e-3).all(0)
        fraction = max(fraction, float((~is_same).float().mean()))
    return {"matching": fraction / _BOX_TOLERANCE}


def compare_nms(backend: Backend, reference: Backend, boxes: Iterable[Tensor]) -> dict[str, float]:
    """The fraction of boxes that only one backend keeps, in each image's Tensor[R, 4] `boxes`."""
    fraction = 0.0
    for image_boxes in filter(len, boxes):
        count = len(image_boxes)
        scores = -torch.arange(count, dtype=torch.float32, device=image_boxes.device)
        for power in (0.0, 0.5):
            arguments = image_boxes[None, None], scores[None, None], 0.41, power, count
            selections = backend.select_by_nms(*arguments), reference.select_by_nms(*arguments)
            actual, expected = (set(kept[is_valid].tolist()) for kept, is_valid in selections)
            # One pair at the threshold may be rounded to either side.
            fraction = max(fraction, (len(actual ^ expected) - 2) / max(len(expected), 1))
    return {"NMS": fraction / _BOX_TOLERANCE}
