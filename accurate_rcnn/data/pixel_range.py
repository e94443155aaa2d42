"""Conversion of images with more than 8 bits, by the values that map to black and white."""

from collections.abc import Sequence

import numpy as np

PixelRange = tuple[float, float]

_SENSOR_MAXIMA = (1, 255, 1023, 4095, 16383, 65535)
_MIN_USED_FRACTION = 0.25
_OUTLIER_PERCENT = 2  # of the images
_MARGIN = 0.1


def measure_range(pixels: np.ndarray) -> PixelRange:
    """Return the (min, max) of one image's `pixels`, excluding dead and hot pixels."""
    values = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels.ravel()
    if not values.size:
        return 0.0, 0.0
    outlier_count = min(max(values.size // 10_000, 3), values.size // 2)
    indices = [outlier_count, values.size - 1 - outlier_count]
    low, high = sorted(np.partition(values, indices)[indices].astype(float).tolist())
    return low, high


def choose_range(image_ranges: Sequence[PixelRange]) -> PixelRange:
    """Choose the values that map to black and white.

    Args:
        image_ranges: the result of `measure_range` for each image.

    Returns:
        The sensor's full range, or the used range plus a margin if the images use under a quarter
        of it or exceed it.
    """
    lows, highs = zip(*image_ranges)
    low = float(np.percentile(lows, _OUTLIER_PERCENT, method="nearest"))
    high = float(np.percentile(highs, 100 - _OUTLIER_PERCENT, method="nearest"))
    maximum = next((maximum for maximum in _SENSOR_MAXIMA if high <= maximum), None)
    if maximum and low >= 0 and (maximum == 255 or high - low >= _MIN_USED_FRACTION * maximum):
        return 0.0, float(maximum)
    margin = _MARGIN * (high - low) or 1.0
    return low - margin, high + margin


def convert_to_8_bits(pixels: np.ndarray, pixel_range: Sequence[float] = ()) -> np.ndarray:
    """Scale `pixels` linearly to uint8.

    Args:
        pixels: [H, W] or [H, W, C] of any dtype. A uint8 array is returned unchanged.
        pixel_range: the values for 0 and 255. If empty, the maximum of `pixels` sets the bit depth.

    Returns:
        uint8 with the shape of `pixels`.
    """
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0)
    if not pixel_range:
        maxima = (1, 255, 4095, 65535) if pixels.dtype.kind in "fb" else (255, 4095, 65535)
        max_value = float(values.max())
        pixel_range = 0, next((maximum for maximum in maxima if max_value <= maximum), max_value)
    low, high = pixel_range
    return ((values.clip(low, high) - low) * (255 / (high - low))).round().astype(np.uint8)
