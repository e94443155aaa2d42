"""Detection in overlapping tiles, for objects that vanish when a large image is scaled down."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torchvision.ops import batched_nms

from ..ops.eiou import area, intersection
from .objects import Detection

_OVERLAP_FRACTION = 0.25
# A box within this fraction of the tile size from a tile's inner edge counts as truncated.
_EDGE_FRACTION = 0.01
_DUPLICATE_THRESHOLD = 0.5

Detect = Callable[[list[np.ndarray]], list[list[Detection]]]


def detect_in_tiles(
    detect: Detect, pixels: np.ndarray, tile_size: int, batch_size: int = 1
) -> list[Detection]:
    """Detect in the downscaled image and in overlapping tiles, and merge the results.

    Args:
        detect: maps a list of images to the detections of each.
        pixels: uint8 [H, W, 3]
        tile_size: the side of a tile in pixels.
        batch_size: the number of tiles for each call of `detect`.

    Returns:
        The detections in the coordinates of `pixels`, by descending score.
    """
    height, width = pixels.shape[:2]
    overview = detect([pixels])[0]
    if max(height, width) <= tile_size:
        return overview
    overlap = tile_size * _OVERLAP_FRACTION
    # An object smaller than the overlap is complete in some tile, at a higher resolution.
    complete = [detection for detection in overview if max(_get_box_size(detection)) > overlap]
    fragments = []
    corners = [
        (x, y)
        for y in _compute_tile_starts(height, tile_size)
        for x in _compute_tile_starts(width, tile_size)
    ]
    for batch_start in range(0, len(corners), batch_size):
        batch = corners[batch_start : batch_start + batch_size]
        for (x, y), tile_detections in zip(
            batch, detect([pixels[y : y + tile_size, x : x + tile_size] for x, y in batch])
        ):
            for detection in (detection.translate(x, y) for detection in tile_detections):
                truncated_axes = [
                    axis
                    for axis, start in enumerate((x, y))
                    if _is_truncated(detection, axis, start, tile_size, (width, height)[axis])
                ]
                if not truncated_axes:
                    complete.append(detection)
                elif all(
                    _get_box_size(detection)[axis] > overlap * (1 - 4 * _EDGE_FRACTION)
                    for axis in truncated_axes
                ):
                    fragments.append(detection)
    complete = _suppress_duplicates(complete)
    return _suppress_duplicates(
        complete + _merge_fragments(_drop_covered_fragments(fragments, complete))
    )


def count_passes(height: int, width: int, tile_size: int) -> int:
    """Return the number of images that `detect_in_tiles` passes to `detect`."""
    tile_count = math.prod(len(_compute_tile_starts(side, tile_size)) for side in (height, width))
    return tile_count + 1 if tile_count > 1 else 1


def _compute_tile_starts(length: int, tile_size: int) -> list[int]:
    count = math.ceil(max(length - tile_size, 0) / (tile_size * (1 - _OVERLAP_FRACTION))) + 1
    return np.linspace(0, max(length - tile_size, 0), count).round().astype(int).tolist()


def _get_box_size(detection: Detection) -> tuple[float, float]:
    return detection.box[2] - detection.box[0], detection.box[3] - detection.box[1]


def _is_truncated(detection: Detection, axis: int, start: int, tile_size: int, length: int) -> bool:
    margin, end = tile_size * _EDGE_FRACTION, start + tile_size
    return (start > 0 and detection.box[axis] < start + margin) or (
        end < length and detection.box[axis + 2] > end - margin
    )


def _stack_boxes_and_labels(detections: list[Detection]) -> tuple[torch.Tensor, torch.Tensor]:
    boxes = torch.tensor([detection.box for detection in detections], dtype=torch.float64).view(
        -1, 4
    )
    return boxes, torch.tensor([detection.label for detection in detections], dtype=torch.long)


def _suppress_duplicates(detections: list[Detection]) -> list[Detection]:
    boxes, labels = _stack_boxes_and_labels(detections)
    scores = boxes.new_tensor([detection.score for detection in detections])
    return [detections[index] for index in batched_nms(boxes, scores, labels, _DUPLICATE_THRESHOLD)]


def _drop_covered_fragments(
    fragments: list[Detection], complete: list[Detection]
) -> list[Detection]:
    """Return the `fragments` that no `complete` detection of their class mostly covers."""
    boxes, labels = _stack_boxes_and_labels(complete)
    return [
        detection
        for detection, box in zip(fragments, _stack_boxes_and_labels(fragments)[0])
        if not (
            intersection(box, boxes[labels == detection.label]) > _DUPLICATE_THRESHOLD * area(box)
        ).any()
    ]


def _merge_fragments(fragments: list[Detection]) -> list[Detection]:
    """Merge the `fragments` that overlap and have the same extent along the tile edge."""
    merged: list[Detection] = []
    for detection in fragments:
        while other := next((other for other in merged if _is_same_object(detection, other)), None):
            merged = [fragment for fragment in merged if fragment is not other]
            box = (
                *map(min, detection.box[:2], other.box[:2]),
                *map(max, detection.box[2:], other.box[2:]),
            )
            mask = detection.mask and other.mask and detection.mask.union(other.mask)
            detection = detection._replace(
                box=box, score=max(detection.score or 0, other.score or 0), mask=mask
            )
        merged.append(detection)
    return merged


def _is_same_object(first: Detection, second: Detection) -> bool:
    overlap_fractions = []
    for axis in (0, 1):
        lows, highs = (
            (first.box[axis], second.box[axis]),
            (first.box[axis + 2], second.box[axis + 2]),
        )
        overlap_fractions.append(
            (min(highs) - max(lows)) / min(_get_box_size(first)[axis], _get_box_size(second)[axis])
        )
    return (
        first.label == second.label and min(overlap_fractions) > 0 and max(overlap_fractions) > 0.7
    )
