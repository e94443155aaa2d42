"""Checks the expected result of each case in `file_cases` and `workflow_cases`."""

import json
import shlex

import av
import file_cases
import numpy as np
import pytest
import workflow_cases
from helpers import TINY, load_json, run_cli, run_failing_cli, train_two_steps
from pycocotools import mask as mask_utils
from samples import read_training_data

from accurate_rcnn import Detector
from accurate_rcnn.checkpoint import read_checkpoint
from accurate_rcnn.data import masks
from accurate_rcnn.data.images.decoding import read_record_image
from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.splits.holdout import hold_out
from accurate_rcnn.data.transforms.flips import find_mirrored_classes

CENTRE_BOX = [32, 24, 96, 72]


@pytest.fixture
def write_case(tmp_path):
    """Return a function that runs `write_NAME` in a new directory and returns that directory."""

    def write_named_case(name):
        writer_name = f"write_{name}"
        writer = getattr(file_cases, writer_name, None) or getattr(workflow_cases, writer_name)
        writer(tmp_path / name)
        return tmp_path / name

    return write_named_case


@pytest.mark.parametrize(
    ("name", "image_count", "object_count", "last_box", "problem_types"),
    [
        ("scored_file_beside_labels", 6, 6, CENTRE_BOX, ["detections beside labels"]),
        ("cvat_rotated_box", 6, 6, [59, 8, 69, 88], []),
        ("cvat_brush_masks", 6, 12, [70, 40, 110, 80], []),
        ("cvat_xml", 6, 6, CENTRE_BOX, []),
        ("pose_without_kpt_shape", 6, 6, CENTRE_BOX, []),
        ("labelme_ignore", 6, 6, CENTRE_BOX, []),
        ("percent_label_names", 6, 6, CENTRE_BOX, []),
        ("hash_prefixed_label_names", 6, 6, CENTRE_BOX, []),
        ("mostly_unlabelled", 10, 10, CENTRE_BOX, ["image without labels"]),
        ("wrong_areas", 6, 6, CENTRE_BOX, ["area contradicts its box"]),
        ("malformed_exif", 6, 6, CENTRE_BOX, []),
        ("duplicate_annotations", 6, 6, CENTRE_BOX, ["duplicate annotation"]),
        ("multipage_tiff", 6, 6, CENTRE_BOX, ["partly read image"]),
        ("coco_ignore_flag", 6, 6, CENTRE_BOX, []),
        ("yolo_labels_before_exif_rotation", 6, 6, None, ["rotated by EXIF"]),
        ("yolo_track_ids", 6, 6, CENTRE_BOX, []),
        ("negative_box_extents", 6, 12, [70, 40, 110, 80], []),
        ("mixed_voc_and_yolo", 20, 20, CENTRE_BOX, []),
        ("test_split_duplicates", 12, 12, CENTRE_BOX, ["same image in two splits"]),
        ("train_in_parent_directory_name", 10, 10, CENTRE_BOX, []),
        ("orphan_label_in_other_directory", 5, 5, None, ["image without labels", "missing image"]),
        ("coco_with_absent_directory", 6, 6, CENTRE_BOX, ["directory substituted"]),
        ("labelled_masks_directory", 20, 20, CENTRE_BOX, []),
        ("labels_in_output_directory", 12, 12, CENTRE_BOX, []),
        ("oversized_labelme_file", 2, 2, CENTRE_BOX, ["bad annotation"]),
        ("bbox_disjoint_from_polygon", 0, 0, None, ["box contradicts its mask"]),
    ],
)
def test_training_split(write_case, name, image_count, object_count, last_box, problem_types):
    dataset = read_training_data(write_case(name))
    records = dataset.splits["train"]
    boxes = [
        annotation["bbox"]
        for record in records
        for annotation in record["annotations"]
        if not annotation.get("iscrowd")
    ]
    assert (len(records), len(boxes), len(dataset.classes)) == (image_count, object_count, 1)
    assert sorted({problem.kind for problem in dataset.problems}) == problem_types
    assert last_box is None or boxes[-1] == pytest.approx(last_box)


@pytest.mark.parametrize(
    ("name", "expected_phrases"),
    [
        ("class_directory_named_train", ["is a class"]),
        ("conflicting_class_lists", ["classes.txt", "data.yaml"]),
        ("outdated_export_beside_labels", ["export.json", "p0.xml", "--data"]),
        ("xyxy_in_coco_bbox", ["XYXY"]),
        ("voc_without_objects", ["no objects"]),
        ("blank_line_in_class_list", ["Line 2", "blank"]),
    ],
)
def test_errors(write_case, capsys, name, expected_phrases):
    message = run_failing_cli(capsys, "check", "--data", write_case(name))
    assert all(phrase in message for phrase in expected_phrases)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("labelme_instance_suffixes", "rename them to 'brick'"),
        ("oversized_labelme_file", f"the limit is {256 * 2**20:,}"),
        ("multipage_tiff", "the 4 after the first are not read"),
    ],
)
def test_problem_messages(write_case, capsys, name, expected):
    run_cli("check", "--data", write_case(name))
    assert expected in capsys.readouterr().out


def test_boolean_like_class_names(write_case):
    assert read_dataset(write_case("boolean_like_class_names")).classes == ["no", "yes"]


def test_shell_metacharacter_path(write_case, capsys):
    data = write_case("shell_metacharacter_path") / "my data $(echo X)"
    run_cli("check", "--data", data)
    suggestion = capsys.readouterr().out.partition("as in: ")[2]
    assert shlex.split(suggestion) == ["--data", str(data / "val")]


@pytest.mark.parametrize("name", ["thermal_16_bit", "transparent_background"])
def test_object_is_visible_after_conversion(write_case, name):
    for record in read_dataset(write_case(name)).splits["train"]:
        pixels = read_record_image(record).astype(int)
        assert abs(pixels[48, 32, 0] - pixels[4, 4, 0]) > 100


def test_10_bit_images(write_case):
    for index, record in enumerate(read_dataset(write_case("10_bit_images")).splits["train"]):
        expected = np.asarray(file_cases.draw_scene(index), int)[1:, :, 0]
        assert np.abs(read_record_image(record)[1:, :, 0] - expected).max() <= 1


@pytest.mark.parametrize("has_clip_names", [True, False])
def test_clips_are_held_out_whole(write_case, has_clip_names):
    data, clips = write_case("clip_frames"), {}
    for index, path in enumerate(sorted(data.glob("*.png"))):
        name = path.stem if has_clip_names else str(index * 37 % 100)
        clips[str(data / f"{name}.png")] = index // 10
        for suffix in (".png", ".txt"):
            path.with_suffix(suffix).rename(data / f"{name}{suffix}")
    splits = hold_out(read_dataset(data)).splits
    train, val = (
        {clips[record["file_name"]] for record in splits[split]} for split in ("train", "val")
    )
    assert len(train) == 8 and len(val) == 2


@pytest.mark.parametrize("class_names", ["left\nright", "one\nother"])
def test_mirrored_classes(write_case, tmp_path, class_names):
    data = write_case("mirrored_classes")
    (data / "classes.txt").write_text(class_names)
    train_two_steps(data, tmp_path / "run")
    assert read_checkpoint(tmp_path / "run").config["INPUT.RANDOM_FLIP"] == "none"


def test_unmirrored_classes_keep_flip_augmentation(data):
    dataset = read_dataset(data)
    assert find_mirrored_classes(dataset.splits["train"], ["bright", "leftover"]) == ()


def test_tied_scores(write_case, tmp_path):
    data = write_case("tied_scores")
    files = "--results", data / "results.json", "--data", data / "ground_truth.json"
    run_cli("evaluate", *files, "--output", tmp_path / "out")
    assert round(load_json(tmp_path / "out/evaluation.json")["bbox"]["AP"], 1) == 50.5


def test_validation_subdirectory(write_case, tmp_path):
    data = write_case("validation_subdirectory")
    train_two_steps(data, tmp_path / "run", "--val", data / "night")
    assert len(read_checkpoint(tmp_path / "run").trained_on) == 20
    assert load_json(tmp_path / "run/evaluation.json")["images"] == 6


def test_reencoded_images(write_case, tmp_path):
    data = write_case("reencoded_images")
    train_two_steps(data / "original", tmp_path / "run")
    run_cli(
        "evaluate", tmp_path / "run", "--data", data / "reencoded", "--output", tmp_path / "out"
    )
    scores, expected = (load_json(tmp_path / name / "evaluation.json") for name in ("out", "run"))
    assert (scores["images"], scores["images_trained_on"]) == (8, 0)
    assert scores["bbox"] == expected["bbox"]


def test_class_name_case_mismatch(write_case, tmp_path):
    data = write_case("class_name_case_mismatch")
    box = {"class": "brick", "score": 0.9, "box": CENTRE_BOX}
    predictions = [{"file": f"p{index}.png", "detections": [box]} for index in range(10)]
    (tmp_path / "predictions.json").write_text(json.dumps(predictions))
    files = "--results", tmp_path / "predictions.json", "--data", data / "mixed"
    run_cli("evaluate", *files, "--output", tmp_path / "out")
    assert load_json(tmp_path / "out/evaluation.json")["bbox"]["AP"] == pytest.approx(50)


def test_masks_with_holes(write_case):
    for record in read_dataset(write_case("masks_with_holes")).splits["train"]:
        rle = record["annotations"][0]["segmentation"]
        polygons = masks.Patch.from_segmentation(rle, 96, 128).to_polygons()
        area = mask_utils.area(masks.to_rle(polygons, 96, 128))
        assert area == pytest.approx(mask_utils.area(rle), rel=0.05)


def test_transport_stream(write_case, trained, tmp_path):
    run_cli("predict", trained, write_case("transport_stream"), "--output", tmp_path / "out")
    assert [record["status"] for record in load_json(tmp_path / "out/predictions.json")] == [
        "ok"
    ] * 21


def test_variable_frame_rate(write_case, trained, tmp_path):
    run_cli("predict", trained, write_case("variable_frame_rate"), "--output", tmp_path / "out")
    assert [record["status"] for record in load_json(tmp_path / "out/predictions.json")] == [
        "ok"
    ] * 220
    expected = np.array([*range(0, 400, 40), *range(400, 800, 4)]) / 1000
    for name in ("slow.mov.mp4", "slow.mkv.mp4"):
        with av.open(str(tmp_path / "out/drawn" / name)) as video:
            assert [frame.time for frame in video.decode(video=0)] == pytest.approx(expected)


def test_dense_scene(write_case, tmp_path):
    data = write_case("dense_scene")
    sizes = (
        "INPUT.MIN_SIZE_TRAIN",
        320,
        "INPUT.MIN_SIZE_TEST",
        320,
        "MODEL.RPN.POST_NMS_TOPK_TEST",
        200,
    )
    options = "--output", tmp_path / "run", "--config", TINY, "--epochs", 16
    run_cli("train", "--data", data / "data", *options, *sizes, "MODEL.RPN.PRE_NMS_TOPK_TEST", 400)
    run_cli("predict", tmp_path / "run", data / "dense", "--output", tmp_path, "--threshold", 0.05)
    limits = ["TEST.DETECTIONS_PER_IMAGE", 400]
    limits += ["MODEL.RPN.PRE_NMS_TOPK_TEST", 3200, "MODEL.RPN.POST_NMS_TOPK_TEST", 3200]
    expected = Detector.load(tmp_path / "run", overrides=limits)(data / "dense/0.png")
    assert len(load_json(tmp_path / "predictions.json")[0]["detections"]) >= len(expected) > 100
