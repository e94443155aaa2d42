"""COCO masks (polygons, RLE and compressed RLE), validated before they reach pycocotools."""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from contourpy import contour_generator
from pycocotools import mask as mask_utils

from .limits import MAX_PIXELS
from .records import Rle, Segmentation


def parse_numbers(values: Any) -> list[float]:
    """Return `values` as floats. Raise ValueError if one is not finite or is implausibly large."""
    if isinstance(values, str | dict):
        raise ValueError(f"{values!r:.40} is not a list of numbers")
    floats = list(map(float, values))
    if not sum(map(abs, floats)) < 1e12:
        raise ValueError("a value is not a finite number of a plausible size")
    return floats


def parse_segmentation(value: Any) -> Segmentation | None:
    """Validate and normalise a COCO `segmentation`.

    Args:
        value: one or more polygons, as flat coordinates or [x, y] pairs, or an RLE dict.

    Returns:
        Flat polygons of at least three points, or a compressed RLE, or None if there is no mask.

    Raises:
        ValueError: if `value` is malformed.
    """
    if not value:
        return None
    if isinstance(value, dict):
        return _parse_rle(value)
    is_single_polygon = not isinstance(value[0], list) or _is_point_list(value)
    polygons = [
        parse_numbers(chain.from_iterable(points) if _is_point_list(points) else points)
        for points in ([value] if is_single_polygon else value)
    ]
    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon has an odd number of coordinates")
    return [polygon for polygon in polygons if len(polygon) >= 6] or None


def _is_point_list(value: Any) -> bool:
    return all(
        isinstance(point, list) and len(point) == 2 and not isinstance(point[0], list)
        for point in value
    )


def _parse_rle(value: dict[str, Any]) -> Rle:
    height, width = map(int, value["size"])
    counts = value["counts"]
    is_compressed = isinstance(counts, str)
    runs = _decompress_counts(counts) if is_compressed else np.array(counts, dtype=np.int64)
    if not 0 < height * width <= MAX_PIXELS or runs.sum() != height * width or runs.min() < 0:
        raise ValueError(f"the RLE counts do not fill a mask of {width}x{height}")
    rle = {"size": [height, width], "counts": counts}
    return rle if is_compressed else _to_json_rle(mask_utils.frPyObjects(rle, height, width))


def _decompress_counts(text: str) -> np.ndarray:
    """Return the run lengths. `text` has each as a delta from two before, in 5-bit groups."""
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("the RLE counts are damaged")
    ends = np.flatnonzero(codes & 32 == 0)
    starts = np.concatenate([[0], ends[:-1] + 1])
    lengths = ends - starts + 1
    if lengths.max() > 6:
        raise ValueError("the RLE counts are damaged")
    group_indices = np.arange(len(codes)) - np.repeat(starts, lengths)
    runs = np.add.reduceat((codes & 31) << 5 * group_indices, starts)
    runs -= (codes[ends] >> 4 & 1) << 5 * lengths
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def _to_json_rle(rle: Rle) -> Rle:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode()}


def encode(mask: np.ndarray) -> Rle:
    """Return the compressed RLE of a binary `mask` of shape [H, W]."""
    return _to_json_rle(mask_utils.encode(np.asfortranarray(mask, dtype=np.uint8)))


def to_rle(segmentation: Segmentation, height: int, width: int) -> Rle:
    """Return `segmentation` as a compressed RLE. Polygons are rasterised at `height` x `width`."""
    if isinstance(segmentation, dict):
        return segmentation
    return _to_json_rle(mask_utils.merge(mask_utils.frPyObjects(segmentation, height, width)))


def merge_masks(first: Segmentation, second: Segmentation) -> Segmentation:
    """Return the union of two masks: polygons if both are polygons, else a compressed RLE."""
    if isinstance(first, list) and isinstance(second, list):
        return first + second
    height, width = next(mask["size"] for mask in (first, second) if isinstance(mask, dict))
    return _to_json_rle(mask_utils.merge([to_rle(mask, height, width) for mask in (first, second)]))


def decode(segmentation: Segmentation, height: int, width: int) -> np.ndarray:
    """Return `segmentation` as a binary uint8 [height, width] mask."""
    return mask_utils.decode(to_rle(segmentation, height, width))


def compute_bounding_box(segmentation: Segmentation) -> list[float]:
    """Return the (x1, y1, x2, y2) that encloses `segmentation`."""
    if isinstance(segmentation, dict):
        x, y, width, height = mask_utils.toBbox(segmentation).tolist()
        return [x, y, x + width, y + height]
    xs = [x for polygon in segmentation for x in polygon[0::2]]
    ys = [y for polygon in segmentation for y in polygon[1::2]]
    return [min(xs), min(ys), max(xs), max(ys)]


class Patch(NamedTuple):
    """A mask that is stored only within its box, since an image may have 100 million pixels."""

    x: int
    y: int
    pixels: np.ndarray  # [height, width] bool

    @classmethod
    def from_segmentation(cls, segmentation: Segmentation, height: int, width: int) -> "Patch":
        """Return the patch of `segmentation` in an image of `height` x `width`."""
        rle = to_rle(segmentation, height, width)
        x1, y1, x2, y2 = map(int, compute_bounding_box(rle))
        # From the runs, since pycocotools would decode the whole image.
        columns, rows = np.divmod(_decompress_counts(rle["counts"]).cumsum(), rle["size"][0])
        edges = (columns - x1) * (y2 - y1) + (rows - y1).clip(0, y2 - y1)
        run_lengths = np.diff(edges.clip(0, area := (x2 - x1) * (y2 - y1)), prepend=0)
        pixels = np.repeat(np.arange(len(edges)) % 2 == 1, run_lengths)[:area]
        return cls(x1, y1, pixels.reshape(x2 - x1, y2 - y1).T)

    def clip(self, height: int, width: int) -> "Patch":
        """Return the intersection with an image of `height` x `width`."""
        x, y = max(self.x, 0), max(self.y, 0)
        rows, columns = max(height - self.y, 0), max(width - self.x, 0)
        return Patch(x, y, self.pixels[y - self.y : rows, x - self.x : columns])

    def to_rle(self, height: int, width: int) -> Rle:
        """Return the compressed RLE of the patch in an image of `height` x `width`."""
        columns = np.pad(self.pixels.T, ((0, 0), (1, 1)))
        column, row = np.nonzero(columns[:, 1:] != columns[:, :-1])
        positions = (column + self.x) * height + row + self.y
        edges, edge_counts = np.unique(positions, return_counts=True)
        # A run that leaves the bottom of a column and enters the top of the next is one run.
        edges = edges[(edge_counts == 1) & (edges < height * width)]
        counts = np.diff(edges, prepend=0, append=height * width).tolist()
        rle = {"size": [height, width], "counts": counts}
        return _to_json_rle(mask_utils.frPyObjects(rle, height, width))

    def to_polygons(self) -> list[list[float]]:
        """Return one flat polygon per region. A zero-width cut joins each hole to its outline."""
        if not self.pixels.any():
            return []
        values = np.pad(self.pixels, 1).astype(float)
        contours = contour_generator(z=values, fill_type="OuterOffset")
        polygons = []
        for points, starts in zip(*contours.filled(0.5, 2)):
            outline, *holes = (
                _drop_collinear_points(ring[:-1] + (self.x - 0.5, self.y - 0.5))
                for ring in np.split(np.asarray(points), starts[1:-1])
            )
            polygons.append(join_holes(outline, holes).ravel().tolist())
        return polygons

    def union(self, other: "Patch") -> "Patch":
        patches = (self, other)
        x, y = min(patch.x for patch in patches), min(patch.y for patch in patches)
        ends = [np.add(patch.pixels.shape, (patch.y - y, patch.x - x)) for patch in patches]
        pixels = np.zeros(np.max(ends, 0).tolist(), bool)
        for patch in patches:
            height, width = patch.pixels.shape
            pixels[patch.y - y :, patch.x - x :][:height, :width] |= patch.pixels
        return Patch(x, y, pixels)


def _drop_collinear_points(ring: np.ndarray) -> np.ndarray:
    return ring[(ring - np.roll(ring, 1, 0) != np.roll(ring, -1, 0) - ring).any(1)]


def join_holes(outline: np.ndarray, holes: list[np.ndarray]) -> np.ndarray:
    """Return one ring, in which a zero-width cut joins each of `holes` to `outline`."""
    indices = [int(np.square(outline - hole[0]).sum(1).argmin()) for hole in holes]
    segments, start = list[np.ndarray](), 0
    for index, hole in sorted(zip(indices, holes), key=lambda pair: pair[0]):
        segments += outline[start : index + 1], hole, hole[:1]
        start = index
    return np.concatenate([*segments, outline[start:]])
