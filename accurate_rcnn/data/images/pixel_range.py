"""Conversion of images with more than 8 bits, by the values that map to black and white."""

from collections.abc import Sequence

import numpy as np

PixelRange = tuple[float, float]

_SENSOR_MAXIMA = (1, 255, 1023, 4095, 16383, 65535)
# Images that span less of the sensor's range, or reach less of its maximum, are stretched.
_MIN_USED_FRACTION, _MIN_PEAK_FRACTION = 0.25, 0.5
# An image with fewer grey levels than this is practically blank.
_MIN_LEVEL_COUNT = 16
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
        The sensor's full range, or the used range plus a margin if the images span under a quarter
        of it, stay in its lower half, or exceed it.
    """
    lows, highs = zip(*image_ranges)
    low = float(np.percentile(lows, _OUTLIER_PERCENT, method="nearest"))
    high = float(np.percentile(highs, 100 - _OUTLIER_PERCENT, method="nearest"))
    maximum = next((maximum for maximum in _SENSOR_MAXIMA if high <= maximum), 0)
    fills_range = high - low >= _MIN_USED_FRACTION * maximum
    if maximum and low >= 0 and fills_range and high >= _MIN_PEAK_FRACTION * maximum:
        return 0.0, float(maximum)
    margin = _MARGIN * (high - low) or 1.0
    return low - margin, high + margin


def convert_to_8_bits(pixels: np.ndarray, pixel_range: Sequence[float] = ()) -> np.ndarray:
    """Scale `pixels` linearly to uint8.

    Args:
        pixels: [H, W] or [H, W, C] of any dtype. A uint8 array is returned unchanged.
        pixel_range: the values for 0 and 255. If empty, they are inferred from `pixels`.

    Returns:
        uint8 with the shape of `pixels`.
    """
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0)
    low, high = pixel_range or _infer_range(values, is_float=pixels.dtype.kind in "fb")
    return ((values.clip(low, high) - low) * (255 / (high - low))).round().astype(np.uint8)


def _infer_range(values: np.ndarray, is_float: bool) -> PixelRange:
    """Return the range of one image, for a model without `INPUT.PIXEL_RANGE`.

    The image's maximum selects a bit depth, as in such a model's training. A dark image is not
    stretched, since that would amplify the noise of an empty frame. The exceptions are floats that
    fit neither 0 to 1 nor 0 to 255, and would be blank.
    """
    max_value = float(values.max())
    if is_float and 1 < max_value < _MIN_LEVEL_COUNT and (values % 1).any():
        return 0.0, max_value
    if is_float and max_value <= 0 and (min_value := float(values.min())) < max_value:
        return min_value, max_value
    maxima = (1, 255, 4095, 65535) if is_float else (255, 4095, 65535)
    return 0.0, next((maximum for maximum in maxima if max_value <= maximum), max_value)
