"""Images of more than 8 bits stay visible, and those of a known bit depth keep their values."""

import numpy as np
import pytest
from PIL import Image

from accurate_rcnn.data.images.decoding import read_record_image
from accurate_rcnn.data.images.pixel_range import choose_range, convert_to_8_bits, measure_range
from accurate_rcnn.data.reading.dataset import read_dataset


def draw_spot(background, peak, dtype, seed=0):
    """Noise at `background`, with a square at `peak` in the centre."""
    pixels = np.random.default_rng(seed).normal(background, abs(peak - background) / 40, (48, 64))
    pixels[12:36, 16:48] += peak - background
    return pixels.clip(0 if np.dtype(dtype).kind == "u" else None).astype(dtype)


def measure_contrast(pixels):
    return float(pixels[12:36, 16:48].mean() - pixels[:12].mean())


def read_spots(directory, *arguments):
    for index in range(5):
        Image.fromarray(draw_spot(*arguments, seed=index)).save(directory / f"{index}.tif")
        (directory / f"{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    (directory / "classes.txt").write_text("spot\n")
    return read_dataset(directory).splits["train"][0]


@pytest.mark.parametrize(
    ("background", "peak", "dtype"),
    [
        (0.6, 1.1, np.float32),
        (0.5, 3, np.float32),
        (5, 40, np.float32),
        (0.001, 0.02, np.float32),
        (-1, 1, np.float32),
        (-30, -5, np.float32),
        (-900, 200, np.int32),
        (3, 40, np.uint16),
        (100, 150, np.uint16),
        (20, 300, np.uint16),
        (100, 1200, np.uint16),
    ],
)
def test_a_dim_data_set_is_stretched(tmp_path, background, peak, dtype):
    record = read_spots(tmp_path, background, peak, dtype)
    low, high = record["pixel_range"]
    assert low < background < peak < high
    assert measure_contrast(read_record_image(record)) > 150


def test_dark_8_bit_images_keep_their_values(tmp_path):
    record = read_spots(tmp_path, 2, 40, np.uint8)
    assert "pixel_range" not in record
    assert np.array_equal(read_record_image(record)[:, :, 0], Image.open(record["file_name"]))


@pytest.mark.parametrize(
    ("maximum", "dtype"),
    [(1, np.float32), (255, np.float32), (255, np.uint16), (4095, np.uint16), (65535, np.uint16)],
)
def test_a_well_exposed_data_set_keeps_the_sensors_range(maximum, dtype):
    pixels = draw_spot(0.3 * maximum, 0.8 * maximum, dtype)
    assert choose_range([measure_range(pixels)]) == (0, maximum)


@pytest.mark.parametrize(("background", "peak"), [(0.1, 1.0), (0.6, 1.1), (0.5, 3), (-30, -5)])
def test_a_float_image_without_a_range_is_not_blank(background, peak):
    assert measure_contrast(convert_to_8_bits(draw_spot(background, peak, np.float32))) > 100


@pytest.mark.parametrize(
    ("pixels", "maximum"),
    [
        (draw_spot(0.01, 0.03, np.float32), 1),
        (draw_spot(2, 10, np.uint8).astype(np.float32), 255),
        (draw_spot(5, 40, np.float32), 255),
        (draw_spot(2, 10, np.uint16), 255),
        (draw_spot(100, 300, np.uint16), 4095),
        (np.zeros((4, 4), np.float32), 1),
    ],
)
def test_a_dark_image_without_a_range_is_scaled_as_stored_models_expect(pixels, maximum):
    assert np.array_equal(convert_to_8_bits(pixels), convert_to_8_bits(pixels, (0, maximum)))
