"""Detection in overlapping tiles, for objects that are too small in a downscaled image."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import batched

import numpy as np
import torch

from ..evaluation.detections import Detections
from ..ops.eiou import area, intersection
from ..ops.geometry import get_geometry

_OVERLAP_FRACTION = 0.25
# A box within this fraction of the tile size from a tile's inner edge counts as truncated.
_EDGE_FRACTION = 0.01
_DUPLICATE_THRESHOLD = 0.5
# Two fragments are one object if they touch and share this fraction of one side.
_SHARED_SIDE_FRACTION = 0.7

Detect = Callable[[list[np.ndarray]], list[Detections]]


def detect_in_tiles(
    detect: Detect, pixels: np.ndarray, tile_size: int, batch_size: int = 1
) -> Detections:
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
    complete, fragments = [overview[_get_sides(overview).max(1) > overlap]], []
    corners = [
        (x, y)
        for y in _compute_tile_starts(height, tile_size)
        for x in _compute_tile_starts(width, tile_size)
    ]
    for batch in batched(corners, batch_size):
        tiles = [pixels[y : y + tile_size, x : x + tile_size] for x, y in batch]
        for corner, detections in zip(batch, detect(tiles)):
            detections = detections.translate(*corner)
            is_truncated = _find_truncated(detections, np.array(corner), tile_size, (width, height))
            is_whole = ~is_truncated.any(1)
            # A shorter fragment lies within the overlap, so another tile has all of it.
            is_long = _get_sides(detections) > overlap * (1 - 4 * _EDGE_FRACTION)
            complete.append(detections[is_whole])
            fragments.append(detections[~is_whole & (is_long | ~is_truncated).all(1)])
    unique = _suppress_duplicates(Detections.concatenate(complete))
    merged = _merge_fragments(_drop_covered_fragments(Detections.concatenate(fragments), unique))
    return _suppress_duplicates(Detections.concatenate([unique, *merged]))


def count_passes(height: int, width: int, tile_size: int) -> int:
    """Return the number of images that `detect_in_tiles` passes to `detect`."""
    tile_count = math.prod(len(_compute_tile_starts(side, tile_size)) for side in (height, width))
    return tile_count + 1 if tile_count > 1 else 1


def _compute_tile_starts(length: int, tile_size: int) -> list[int]:
    count = math.ceil(max(length - tile_size, 0) / (tile_size * (1 - _OVERLAP_FRACTION))) + 1
    return np.linspace(0, max(length - tile_size, 0), count).round().astype(int).tolist()


def _get_bounds(detections: Detections) -> np.ndarray:
    return get_geometry(detections.boxes).get_bounds(detections.boxes)


def _get_sides(detections: Detections) -> np.ndarray:
    """Return [N, 2], the width and height of each detection."""
    bounds = _get_bounds(detections)
    return bounds[:, 2:] - bounds[:, :2]


def _find_truncated(
    detections: Detections, start: np.ndarray, tile_size: int, image_sides: tuple[int, int]
) -> np.ndarray:
    """Return bool [N, 2]: whether each box touches an inner edge of the tile, along x and y."""
    bounds, margin, end = _get_bounds(detections), tile_size * _EDGE_FRACTION, start + tile_size
    touches_start = (start > 0) & (bounds[:, :2] < start + margin)
    return touches_start | ((end < image_sides) & (bounds[:, 2:] > end - margin))


def _suppress_duplicates(detections: Detections) -> Detections:
    arrays = detections.boxes, detections.scores, detections.labels
    boxes, scores, labels = map(torch.from_numpy, arrays)
    kept = get_geometry(boxes).suppress(boxes, scores, _DUPLICATE_THRESHOLD, 0.0, labels)
    return detections[kept.numpy()]


def _drop_covered_fragments(fragments: Detections, complete: Detections) -> Detections:
    """Return the `fragments` that no `complete` detection of their class mostly covers."""
    boxes, labels = torch.from_numpy(_get_bounds(complete)), torch.from_numpy(complete.labels)
    is_covered = [
        bool((intersection(box, boxes[labels == label]) > _DUPLICATE_THRESHOLD * area(box)).any())
        for box, label in zip(torch.from_numpy(_get_bounds(fragments)), fragments.labels.tolist())
    ]
    return fragments[~np.array(is_covered, bool)]


def _merge_fragments(fragments: Detections) -> list[Detections]:
    """Merge the `fragments` of each object. Returns one single-row `Detections` per object."""
    merged: list[Detections] = []
    for row in range(len(fragments)):
        current = fragments[[row]]
        while other := next((x for x in merged if _is_same_object(current, x)), None):
            merged = [x for x in merged if x is not other]
            boxes = np.concatenate([current.boxes, other.boxes])
            current = replace(
                current,
                boxes=get_geometry(boxes).enclose(boxes),
                scores=np.maximum(current.scores, other.scores),
                masks=current.masks and other.masks and [current.masks[0].union(other.masks[0])],
            )
        merged.append(current)
    return merged


def _is_same_object(first: Detections, second: Detections) -> bool:
    if first.labels[0] != second.labels[0]:
        return False
    (x1, y1, x2, y2), (u1, v1, u2, v2) = (_get_bounds(x)[0].tolist() for x in (first, second))
    shared_width = (min(x2, u2) - max(x1, u1)) / min(x2 - x1, u2 - u1)
    shared_height = (min(y2, v2) - max(y1, v1)) / min(y2 - y1, v2 - v1)
    smaller, larger = sorted([shared_width, shared_height])
    return smaller > 0 and larger > _SHARED_SIDE_FRACTION
