"""Labels that contradict themselves, or that would turn a labelled object into background."""

import os

import pytest
from helpers import run_failing_cli
from PIL import Image
from samples import (
    OBJECTS,
    YOLO_ROWS,
    assert_reads_sample,
    build_coco,
    build_labelme,
    build_voc,
    get_only_problem,
    list_objects,
    write,
    write_image,
    write_labels,
)

from accurate_rcnn import UserError
from accurate_rcnn.data import masks
from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.records import get_training_annotations


def write_modified_coco(directory, **fields):
    """Write the COCO sample with `fields` merged into its first annotation."""
    content = build_coco()
    content["annotations"][0] |= fields
    write(directory / "labels.json", content)


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": [50, 60, -40, -40]},
        {"bbox": [10, 60, 40, -40]},
        {"attributes": {"rotation": 0.0}},
        {"area": 1600, "segmentation": [[10, 20, 30, 20, 30, 60]]},
    ],
)
def test_equivalent_coco_boxes(image_directory, fields):
    write_modified_coco(image_directory, **fields)
    assert_reads_sample(image_directory)


def test_voc_corners_in_any_order(image_directory):
    swapped = build_voc().replace("xmin", "swap").replace("xmax", "xmin").replace("swap", "xmax")
    write(image_directory / "a.xml", swapped)
    assert_reads_sample(image_directory)


def test_empty_box_is_reported(image_directory):
    write_modified_coco(image_directory, bbox=[10, 20, 0, 40])
    assert get_only_problem(image_directory).kind == "box with no area"
    assert list_objects(read_dataset(image_directory)) == OBJECTS[1:]


def test_rotated_cvat_box_becomes_enclosing_box(image_directory):
    write_modified_coco(image_directory, bbox=[10, 35, 60, 10], attributes={"rotation": 90.0})
    assert list_objects(read_dataset(image_directory))[0] == ("cat", [35, 10, 45, 70])


@pytest.mark.parametrize(
    ("fields", "expected_count"),
    [({"iscrowd": 1}, 1), ({"ignore": 1}, 1), ({"iscrowd": 1, "attributes": {}}, 2)],
)
def test_crowds_ignored_objects_and_painted_cvat_masks(image_directory, fields, expected_count):
    rle = masks.to_rle([[10, 20, 50, 20, 50, 60, 10, 60]], 80, 100)
    write_modified_coco(image_directory, segmentation=rle, **fields)
    assert (
        len(get_training_annotations(read_dataset(image_directory).splits["train"][0]))
        == expected_count
    )


def test_box_disjoint_from_mask_is_reported(image_directory):
    write_modified_coco(image_directory, segmentation=[[60, 5, 90, 5, 90, 15]])
    assert get_only_problem(image_directory).kind == "box contradicts its mask"
    assert read_dataset(image_directory).splits["train"] == []


@pytest.mark.parametrize("area", [1, 0.2, 8000])
def test_implausible_area_is_reported_and_ignored(image_directory, area):
    write_modified_coco(image_directory, area=area)
    assert get_only_problem(image_directory).kind == "area contradicts its box"
    assert "area" not in read_dataset(image_directory).splits["train"][0]["annotations"][0]


def test_xyxy_coco_bbox_raises(image_directory):
    content = build_coco()
    for annotation, (_, (x1, y1, x2, y2)) in zip(content["annotations"], OBJECTS):
        annotation |= {"bbox": [x1, y1, x2, y2], "area": (x2 - x1) * (y2 - y1)}
    write(image_directory / "labels.json", content)
    with pytest.raises(UserError, match="XYXY"):
        read_dataset(image_directory)


def test_duplicate_annotations_are_removed(image_directory):
    write_labels("yolo", image_directory)
    write(image_directory / "a.txt", YOLO_ROWS * 2 + YOLO_ROWS.replace("0 0.3", "1 0.3"))
    assert list_objects(read_dataset(image_directory)) == [*OBJECTS, ("dog", OBJECTS[0][1])]
    assert {problem.kind for problem in read_dataset(image_directory).problems} == {
        "duplicate annotation"
    }


def test_prediction_file_is_skipped_if_labels_exist(image_directory):
    content = build_coco()
    content["annotations"] = [content["annotations"][0] | {"score": 0.4}]
    write(image_directory / "detections.json", content)
    assert list_objects(read_dataset(image_directory)) == OBJECTS[:1]
    write(image_directory / "labels.json", build_coco())
    assert list_objects(read_dataset(image_directory)) == OBJECTS
    assert get_only_problem(image_directory).file == "detections.json"


def test_yolo_track_ids_are_ignored(image_directory):
    write_labels("yolo", image_directory)
    write(image_directory / "a.txt", YOLO_ROWS.replace("\n", " 17\n"))
    assert_reads_sample(image_directory)


def test_labelme_ignore_label_is_skipped(image_directory):
    content = build_labelme()
    content["shapes"].append(content["shapes"][0] | {"label": "__ignore__"})
    write(image_directory / "a.json", content)
    assert assert_reads_sample(image_directory).classes == ["cat", "dog"]


@pytest.mark.parametrize("other_format", ["voc", "labelme"])
def test_formats_in_one_directory_merge_by_class_name(tmp_path, other_format):
    for name, label_format in zip("abcc", ["yolo", "yolo", other_format, other_format]):
        write_image(tmp_path / f"{name}.jpg")
        write_labels(label_format, tmp_path, name)
    write(tmp_path / "classes.txt", "dog\ncat")
    dataset = read_dataset(tmp_path)
    assert dataset.classes == ["dog", "cat"] and dataset.problems == []
    assert list_objects(dataset, index=2) == OBJECTS


@pytest.mark.parametrize("other_format", ["voc", "yolo", "via", "csv"])
def test_two_formats_for_one_image_must_agree(image_directory, other_format):
    write_labels(other_format, image_directory)
    write(image_directory / "labels.json", build_coco())
    assert_reads_sample(image_directory)
    write_modified_coco(image_directory, category_id=2)
    with pytest.raises(UserError, match=r"labels\.json and a\..* differ on a\.jpg"):
        read_dataset(image_directory)


def test_isolated_conflict_skips_only_its_image(tmp_path):
    for index in range(12):
        write_image(tmp_path / f"{index}.jpg")
        for label_format in ("voc", "yolo"):
            write_labels(label_format, tmp_path, str(index))
    write(tmp_path / "3.xml", build_voc(objects=OBJECTS[:1]))
    assert get_only_problem(tmp_path).kind == "conflicting labels"
    assert len(read_dataset(tmp_path).splits["train"]) == 11


def test_duplicate_image_entries_are_merged(image_directory):
    content = build_coco()
    content["images"].append(content["images"][0] | {"id": 2})
    content["annotations"][1]["image_id"] = 2
    write(image_directory / "labels.json", content)
    assert_reads_sample(image_directory)


def test_mostly_unlabelled_yolo_images_are_not_background(image_directory):
    write_labels("yolo", image_directory)
    for name in "bc":
        write_image(image_directory / f"{name}.jpg")
    dataset = read_dataset(image_directory)
    assert len(dataset.splits["train"]) == 1
    assert [problem.kind for problem in dataset.problems] == ["image without labels"] * 2


def test_check_fails_without_any_object(image_directory, capsys):
    write(image_directory / "a.xml", build_voc(objects=[]))
    assert "no objects" in run_failing_cli(capsys, "check", "--data", image_directory)


def test_malformed_exif_is_ignored(tmp_path):
    exif = b"Exif\0\0" + b"junk" * 4
    Image.new("RGB", (100, 80)).save(tmp_path / "a.jpg", exif=exif, dpi=(72, 72))
    write_labels("voc", tmp_path)
    assert_reads_sample(tmp_path)


def test_fifo_is_reported_and_not_opened(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")
    write_labels("voc", tmp_path)
    assert "not a regular file" in get_only_problem(tmp_path).message
