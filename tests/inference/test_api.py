"""`Detector.predict` and its results."""

import copy
import io
import json
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import count
from types import SimpleNamespace
from unittest.mock import MagicMock

import av
import numpy as np
import pytest
import torch
from helpers import CLASSES, TINY, load_json, run_cli, run_failing_cli, train_two_steps
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from accurate_rcnn import Detector, UserError
from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.evaluation.detections import Detections
from accurate_rcnn.inference.media.camera import read_camera_frames
from accurate_rcnn.inference.predictor import Predictor


@pytest.fixture(scope="module")
def detector(trained):
    return Detector.load(trained)


@pytest.fixture
def path(data):
    return data / "val/0.png"


def assert_same_instances(actual, expected):
    assert actual.image_size == expected.image_size and len(expected) > 0
    assert torch.equal(actual.pred_classes, expected.pred_classes)
    assert torch.equal(actual.scores, expected.scores)
    assert torch.equal(actual.pred_boxes.tensor, expected.pred_boxes.tensor)
    assert (actual.pred_masks != expected.pred_masks).float().mean() < 1e-4


def test_every_type_of_source_gives_the_same_result(detector, path, monkeypatch):
    monkeypatch.setattr(Predictor, "batch_size", 4)
    image, tensor, expected = Image.open(path), pil_to_tensor(Image.open(path)), detector(path)
    bgr = np.asarray(image)[:, :, ::-1]

    def list_sources():
        encoded = path.read_bytes()
        return [path, str(path), encoded, io.BytesIO(encoded), image, bgr, tensor, tensor / 255]

    for source, same_source in zip(list_sources(), list_sources()):
        (result,) = detector.predict(source, threshold=0.05)
        assert_same_instances(result.instances, expected)
        assert_same_instances(detector(same_source), expected)
        assert np.array_equal(result.image, image)
    results = list(detector.predict([*list_sources(), torch.stack([tensor, tensor])], 0.05))
    assert [result.path for result in results] == [str(path)] * 2 + [None] * 8
    for result in results:
        torch.testing.assert_close(result.instances.scores, expected.scores, atol=1e-4, rtol=0)
    assert not torch.equal(detector(np.asarray(image)).scores, expected.scores)


def test_a_generator_is_read_lazily_and_may_reuse_its_buffer(detector):
    buffer = np.zeros((64, 96, 3), np.uint8)

    def generate_frames():
        for value in count(1):
            buffer[:] = value
            yield buffer

    results = detector.predict(generate_frames())
    first, second = next(results), next(results)
    assert [x.image.getpixel((0, 0))[0] for x in (first, second)] == [1, 2] and buffer.max() == 2


def test_threshold_and_classes_apply_to_one_call(trained, detector, path):
    everything = Detector.load(trained, threshold=0)(path)
    strict = Detector.load(trained, threshold=0.9)
    default_count = len(strict(path))
    for threshold in (0, 0.02, 0.5):
        (result,) = strict.predict(path, threshold)
        assert_same_instances(result.instances, everything[everything.scores > threshold])
    assert len(strict(path)) == len(next(strict.predict(path)).instances) == default_count
    assert default_count < len(everything) and strict.threshold == 0.9
    recommended = everything[everything.scores > detector.recommended_threshold]
    assert_same_instances(next(detector.predict(path)).instances, recommended)
    for classes in ("green", 1, ["green"], np.array([1])):
        (result,) = detector.predict(path, 0, classes=classes)
        assert_same_instances(result.instances, everything[everything.pred_classes == 1])


def test_a_crowded_image_gets_higher_limits_for_one_call(trained, path, tmp_path):
    content = torch.load(trained / "model_final.pth")
    for name, value in content["model"].items():
        if ".box_predictor." in name or ".rpn_head." in name:
            value.zero_()  # every anchor that NMS keeps is a detection of each class
    torch.save(content, tmp_path / "model.pth")
    overrides = ["MODEL.ROI_HEADS.NMS_THRESH_TEST", 1.0, "MODEL.MASK_ON", False]
    overrides += ["MODEL.RPN.NMS_THRESH", 0.15, "MODEL.RPN.PRE_NMS_TOPK_TEST", 2000]
    detector = Detector.load(tmp_path / "model.pth", overrides=overrides)
    higher = ["TEST.DETECTIONS_PER_IMAGE", 400]
    higher += [x for key in ("PRE", "POST") for x in (f"MODEL.RPN.{key}_NMS_TOPK_TEST", 3200)]
    expected = Detector.load(tmp_path / "model.pth", overrides=overrides + higher)(path)
    (tmp_path / "model.pth").unlink()
    (result,) = detector.predict(path, 0.05)
    assert len(detector(path)) == 100 < len(result.instances) == len(expected) < 400


def test_threads_with_different_thresholds_share_a_detector(detector, data):
    calls = [(data / f"val/{i}.png", threshold) for i in range(6) for threshold in (0, 0.03, 0.6)]

    def predict_json(call):
        return next(detector.predict(*call)).to_json()

    expected = list(map(predict_json, calls))
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(predict_json, calls)) == expected
    assert next(copy.deepcopy(detector).predict(*calls[0])).to_json() == expected[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"threshold": 50}, "threshold is 50"),
        ({"threshold": "high"}, "threshold is 'high'"),
        ({"classes": ["red", "blue", 2]}, "no class 'blue', 2.*red, green"),
        ({"tile": 8}, "tile is 8"),
        ({"tile": -64}, "tile is -64"),
        ({"source": "absent.jpg"}, "Cannot read absent.jpg"),
        ({"source": b"text"}, "image data is not an image"),
        ({"source": io.StringIO("text")}, "text mode"),
        ({"source": torch.zeros(64, 96, 3)}, r"got Tensor \[64, 96, 3\]"),
        ({"source": torch.full((3, 64, 96), -2.0)}, "minimum is -2"),
        ({"source": None}, "got NoneType"),
        ({"source": [0]}, "got int"),
        ({"source": -1}, "camera index is -1"),
    ],
)
def test_invalid_arguments_are_user_errors(detector, path, arguments, message):
    with pytest.raises(UserError, match=message):
        list(detector.predict(**{"source": path} | arguments))


def test_a_directory_streams_images_and_video_frames(detector, path, tmp_path, caplog):
    (tmp_path / "a.jpg").write_text("no image")
    shutil.copy(path, tmp_path / "b.png")
    with av.open(str(tmp_path / "c.mp4"), "w") as video:
        stream = video.add_stream("mpeg4", 10, width=96, height=64)
        for _ in range(2):
            video.mux(stream.encode(av.VideoFrame.from_image(Image.open(path))))
        video.mux(stream.encode())
    results = [(x.path[-5:], x.frame_index) for x in detector.predict(tmp_path)]
    assert results == [("b.png", None), ("c.mp4", 0), ("c.mp4", 1)] and "a.jpg" in caplog.text
    unreadable = next(detector.predict(tmp_path, keep_unreadable=True))
    assert unreadable.status.startswith("unreadable") and len(unreadable.instances) == 0
    with pytest.raises(UserError, match="not an image"):
        unreadable.plot()


def test_json_is_the_commands_record(trained, detector, path, tmp_path):
    run_cli("predict", trained, path, "--output", tmp_path, "--threshold", 0, "--class", "red")
    record = json.loads(next(detector.predict(path, 0, classes="red")).to_json())
    assert [record] == load_json(tmp_path / "predictions.json")
    assert {detection["class"] for detection in record["detections"]} == {"red"}


def test_a_notebook_shows_the_plot(detector, path):
    formatters = pytest.importorskip("IPython.core.formatters")
    (result,) = detector.predict(path)
    shown, _ = formatters.DisplayFormatter().format(result)
    assert np.array_equal(Image.open(io.BytesIO(shown["image/png"])), result.plot())
    assert not np.array_equal(result.plot(), result.image)
    assert CLASSES[result.instances.pred_classes[0]] in shown["text/plain"]


@pytest.mark.parametrize("threshold", [0.05, 1])
def test_to_supervision_equals_its_own_conversion(detector, path, threshold, monkeypatch):
    supervision = pytest.importorskip("supervision")
    (result,) = detector.predict(path, threshold)
    actual = result.to_supervision()
    expected = supervision.Detections.from_detectron2({"instances": result.instances})
    assert list(actual.data.pop("class_name")) == [CLASSES[k] for k in expected.class_id]
    assert actual == expected and bool(len(actual)) == (threshold < 1)
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(ModuleNotFoundError, match="pip install supervision"):
        result.to_supervision()


@pytest.mark.parametrize("detection_count", [0, 2])
def test_keypoints_become_a_field(detection_count):
    detections = Detections.from_arrays(
        [[0, 0, 4, 4]] * 2, [0.5] * 2, [0, 0], None, np.ones((2, 5, 3))
    )
    instances = detections[:detection_count].to_instances((8, 8))
    assert instances.pred_keypoints.shape == (detection_count, 5, 3)
    assert not instances.has("pred_masks")


def test_a_model_trained_on_tiles_is_tiled_by_default(trained, detector, path, tmp_path):
    content = torch.load(trained / "model_best.pth")  # the one that `detector` has
    content["config"]["INPUT.TILE_SIZE"] = 64
    torch.save(content, model := tmp_path / "model.pth")
    image = Image.new("RGB", (200, 160), (30, 30, 30))
    image.paste(Image.open(path), (90, 80))
    image.paste(Image.open(path).resize((192, 128)).crop((0, 0, 90, 128)))
    image.save(large := tmp_path / "large.png")
    tiled, records = Detector.load(model), []
    for tile, options in ((64, {}), (0, {"tile": 0})):
        (expected,) = detector.predict(large, 0.05, tile=tile)
        assert next(tiled.predict(large, 0.05, **options)).to_json() == expected.to_json()
        assert_same_instances(tiled(large, **options), expected.instances)
        flags = ["--threshold", 0.05, *["--tile", 0] * bool(options)]
        run_cli("predict", model, large, "--output", tmp_path / "out", *flags)
        records += load_json(tmp_path / "out/predictions.json")
        assert records[-1] == expected.to_dict()
    assert records[0] != records[1]
    assert Detector.load(model, TINY).cfg.INPUT.TILE_SIZE == 64


@pytest.fixture
def camera(path, monkeypatch):
    """A mock of camera 3. It delivers a frame for each release of `frame_requests`."""
    state = SimpleNamespace(frame_requests=threading.Semaphore(), is_waiting=threading.Event())
    device, open_file = MagicMock(), av.open
    device.__enter__.return_value = device
    device.streams.video = [SimpleNamespace(average_rate=10, sample_aspect_ratio=None)]

    def generate_frames(_stream):
        for index in count():
            if not state.frame_requests.acquire(blocking=False):
                state.is_waiting.set()
                state.frame_requests.acquire(timeout=0.5)
            frame = av.VideoFrame.from_image(Image.open(path))
            frame.pts, frame.time_base = 500 + index, Fraction(1, 10)
            yield frame

    def open_device(name, *arguments, **options):
        if "format" not in options:
            return open_file(name, *arguments, **options)
        if not name.endswith("3"):
            raise FileNotFoundError(2, "No such file or directory")
        return device

    device.decode, state.close = generate_frames, device.__exit__
    monkeypatch.setattr(av, "open", open_device)
    return state


def test_a_camera_yields_its_newest_frame_and_is_released(camera):
    frames = read_camera_frames(3)
    assert next(frames)[1].start == 0 and camera.is_waiting.wait(5)
    camera.is_waiting.clear()
    camera.frame_requests.release(5)
    assert camera.is_waiting.wait(5) and next(frames)[1].start >= 0.499
    camera.close.assert_not_called()
    frames.close()
    camera.close.assert_called_once()


def test_a_signal_ends_a_cameras_stream(trained, detector, path, camera, tmp_path, monkeypatch):
    expected = next(detector.predict(path)).to_dict()["detections"]
    submit, calls = Predictor.submit, iter(range(3))

    def interrupt_fourth_call(self, *arguments):
        if next(calls, None) is None:
            signal.raise_signal(signal.SIGINT)
        camera.frame_requests.release()
        return submit(self, *arguments)

    monkeypatch.setattr(Predictor, "submit", interrupt_fourth_call)
    monkeypatch.setattr(Predictor, "batch_size", 8)
    run_cli("predict", trained, 3, "--output", tmp_path)
    records = load_json(tmp_path / "predictions.json")
    assert [(x["file"], x["frame"], x["detections"]) for x in records] == [
        ("camera:3", index, expected) for index in range(3)
    ]
    with av.open(str(tmp_path / "drawn/camera3.mp4")) as video:
        assert len(list(video.decode(video=0))) == 3
    camera.close.assert_called_once()


def test_an_absent_camera_is_a_user_error(trained, detector, camera, tmp_path, capsys):
    with pytest.raises(UserError, match=r"Cannot read camera 1 .*No such file"):
        next(detector.predict(1))
    assert "No input" in run_failing_cli(capsys, "predict", trained, 1, "--output", tmp_path)


@pytest.mark.parametrize("output_name", ["out", "in", "in/out", "."])
def test_a_draft_is_a_data_set_where_it_is_written(trained, data, tmp_path, output_name):
    names = ["0.png", "a/0.png", "b/a/0.png", "3.png", "4.png", "5.png"]
    for index, name in enumerate(names):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(data / f"val/{index}.png", tmp_path / "in" / name)
    output = tmp_path / output_name
    run_cli("predict", trained, tmp_path / "in", "--output", output, "--coco")
    expected = {
        record["file"]: [detection["box"][0] for detection in record["detections"]]
        for record in load_json(output / "predictions.json")
    }
    for source in (output, output / "labels.coco.json"):
        dataset = read_dataset(source)
        assert expected == {
            str((output / x["file_name"]).resolve()): [a["bbox"][0] for a in x["annotations"]]
            for x in dataset.splits["train"]
        }
    run_cli("predict", trained, tmp_path / "in", "--output", tmp_path / "again", "--no-draw")
    assert len(load_json(tmp_path / "again/predictions.json")) == len(names)
    if output_name == "out":
        run_cli("check", "--data", output)
        train_two_steps(output, tmp_path / "run")
        assert Detector.load(tmp_path / "run").class_names == CLASSES


def test_a_file_in_place_of_a_drafts_link_is_kept(trained, path, tmp_path, capsys):
    arguments = "predict", trained, path, "--output", tmp_path, "--coco"
    run_cli(*arguments)
    (tmp_path / "labels.coco.json").unlink()
    (link := tmp_path / "draft_images/0.png").unlink()
    link.write_text("edited")
    assert "would be overwritten" in run_failing_cli(capsys, *arguments)
    assert link.read_text() == "edited"
