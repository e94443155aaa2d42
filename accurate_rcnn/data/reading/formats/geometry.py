"""The box and the mask of each shape that labelling tools draw. Angles are clockwise degrees."""

import base64
import io
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from PIL import Image

from ....errors import UserError
from ...limits import MAX_PIXELS
from ...masks import Patch, compute_bounding_box
from ...records import Segmentation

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


def convert_centred_box(x: float, y: float, width: float, height: float) -> list[float]:
    """Return the XYXY box with the centre (`x`, `y`)."""
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def infer_angle_unit(angles: Collection[float]) -> str:
    """Return "radians" if all `angles` are within 2 pi and some are fractional, else "degrees"."""
    are_small = all(abs(angle) < 2 * math.pi + 0.01 for angle in angles)
    return "radians" if are_small and any(angle % 1 for angle in angles) else "degrees"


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
    # The vertices miss the extreme points of a rotated ellipse, so the box is from its axes.
    axes = np.reshape(rotate_points(np.diag([x_radius, y_radius]), degrees, (0, 0)), (2, 2))
    box = convert_centred_box(x, y, *(2 * np.hypot(*axes)).tolist())
    return Shape(box, [rotate_points(offsets + (x, y), degrees, (x, y))])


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


def decode_png_mask(text: str) -> np.ndarray:
    """Decode a painted mask.

    Args:
        text: a PNG file in base64, or its data URL.

    Returns:
        [H, W] bool: the opaque pixels if the image has transparency, else the non-zero ones.
    """
    try:
        content = base64.b64decode(text.rpartition(",")[2])
        with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            require_mask_size(image.size)
            if image.has_transparency_data:
                return np.asarray(image.convert("LA"))[..., 1] > 127
            return np.asarray(image.convert("L")) > 0
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"A painted mask cannot be decoded: {error}") from None
