"""The box and the mask of each shape that labelling tools draw. Angles are clockwise degrees."""

from typing import NamedTuple

import numpy as np

from ...errors import UserError
from ..limits import MAX_PIXELS
from ..masks import Patch, compute_bounding_box
from ..records import Segmentation

_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)


class Shape(NamedTuple):
    box: list[float]
    mask: Segmentation | None = None


def rotate_points(points: np.ndarray, degrees: float, centre: tuple[float, float]) -> list[float]:
    """Rotate `points` [N, 2] about `centre`, and return them as [x1, y1, x2, y2, ...]."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return ((points - centre) @ [[cosine, sine], [-sine, cosine]] + centre).ravel().tolist()


def build_rectangle(
    box: list[float], degrees: float = 0, centre: tuple[float, float] | None = None
) -> Shape:
    """Return the axis-aligned box around XYXY `box`, rotated about `centre` or else its centre."""
    if not degrees:
        return Shape(box)
    x1, y1, x2, y2 = box
    corners = np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])
    centre = centre or ((x1 + x2) / 2, (y1 + y2) / 2)
    return Shape(compute_bounding_box([rotate_points(corners, degrees, centre)]))


def build_polygon(points: list[float]) -> Shape:
    """Return the shape of flat `points`. It has no mask if there are fewer than three points."""
    if len(points) % 2:
        raise ValueError("a polygon has an odd number of coordinates")
    return Shape(compute_bounding_box([points]), [points] if len(points) >= 6 else None)


def build_ellipse(
    x: float, y: float, x_radius: float, y_radius: float, degrees: float = 0
) -> Shape:
    """Return a 32-vertex polygon for the ellipse with centre (`x`, `y`)."""
    offsets = np.stack([np.cos(_ELLIPSE_ANGLES) * x_radius, np.sin(_ELLIPSE_ANGLES) * y_radius], 1)
    return build_polygon(rotate_points(offsets + (x, y), degrees, (x, y)))


def require_mask_size(size: tuple[int, int] | None) -> tuple[int, int]:
    """Return `size`, (width, height). Raise `UserError` if it is None, empty or too large."""
    if size is None or not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise UserError("A painted mask needs the image's actual width and height.")
    return size


def build_mask(patch: Patch, size: tuple[int, int] | None) -> Shape:
    """Return the RLE and box of `patch`, clipped to an image of `size`, (width, height)."""
    width, height = require_mask_size(size)
    mask = patch.clip(height, width).to_rle(height, width)
    return Shape(compute_bounding_box(mask), mask)
