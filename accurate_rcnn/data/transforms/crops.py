"""The crops that a tiled or scale-jittered model trains on."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from ..records import Record, get_training_annotations

# Prediction also runs on the whole image, and relies on that pass for large objects.
_WHOLE_IMAGE_PROBABILITY, _LARGE_OBJECT_PROBABILITY = 0.1, 0.4
# Most tiles of a prediction are empty, so the model must also see arbitrary ones.
_UNIFORM_WINDOW_PROBABILITY = 0.2


class Window(NamedTuple):
    """A rectangle of whole pixels."""

    x: int
    y: int
    width: int
    height: int


def sample_view_size(boxes: np.ndarray, width: int, height: int, tile_size: int) -> tuple[int, int]:
    """Return the width and height of a tile, or at random those of the whole image.

    Args:
        boxes: [N, 4], the image's objects as (x1, y1, x2, y2).
        tile_size: `INPUT.TILE_SIZE`. With 0, no random number is drawn.
    """
    if not tile_size:
        return width, height
    has_large_objects = (boxes[:, 2:] - boxes[:, :2] > tile_size / 2).any()
    probability = _LARGE_OBJECT_PROBABILITY if has_large_objects else _WHOLE_IMAGE_PROBABILITY
    if np.random.random() < probability:
        return width, height
    return min(width, tile_size), min(height, tile_size)


def sample_window(boxes: np.ndarray, image_size: tuple[int, int], size: tuple[int, int]) -> Window:
    """Return a random window that usually contains one of `boxes`, at any position within it.

    Args:
        boxes: [N, 4], as (x1, y1, x2, y2).
        image_size, size: the width and height of the image and of the window, which is no larger.
    """
    limit = np.subtract(image_size, size)
    low, high = np.zeros(2), limit
    if len(boxes) and np.random.random() >= _UNIFORM_WINDOW_PROBABILITY:
        box = boxes[np.random.randint(len(boxes))]
        # The bounds swap for a box that is larger than the window, which then lies within it.
        low, high = np.sort([box[2:] - size, box[:2]], 0)
    x, y = np.random.uniform(low, high).round().clip(0, limit).astype(int).tolist()
    return Window(x, y, *size)


def list_tile_records(record: Record, tile_size: int) -> list[Record]:
    """Return a record for each cell of a grid of tiles that has objects, and at least one.

    They are for statistics: a cell has the objects whose centres are in it, in their image's
    coordinates. With a `tile_size` of 0 the only cell is `record`.
    """
    if not tile_size:
        return [record]
    sides = record["width"], record["height"]
    cell_counts = [math.ceil(side / tile_size) for side in sides]
    cells = defaultdict(list)
    for annotation in get_training_annotations(record):
        box = annotation["bbox"]
        centre = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
        cell = tuple(
            min(max(int(value / side * count), 0), count - 1)
            for value, side, count in zip(centre, sides, cell_counts)
        )
        cells[cell].append(annotation)
    tile: Any = record | {"width": min(sides[0], tile_size), "height": min(sides[1], tile_size)}
    return [tile | {"annotations": annotations} for annotations in cells.values()] or [tile]


def split_into_tiles(records: list[Record], tile_size: int) -> list[Record]:
    """Return `list_tile_records` of all `records`: the examples of one epoch."""
    return [tile for record in records for tile in list_tile_records(record, tile_size)]
