"""Comparison of two images' pixels, to tell a copy from another image of the same scene."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

# By the side of a block: the largest difference of its mean between copies, in grey levels. They
# cover a JPEG of quality 40. Small blocks show one changed digit, and large ones a faint change.
_MAX_LUMA_DIFFERENCES = {3: 30.0, 16: 6.0}
_CHROMA_BLOCK_SIDE, _MAX_CHROMA_DIFFERENCE = 8, 30.0
# The part of the local contrast by which resampling filters differ, for one pixel.
_RESAMPLING_TOLERANCE = 0.75
_MAX_GAIN, _MAX_OFFSET = 2.0, 64.0
_SATURATION_LEVEL = 250
# Saving a JPEG again with its own quantization tables changes unclipped luma by less than this.
_MAX_IDENTICAL_RMS, _MAX_IDENTICAL_BLOCK_DIFFERENCE = 0.4, 6.0


def compare_pixels(pixels: np.ndarray, other: np.ndarray) -> np.ndarray | None:
    """Compare two aligned images at the resolution of the smaller one.

    Args:
        pixels, other: uint8 RGB [H, W, 3], of any two sizes.

    Returns:
        float32 [H, W]: the luma of `pixels` less that of `other`, after matching their brightness.
        None if they differ anywhere by more than re-encoding, resizing and brightening explain.
    """
    size = tuple(map(min, pixels.shape[1::-1], other.shape[1::-1]))
    images = [
        Image.fromarray(np.ascontiguousarray(values)).resize(size, Image.Resampling.BICUBIC)
        for values in (pixels, other)
    ]
    tolerances: dict[int, Any] = dict(_MAX_LUMA_DIFFERENCES)
    for side in tolerances if pixels.shape != other.shape else ():
        contrast = np.minimum(*(_compute_contrast(_to_luma(image), side) for image in images))
        tolerances[side] += _RESAMPLING_TOLERANCE / side * contrast
    for first, second in _iterate_brightness_matches(images):
        residual = _to_luma(first) - _to_luma(second)
        if all((np.abs(_average_blocks(residual, k)) <= x).all() for k, x in tolerances.items()):
            return residual if _have_same_colours([first, second]) else None
    return None


def are_nearly_identical(pixels: np.ndarray, other: np.ndarray) -> bool:
    """Return whether two uint8 RGB images agree more closely than two exposures of a scene can."""
    if pixels.shape != other.shape:
        return False
    difference = _to_luma(Image.fromarray(pixels)) - _to_luma(Image.fromarray(other))
    return bool(
        np.square(difference).mean() <= _MAX_IDENTICAL_RMS**2
        and np.abs(_average_blocks(difference, 3)).max() <= _MAX_IDENTICAL_BLOCK_DIFFERENCE
    )


def _iterate_brightness_matches(images: list[Image.Image]) -> Iterator[list[Image.Image]]:
    """Yield two images unchanged, and then with the darker one mapped linearly onto the other."""
    yield images
    factor = max(min(images[0].size) // 128, 4)
    samples = [_to_luma(image.reduce(factor)) for image in images]
    dark, light = (0, 1) if samples[0].mean() <= samples[1].mean() else (1, 0)
    clipped = images[light].point(([0] * _SATURATION_LEVEL + [255] * 6) * 3).reduce(factor)
    is_unclipped = ~np.asarray(clipped).any(2)
    # A white page has too few unclipped pixels for the first fit.
    for is_used in (is_unclipped, np.ones_like(is_unclipped))[int(is_unclipped.mean() < 0.1) :]:
        x, y = samples[dark][is_used], samples[light][is_used]
        gain = np.sqrt((y.var() + 1) / (x.var() + 1))  # 1 for uniform images
        offset = y.mean() - gain * x.mean()
        if 1 / _MAX_GAIN <= gain <= _MAX_GAIN and abs(offset) <= _MAX_OFFSET:
            table = (np.arange(256) * gain + offset).round().clip(0, 255).astype(int).tolist()
            yield [z.point(table * 3) if i == dark else z for i, z in enumerate(images)]


def _to_luma(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("L"), np.float32)


def _have_same_colours(images: list[Image.Image]) -> bool:
    """Return whether the chroma agrees, or one of the images is greyscale."""
    blocks = (image.reduce(_CHROMA_BLOCK_SIDE).convert("YCbCr") for image in images)
    first, second = (np.asarray(image, np.float32)[:, :, 1:] - 128 for image in blocks)
    is_grey = min(np.abs(first).max(), np.abs(second).max()) <= 1
    return bool(is_grey or np.abs(first - second).max() <= _MAX_CHROMA_DIFFERENCE)


def _average_blocks(values: np.ndarray, side: int) -> np.ndarray:
    """[H, W] -> the mean of each block. A partial block is padded with zeros."""
    padded = np.pad(values, [(0, -length % side) for length in values.shape])
    return np.asarray(Image.fromarray(padded).reduce(side))


def _compute_contrast(luma: np.ndarray, side: int) -> np.ndarray:
    """[H, W] -> the range of values in each block and the pixels next to it."""
    from scipy.ndimage import maximum_filter, minimum_filter

    padded = np.pad(luma, [(0, -length % side) for length in luma.shape], "edge")
    contrast = maximum_filter(padded, side + 2) - minimum_filter(padded, side + 2)
    return contrast[side // 2 :: side, side // 2 :: side]
