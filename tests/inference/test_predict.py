import csv
import shutil
import signal

import av
import numpy as np
import pytest
import torch
from helpers import CLASSES, build_tiny_config, draw_scene, load_json, run_cli, run_failing_cli
from PIL import Image
from pycocotools import mask as mask_utils

from accurate_rcnn import Detector, Trainer, UserError
from accurate_rcnn.data.masks import Patch
from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.evaluation.detections import Detections
from accurate_rcnn.inference.predictor import Predictor
from accurate_rcnn.inference.tiles import detect_in_tiles


@pytest.fixture(scope="module")
def detector(trained, tmp_path_factory):
    checkpoint_copy = shutil.copy(trained / "model_final.pth", tmp_path_factory.mktemp("alone"))
    return Detector.load(checkpoint_copy, threshold="recommended")


def test_a_path_an_array_and_a_list_agree(detector, data, monkeypatch):
    path = data / "val/0.png"
    image, expected = Image.open(path), detector(path)
    assert detector.class_names == CLASSES and len(expected) > 0
    assert expected.pred_masks.shape[1:] == (64, 96)
    monkeypatch.setattr(Predictor, "batch_size", 4)
    other_image = np.zeros((300, 100, 3), np.uint8)
    for actual in (
        detector(str(path)),
        detector(image),
        detector([other_image, np.asarray(image)[:, :, ::-1]])[1],
    ):
        assert torch.equal(actual.pred_boxes.tensor, expected.pred_boxes.tensor)
    assert detector([]) == []
    with pytest.raises(UserError, match=r"\[3, 64, 96\]"):
        detector(np.zeros((3, 64, 96)))


def test_predict_writes_the_detectors_results(trained, detector, data, tmp_path):
    for name in ("in/a/x.png", "in/b/x.png", "in/b/x.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(data / "val/0.png").save(tmp_path / name)
    (tmp_path / "in/a/broken.jpg").write_text("no image")
    shutil.copy(data / "val/7.png", tmp_path / "in/empty.png")
    run_cli(
        "predict",
        trained / "model_final.pth",
        tmp_path / "in",
        "--output",
        tmp_path / "out",
        "--coco",
    )

    broken, first, *_, empty = records = load_json(tmp_path / "out/predictions.json")
    assert len(records) == 5 and "not an image" in broken["status"]
    assert (empty["status"], empty["detections"]) == ("ok", [])
    expected = detector(first["file"])
    assert [detection["class"] for detection in first["detections"]] == [
        CLASSES[k] for k in expected.pred_classes
    ]
    np.testing.assert_allclose(
        [detection["box"] for detection in first["detections"]],
        expected.pred_boxes.tensor,
        atol=0.01,
    )
    assert (
        mask_utils.decode([detection["mask"] for detection in first["detections"]]).transpose(
            2, 0, 1
        )
        != expected.pred_masks.numpy()
    ).sum() <= 2
    assert len(list((tmp_path / "out/drawn").rglob("*.jpg"))) == 4

    shutil.copy(tmp_path / "out/labels.coco.json", tmp_path / "in")
    draft = read_dataset(tmp_path / "in").splits["train"]
    assert [len(r["annotations"]) for r in draft] == [len(r["detections"]) for r in records[1:]]
    assert all("segmentation" in annotation for annotation in draft[0]["annotations"])


def test_predict_applies_overrides(trained, data, tmp_path, monkeypatch):
    def count_detections(*words):
        run_cli("predict", trained, data / "val/0.png", *words, "--output", "out", "--no-draw")
        return [len(record["detections"]) for record in load_json("out/predictions.json")]

    monkeypatch.chdir(tmp_path)
    assert count_detections()[0] > 1
    assert count_detections("TEST.DETECTIONS_PER_IMAGE", 1) == [1]
    assert count_detections("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 1) == [0]
    assert count_detections("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 1, "--threshold", 0.1)[0] > 1
    for name in ("SEED", "A.PNG"):  # existing files that are named like keys
        shutil.copy(data / "val/0.png", name)
    assert count_detections("SEED", "A.PNG", "TEST.DETECTIONS_PER_IMAGE", 1) == [1, 1, 1]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["absent.png"], "or directory absent.png"),
        (["ABSENT.JPG", "absent"], "or directory ABSENT.JPG, absent"),
        (["INPUT.MIN_SIZE_TST", 64], "Did you mean INPUT.MIN_SIZE_TEST"),
        (["INPUT.MIN_SIZE_TEST"], "KEY VALUE pairs"),
    ],
)
def test_a_missing_input_or_a_wrong_key_fails(trained, data, tmp_path, capsys, words, expected):
    arguments = trained, data / "val/0.png", *words, "--output", tmp_path
    assert expected in run_failing_cli(capsys, "predict", *arguments)


def test_an_interrupted_run_predicts_and_evaluates(data, tmp_path):
    class InterruptedTrainer(Trainer):
        def after_step(self):
            super().after_step()
            signal.raise_signal(signal.SIGTERM)

    run = tmp_path / "run"
    with pytest.raises(SystemExit):
        InterruptedTrainer(
            build_tiny_config("DATASETS.TRAIN", f"{data}:train", "OUTPUT_DIR", run)
        ).train()
    assert Detector.load(run).checkpoint_path.name == "model_0000000.pth"
    run_cli("predict", run, data / "val/0.png", "--output", tmp_path / "out")
    assert load_json(tmp_path / "out/predictions.json")[0]["status"] == "ok"
    run_cli("evaluate", run, "--data", data, "--output", tmp_path / "out")
    assert load_json(tmp_path / "out/evaluation.json")["model"] == "model_0000000.pth"


def test_formulas_are_escaped_in_the_csv(trained, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(
        torch.load(trained / "model_final.pth") | {"class_names": ["=1+1", '@红,"细"']}, "model.pth"
    )
    shutil.copy(data / "val/0.png", "+a.png")
    run_cli("predict", "model.pth", "+a.png", "--output", "out", "--threshold", 0)
    with open("out/predictions.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {(row["file"], row["class"]) for row in rows} == {
        ("'+a.png", "'=1+1"),
        ("'+a.png", '\'@红,"细"'),
    }


def test_no_input_is_overwritten_and_no_drawing_is_read_again(trained, data, tmp_path, capsys):
    Image.open(data / "val/0.png").save(tmp_path / "a.jpg")
    before = (tmp_path / "a.jpg").read_bytes()
    for _ in range(2):
        run_cli("predict", trained, tmp_path, "--output", tmp_path)
    assert (tmp_path / "a.jpg").read_bytes() == before and len(
        load_json(tmp_path / "predictions.json")
    ) == 1
    assert "would be overwritten" in run_failing_cli(
        capsys, "predict", trained, tmp_path / "drawn/a.jpg", "--output", tmp_path
    )


def test_predict_reads_and_draws_a_video(trained, data, tmp_path):
    with av.open(str(tmp_path / "clip.mp4"), "w") as video:
        stream = video.add_stream("h264", 10, options={"crf": "5"})
        stream.width, stream.height = 96, 64
        for name in "077":
            video.mux(stream.encode(av.VideoFrame.from_image(Image.open(data / f"val/{name}.png"))))
        video.mux(stream.encode())
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "clip.mp4").read_bytes()[:900])
    run_cli("predict", trained, tmp_path, "--output", tmp_path / "out")
    *frames, cut = load_json(tmp_path / "out/predictions.json")
    assert [(record["frame"], bool(record["detections"])) for record in frames] == [
        (0, True),
        (1, False),
        (2, False),
    ]
    assert cut["status"].startswith("unreadable")
    with av.open(str(tmp_path / "out/drawn/clip.mp4")) as video:
        assert len(list(video.decode(video=0))) == 3


def test_tiling_detects_objects_that_downscaling_loses(trained, tmp_path):
    generator, large_image, centres = (
        np.random.default_rng(0),
        Image.new("RGB", (960, 640), (30, 30, 30)),
        [],
    )
    for x, y in ((0, 0), (400, 300), (850, 570)):
        image, ground_truth = draw_scene(generator)
        large_image.paste(image, (x, y))
        centres += [(x + box[0] + box[2] / 2, y + box[1] + box[3] / 2) for _, box in ground_truth]
    large_image.save(tmp_path / "large.png")

    def count_matches(*options):
        run_cli("predict", trained, tmp_path / "large.png", "--output", tmp_path / "out", *options)
        boxes = np.reshape(
            [
                detection["box"]
                for detection in load_json(tmp_path / "out/predictions.json")[0]["detections"]
            ],
            (-1, 2, 2),
        )
        return sum((np.abs(boxes.mean(1) - centre).max(1) < 6).any() for centre in centres)

    # Tiles of the model's own size show the objects as large as they were in training.
    assert count_matches() <= 1 and count_matches("--tile", 64) >= 5


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("detects_in_overview", [False, True])
def test_merging_tiles_gives_one_complete_detection_per_object(seed, detects_in_overview):
    generator, canvas, expected = np.random.default_rng(seed), np.zeros((600, 750), np.uint8), set()
    for number in range(20):
        size = generator.integers(5, 140, 2)
        low = np.array([number % 5, number // 5]) * 150 + generator.integers(0, 145 - size)
        canvas[low[1] : low[1] + size[1], low[0] : low[0] + size[0]] = number + 1
        expected.add((*low.tolist(), *(low + size).tolist()))

    def detect_exactly(pixels):
        boxes, masks = [], []
        for value in (
            np.unique(pixels)[1:] if detects_in_overview or pixels.shape != canvas.shape else []
        ):
            y, x = np.nonzero(pixels == value)
            box = int(x.min()), int(y.min()), int(x.max()) + 1, int(y.max()) + 1
            boxes.append(box)
            masks.append(Patch(*box[:2], np.ones((box[3] - box[1], box[2] - box[0]), bool)))
        return Detections.from_arrays(boxes, [0.9] * len(boxes), [0] * len(boxes), masks)

    merged = detect_in_tiles(
        lambda images: list(map(detect_exactly, images)), canvas, 128, batch_size=3
    )
    assert len(merged) == 20
    for merged_box, mask in zip(merged.boxes, merged.masks, strict=True):
        assert any(np.abs(np.subtract(merged_box, box)).max() <= 6 for box in expected)
        assert mask.pixels.mean() > 0.95


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_partial_and_previous_results(
    trained, data, tmp_path, monkeypatch, signal_number
):
    run_cli("predict", trained, data / "val", "--output", tmp_path, "--no-draw", "--device", "cpu")
    submit, calls = Predictor.submit, iter(range(3))

    def interrupt_fourth_call(self, *args):
        if next(calls, None) is None:
            signal.raise_signal(signal_number)
        return submit(self, *args)

    monkeypatch.setattr(Predictor, "submit", interrupt_fourth_call)
    with pytest.raises(SystemExit, match=str(128 + signal_number)):
        run_cli("predict", trained, data / "val", "--output", tmp_path, "--device", "cpu")
    complete = load_json(tmp_path / "predictions.json")
    assert len(complete) == 8 and load_json(tmp_path / "partial_predictions.json") == complete[:3]
