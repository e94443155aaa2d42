"""Names that only resemble a split, and the splits and classes in data.yaml."""

from pathlib import Path

import pytest
from samples import YOLO_ROWS, build_voc, write, write_image

from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.reading.split_names import find_named_splits


def write_directories(root, names, suffix=".txt"):
    for name in names:
        write_image(root / name / f"{name}.jpg")
        write(root / name / f"{name}{suffix}", YOLO_ROWS if suffix == ".txt" else build_voc())


def get_directories_by_split(dataset):
    return {
        split: [Path(record["file_name"]).parent.name for record in records]
        for split, records in dataset.splits.items()
    }


@pytest.mark.parametrize(
    ("paths", "expected_splits", "reported_count"),
    [
        ("test_tubes beakers flasks", "- - -", 1),
        ("images/TestStrips images/swabs", "- -", 1),
        ("train_station val_gardena test_strips beach", "- - - -", 2),
        ("blood_test beakers flasks", "- - -", 1),
        ("test_tubes", "-", 1),
        ("val test_tubes beakers flasks", "val - - -", 1),
        ("test_tubes.json beakers.json", "- -", 1),
        ("test_tubes/train test_tubes/val beakers/test", "train val test", 0),
        ("train/test_tubes train/beakers val/test_tubes", "train train val", 0),
        ("contest latest valves trains", "- - - -", 0),
        ("Test_Images beakers flasks", "test - -", 0),
        ("test_set train2017 beakers", "test train -", 0),
        ("test", "test", 0),
        ("test-dev2017 day", "test -", 0),
        ("trainset testset", "train test", 0),
        ("train_data val_data", "train val", 0),
        ("cars_train cars_test bikes", "train test -", 0),
        ("cars cars_test bikes", "- test -", 0),
        ("train test_night extra", "train test -", 0),
        ("train_day test_night export.json annotations", "train test - -", 1),
        ("day night_test", "- test", 1),
    ],
)
def test_split_names_depend_on_siblings(paths, expected_splits, reported_count):
    splits, problems = find_named_splits(paths.split())
    assert " ".join(splits[path] or "-" for path in paths.split()) == expected_splits
    assert len(problems) == reported_count


def test_subject_directory_is_training_data_and_reported(tmp_path):
    names = ["beakers", "flasks", "test_tubes"]
    write_directories(tmp_path, names, ".xml")
    dataset = read_dataset(tmp_path)
    assert get_directories_by_split(dataset) == {"train": names}
    assert [problem[:2] for problem in dataset.problems] == [("ambiguous split name", "test_tubes")]
    write(tmp_path / "data.yaml", "train: .")
    assert read_dataset(tmp_path).problems == []


@pytest.mark.parametrize("suffix", [".txt", ".xml"])
def test_data_yaml_without_names_states_splits(tmp_path, suffix):
    write_directories(tmp_path, "abc", suffix)
    write(tmp_path / "data.yaml", "train: a\nvalid: b\ntest: c")
    write(tmp_path / "args.yaml", "val: true\ntrain: {epochs: 3}")
    expected = {"train": ["a"], "val": ["b"], "test": ["c"]}
    assert get_directories_by_split(read_dataset(tmp_path)) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("brick", ["brick"]),
        ("traffic light", ["traffic light"]),
        ("brick, tile", ["brick", "tile"]),
        ("data/obj.names", ["0"]),
    ],
)
def test_names_as_one_string(image_directory, names, expected):
    write(image_directory / "a.txt", "0 0.5 0.5 0.2 0.2")
    write(image_directory / "data.yaml", f"names: {names}")
    assert read_dataset(image_directory).classes == expected
