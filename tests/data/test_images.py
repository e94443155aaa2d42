import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image
from samples import build_voc, get_only_problem, write

from accurate_rcnn import UserError
from accurate_rcnn.data.images import probing
from accurate_rcnn.data.images.decoding import probe_image, read_image

RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GREY = RGB[:, :, :1].repeat(3, 2)


@pytest.mark.parametrize(
    ("pixels", "suffix", "expected"),
    [
        (RGB[:, :, 0], ".png", GREY),
        (np.dstack([RGB, RGB[:, :, 0]]), ".png", RGB),
        (RGB[:, :, :2], ".png", GREY),
        (RGB[:, :, 0].astype(np.uint16) * 257, ".png", GREY),
        (RGB[:, :, 0].astype(np.uint16) * 257, ".tif", GREY),
        ((RGB[:, :, 0] / 255 * 4095).round().astype(np.uint16), ".png", GREY),
        (RGB[:, :, 0].astype(np.uint16), ".png", GREY),
        (RGB[:, :, 0].astype(np.float32) / 255, ".tif", GREY),
    ],
)
def test_grey_alpha_and_high_bit_depth_images(tmp_path, pixels, suffix, expected):
    Image.fromarray(pixels).save(tmp_path / f"a{suffix}")
    assert np.array_equal(read_image(tmp_path / f"a{suffix}"), expected)


@pytest.mark.parametrize("max_value", [4095, 65535])
def test_16_bit_colour(tmp_path, max_value):
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 20, 12, "rgb48be"
    frame = av.VideoFrame.from_ndarray((RGB / 255 * max_value).round().astype(np.uint16), "rgb48be")
    (tmp_path / "a.png").write_bytes(b"".join(map(bytes, encoder.encode(frame) + encoder.encode())))
    assert np.array_equal(read_image(tmp_path / "a.png"), RGB)


def save_with_orientation(path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(path, exif=exif)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_exif_orientation_matches_pillow(tmp_path, orientation, suffix):
    from PIL import ImageOps

    save_with_orientation(tmp_path / f"a{suffix}", orientation)
    with open(tmp_path / f"a{suffix}", "rb") as file:
        expected = ImageOps.exif_transpose(Image.open(file))
    assert np.array_equal(read_image(tmp_path / f"a{suffix}"), expected)
    assert (
        probe_image(tmp_path / f"a{suffix}")[:2]
        == expected.size
        == ((12, 20) if orientation > 4 else (20, 12))
    )


def test_size_before_exif_rotation_is_reported(tmp_path):
    save_with_orientation(tmp_path / "a.jpg", 6)
    write(tmp_path / "a.xml", build_voc(size=(20, 12), objects=[]))
    assert "EXIF" in get_only_problem(tmp_path).message


@pytest.mark.parametrize("read", [read_image, probe_image])
def test_corrupt_and_oversized_files_raise(tmp_path, read):
    Image.fromarray(RGB).resize((400, 400)).save(tmp_path / "intact.jpg")
    header = b"IHDR" + struct.pack(">2I5B", 50_000, 50_000, 8, 0, 0, 0, 0)
    oversized_png = (
        b"\x89PNG\r\n\x1a\n\0\0\0\r"
        + header
        + struct.pack(">I", zlib.crc32(header))
        + b"\0\0\0\0IDAT"
    )
    cases = {
        "truncated": (tmp_path / "intact.jpg").read_bytes()[:-3000],
        "empty": b"",
        "not an image": b"<html>",
        "limit": oversized_png,
    }
    for expected_message, content in cases.items():
        (tmp_path / "a.jpg").write_bytes(content)
        with pytest.raises(UserError, match=f"a.jpg.*{expected_message}"):
            read(tmp_path / "a.jpg")


def test_process_pool_matches_direct_probing(tmp_path, monkeypatch):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    monkeypatch.setattr(probing, "_MIN_IMAGES_FOR_PROCESSES", 1)
    results = probing.probe_images(str(tmp_path), ["a.png", "b.png"])
    assert results["a.png"] == probe_image(tmp_path / "a.png")
    assert isinstance(results["b.png"], UserError)
