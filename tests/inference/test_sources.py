"""Decoding of videos, multi-page images and images of more than 8 bits."""

import json
from fractions import Fraction

import av
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import TINY, build_tiny_config, load_json, run_cli, write_coco
from PIL import Image

from accurate_rcnn import Detector, UserError
from accurate_rcnn.data.catalog import load_splits
from accurate_rcnn.engine.configuration import resolve_training_config
from accurate_rcnn.export.graph import _get_input_dtype
from accurate_rcnn.inference.media.video import read_frames

CORNER = np.zeros((32, 48, 3), np.uint8)
CORNER[:16, :16] = 255


def write_video(path, configure=lambda stream: None, frame_count=1, **options):
    generator = np.random.default_rng(0)
    with av.open(str(path), "w", options=options) as video:
        stream = video.add_stream("mpeg4", 25, width=48, height=32)
        configure(stream)
        for index in range(frame_count):
            pixels = generator.integers(0, 255, CORNER.shape, np.uint8) if index else CORNER
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        video.mux(stream.encode())


@pytest.mark.skipif(
    not hasattr(av.VideoStream, "set_display_rotation"), reason="needs a newer PyAV"
)
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_the_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    write_video(tmp_path / "a.mp4", lambda x: x.set_display_rotation(degrees, hflip=is_mirrored))
    ((pixels, _),) = read_frames(str(tmp_path / "a.mp4"))
    expected = np.rot90(CORNER, degrees // 90)[:, :: -1 if is_mirrored else 1]
    assert np.array_equal(pixels > 127, expected > 127)


def test_anamorphic_pixels_become_square(tmp_path):
    def set_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    write_video(tmp_path / "a.mp4", set_aspect)
    assert next(read_frames(str(tmp_path / "a.mp4")))[0].shape == (32, 64, 3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_truncated_video_is_reported(tmp_path, name):
    write_video(path := tmp_path / name, frame_count=60, movflags="faststart")
    assert len(list(read_frames(str(path)))) == 60
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(UserError, match=r"after \d\d frames"):
        list(read_frames(str(path)))


def test_unread_frames_and_undecodable_formats_are_reported(trained, tmp_path):
    frames = [Image.new("L", (96, 64), value) for value in (0, 99, 200)]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    (tmp_path / "b.heic").write_bytes(b"ftypheic")
    run_cli("predict", trained, tmp_path, "--output", tmp_path / "out")
    first, second = (x["status"] for x in load_json(tmp_path / "out/predictions.json"))
    assert "3 pages or frames" in first and second.startswith("unreadable")


@pytest.mark.parametrize(("dtype", "expected"), [("uint16", torch.uint16), ("f4", torch.float32)])
def test_only_integer_images_get_an_integer_input_in_the_export(tmp_path, dtype, expected):
    write_coco(tmp_path, 2, masks=False)
    for path in tmp_path.glob("*.png"):
        values = np.asarray(Image.open(path).convert("L")) / 4 + 10
        Image.fromarray(values.astype(dtype)).save(path, "TIFF")
    cfg = build_tiny_config("DATASETS.TRAIN", f"{tmp_path}:train", "MODEL.MASK_ON", False)
    assert _get_input_dtype(resolve_training_config(cfg, load_splits(cfg), 1), None) == expected


def test_the_pixel_range_is_stored_and_used_by_prediction_and_export(tmp_path):
    write_coco(tmp_path / "data", 10, masks=False)
    for path in (tmp_path / "data").glob("*.png"):
        values = np.asarray(Image.open(path).convert("L")).astype(np.uint16) + 7000
        Image.fromarray(values).save(path)
    run = tmp_path / "run"
    run_cli("train", "--data", tmp_path / "data", "--output", run, "--config", TINY, "--epochs", 3)
    detector = Detector.load(run, precision="fp32")
    low, high = detector.cfg.INPUT.PIXEL_RANGE
    assert 6900 < low < 7010 and 7100 < high < 7200
    expected = detector(((values - low) * 255 / (high - low)).clip(0, 255).round().astype(np.uint8))
    assert len(expected) > 0
    for source in (path, values, Image.open(path)):
        torch.testing.assert_close(detector(source).scores, expected.scores, atol=1e-3, rtol=0)
    run_cli("export", run, "--output", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["pixel_range"]) == [low, high]
    (scores,) = session.run(["scores"], {"image": values[:, :, None].repeat(3, 2)})
    assert scores[0] == pytest.approx(float(expected.scores[0]), abs=0.01)
