import shlex
import shutil
from pathlib import Path

import pytest
from helpers import write_coco
from samples import YOLO_ROWS, build_coco, build_voc, read_training_data, write, write_image

from accurate_rcnn import UserError
from accurate_rcnn.data.checks.problems import find_problems
from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.splits.access import require_usable, select_split
from accurate_rcnn.data.splits.history import History
from accurate_rcnn.data.splits.holdout import hold_out


def get_stems_by_split(dataset):
    return {
        name: "".join(Path(record["file_name"]).stem for record in records)
        for name, records in dataset.splits.items()
    }


def write_voc(directory, names, **lists):
    for name in names:
        write_image(directory / f"JPEGImages/{name}.jpg")
        write(directory / f"Annotations/{name}.xml", build_voc())
    for split, members in lists.items():
        write(directory / f"ImageSets/Main/{split}.txt", "\r\n".join(members), "utf-8-sig")


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        (
            {"train": "ab", "val": "c", "trainval": "abc", "test": "d"},
            {"train": "ab", "val": "c", "test": "d"},
        ),
        ({"trainval": "abc", "test": "d"}, {"train": "abc", "test": "d"}),
        ({"trainval": "abcd", "val": "d"}, {"train": "abc", "val": "d"}),
        ({"trainval": "abcd", "train": "ab"}, {"train": "ab", "val": "cd"}),
        ({"default": "abcd", "train_val": "a"}, {"train": "abcd"}),
        ({"test": "ab"}, {"test": "ab"}),
    ],
)
def test_voc_lists(tmp_path, lists, expected):
    write_voc(tmp_path, sorted(set("".join(lists.values()))), **lists)
    write(tmp_path / "ImageSets/Segmentation/train.txt", "a") if "train" in lists else None
    write_image(tmp_path / "SegmentationClass/a.png")
    dataset = read_dataset(tmp_path)
    assert get_stems_by_split(dataset) == expected and dataset.problems == []


def test_trainval_union_and_custom_list(tmp_path):
    write_voc(tmp_path, "abcd", train="ab", val="c", test="d", even="bd")
    dataset = read_dataset(tmp_path, lists=["even"])
    assert (
        len(select_split(dataset, "trainval")) == 3 and get_stems_by_split(dataset)["even"] == "bd"
    )
    with pytest.raises(UserError, match="no split 'vla'"):
        select_split(dataset, "vla")


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("{}", "{}"),
        ("images/{}", "labels/{}"),
        ("{}/images", "{}/labels"),
        ("{}_Images", "{}_Labels"),
        ("{}2017", "xml/{}"),
    ],
)
def test_splits_from_directory_names(tmp_path, images, labels):
    for split in ("Train", "valid", "TEST"):
        write_image(tmp_path / images.format(split) / "1.jpg")
        write(
            tmp_path / labels.format(split) / "1.xml", build_voc(objects=[(split, [1, 2, 30, 40])])
        )
    dataset = read_dataset(tmp_path)
    assert list(dataset.splits) == ["train", "val", "test"]
    for (record,) in dataset.splits.values():
        assert (
            images.format(dataset.classes[record["annotations"][0]["category_id"]])
            in record["file_name"]
        )


def write_yolo(directory, description):
    for name, subdirectory in zip("abcd", ["day", "day/late", "Night", "dusk"]):
        write_image(directory / f"images/{subdirectory}/{name}.jpg")
        write(directory / f"labels/{subdirectory}/{name}.txt", YOLO_ROWS)
    write(directory / "data.yaml", f"names: [cat, dog]\n{description}")


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("train: images/day\nval: images/Night\ntest: images/dusk", ["ab", "c", "d"]),
        ("train: ../images/day/\nval: /old/images/night\ntest: C:\\images\\dusk", ["ab", "c", "d"]),
        (
            "train: [images/day, images/dusk]\nval: images/day/late\ntest: images/Night",
            ["ad", "b", "c"],
        ),
        ("train: .\nval: .\ntest: images/dusk", ["cab", None, "d"]),
        ("train: auto_1.txt\nval: auto_2.txt\ntest: images/dusk", ["ac", "b", "d"]),
        ("path: images\ntrain: day\nvalidation: Night\ntest: dusk", ["ab", "c", "d"]),
        ("train: gone\nval: 3\ntest:", ["cabd", None, None]),
    ],
)
def test_splits_from_data_yaml(tmp_path, description, expected):
    write_yolo(tmp_path, description)
    write(tmp_path / "auto_1.txt", "./images/day/a.jpg\n./images/Night/c.jpg\n")
    write(tmp_path / "auto_2.txt", "./images/day/late/b.jpg\n")
    dataset = read_dataset(tmp_path)
    assert [
        get_stems_by_split(dataset).get(split) for split in ("train", "val", "test")
    ] == expected
    assert dataset.problems == []


def test_a_file_as_data_keeps_its_split_column(tmp_path):
    rows = ["filename,class,xmin,ymin,xmax,ymax,split"]
    for name, split in zip("abc", ("train", "valid", "test")):
        write_image(tmp_path / f"{name}.jpg")
        rows.append(f"{name}.jpg,cat,1,2,30,40,{split}")
    write(tmp_path / "boxes.csv", "\n".join(rows))
    expected = {"train": "a", "val": "b", "test": "c"}
    assert get_stems_by_split(read_dataset(tmp_path / "boxes.csv")) == expected


def test_conflicting_yaml_splits_raise(tmp_path):
    write_yolo(tmp_path, "train: images/day\nval: images/dusk")
    write(tmp_path / "fold2.yaml", "names: [cat, dog]\ntrain: images/dusk\nval: images/day")
    with pytest.raises(UserError, match=r"data\.yaml and fold2\.yaml name different splits"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("names: [cat, dog]\ntrain: train\nval: train", {"train": "a", "test": "b"}),
        ("names: [cat, dog]\ntrain: .\nval: .", {"train": "a", "test": "b"}),
        ("names: [cat, dog]\ntrain: train\nval: test", {"train": "a", "val": "b"}),
        ("nc: 2\ntrain: test\nval: train", {"train": "b", "val": "a"}),
    ],
)
def test_data_yaml_overrides_directory_names(tmp_path, description, expected):
    for path in ("train/a", "test/b"):
        write_image(tmp_path / f"{path}.jpg")
        write(tmp_path / f"{path}.txt", YOLO_ROWS)
    write(tmp_path / "data.yaml", description)
    assert get_stems_by_split(read_dataset(tmp_path)) == expected


@pytest.mark.parametrize(
    "template", ["train_data/images/{}", "test_set/{}", "{}/train", "{}_images/test_tube"]
)
def test_sibling_directories_determine_splits(tmp_path, template):
    for split, name in {"train": "a", "val": "b", "test": "c"}.items():
        write_image(tmp_path / template.format(split) / f"{name}.jpg")
        write(tmp_path / template.format(split) / f"{name}.xml", build_voc())
    assert get_stems_by_split(read_dataset(tmp_path)) == {"train": "a", "val": "b", "test": "c"}


def test_class_directory_named_train_raises(tmp_path):
    for name in ("bus", "car", "train"):
        write_image(tmp_path / name / "a.jpg")
        write(tmp_path / name / "a.xml", build_voc())
    with pytest.raises(UserError, match="If 'train' is a class"):
        read_dataset(tmp_path)


def test_copies_of_evaluation_images_are_excluded_from_training(tmp_path):
    write_voc(tmp_path, "abcde", train="abce", val="d", test="e")
    shutil.copy(tmp_path / "JPEGImages/a.jpg", tmp_path / "JPEGImages/d.jpg")
    dataset = read_training_data(tmp_path)
    assert get_stems_by_split(dataset) == {"train": "bc", "val": "d", "test": "e"}
    assert [problem.file for problem in dataset.problems] == [
        "JPEGImages/a.jpg",
        "JPEGImages/e.jpg",
    ]


def test_suggested_path_is_shell_quoted(tmp_path):
    directory = tmp_path / "my $(data)"
    for split in ("val", "test"):
        write_image(directory / split / "a.jpg")
        write(directory / split / "a.xml", build_voc())
    with pytest.raises(UserError) as error:
        select_split(read_dataset(directory), "train")
    assert shlex.split(str(error.value).partition("--data")[2]) == [str(directory / "val")]


def test_split_directories_combine_with_validation_list(tmp_path):
    for path in ("train/a", "train/b", "test/c"):
        write_image(tmp_path / f"{path}.jpg")
        write(tmp_path / f"{path}.xml", build_voc())
    write(tmp_path / "val.txt", "b")
    assert get_stems_by_split(read_dataset(tmp_path)) == {"train": "a", "val": "b", "test": "c"}


def test_official_coco_layout_as_directory_and_file(tmp_path):
    for split in ("train", "val"):
        write_image(tmp_path / f"{split}2017/a.jpg")
        write(tmp_path / f"annotations/instances_{split}2017.json", build_coco())
        write(tmp_path / f"annotations/person_keypoints_{split}2017.json", build_coco())
    assert read_dataset(tmp_path).problems == []
    ((record,),) = read_dataset(tmp_path / "annotations/instances_val2017.json").splits.values()
    assert record["file_name"].endswith("val2017/a.jpg")


def test_missing_image_is_not_resolved_in_another_split(tmp_path):
    write_image(tmp_path / "test/a.jpg")
    for split in ("train", "test"):
        write(tmp_path / split / "labels.json", build_coco())
    with pytest.raises(UserError, match=r"Only 0 of the 1 train images(?s:.*)missing image"):
        require_usable(read_dataset(tmp_path), "train")


def test_missing_training_split_error_suggests_data_option(tmp_path):
    write_coco(tmp_path / "test", 2)
    write_coco(tmp_path / "valid", 2)
    with pytest.raises(UserError, match=f"--data {tmp_path / 'valid'}"):
        hold_out(read_dataset(tmp_path))
    assert get_stems_by_split(read_dataset(tmp_path / "valid")) == {"train": "01"}


def test_held_out_split_is_deterministic_and_stable_with_new_images(tmp_path):
    write_coco(tmp_path / "first", 20)
    shutil.copytree(tmp_path / "first", tmp_path / "moved")
    original = hold_out(read_dataset(tmp_path / "first"))
    assert [len(records) for records in original.splits.values()] == [16, 4]
    assert get_stems_by_split(hold_out(read_dataset(tmp_path / "moved"))) == get_stems_by_split(
        original
    )
    write_coco(tmp_path / "moved", 60)
    extended = hold_out(
        read_dataset(tmp_path / "moved"),
        History([record["digest"] for record in original.splits["val"]]),
    )
    assert get_stems_by_split(extended)["val"] == get_stems_by_split(original)["val"]


def test_image_copies_stay_in_one_split(tmp_path):
    for name in "abcde":
        for variant in ("x", "y"):
            write_image(tmp_path / f"{name}_jpg.rf.{variant}.jpg")
        shutil.copy(tmp_path / f"{name}_jpg.rf.x.jpg", tmp_path / f"{name}~copy.jpg")
    for path in list(tmp_path.iterdir()):
        write(path.with_suffix(".xml"), build_voc())
    val = hold_out(read_dataset(tmp_path)).splits["val"]
    assert len(val) == 3 and len({Path(record["file_name"]).name[0] for record in val}) == 1


def test_each_problem_is_reported_with_its_file(tmp_path):
    write_voc(tmp_path, "abcdef", train="abcde", val="fg")
    boxes = [
        ("cat", [200, 5, 230, 30]),
        ("cat", [80, 5, 130, 30]),
        ("bird", [1, 1, 9, 9]),
    ]
    write(tmp_path / "Annotations/a.xml", build_voc(objects=boxes))
    write(tmp_path / "JPEGImages/b.jpg", "not an image")
    (tmp_path / "JPEGImages/c.jpg").unlink()
    shutil.copy(tmp_path / "JPEGImages/d.jpg", tmp_path / "JPEGImages/f.jpg")
    write_image(tmp_path / "JPEGImages/new.jpg")
    assert {
        (problem.kind, problem.file) for problem in find_problems(read_training_data(tmp_path))
    } == {
        ("box outside the image", "Annotations/a.xml"),
        ("box partly outside the image", "Annotations/a.xml"),
        ("unreadable image", "JPEGImages/b.jpg"),
        ("missing image", "Annotations/c.xml"),
        ("same image in two splits", "JPEGImages/d.jpg"),
        ("image without labels", "JPEGImages/new.jpg"),
        ("listed but not found", "ImageSets/Main/val.txt"),
        ("class missing from a split", "."),
    }
