"""The objects and problems of each export in label_cases.py."""

import label_cases
import pytest
from label_cases import CENTER_BOX, ROTATED_BOX, TWO_BOXES

from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.records import get_training_annotations

ROTATED, CENTERED = [("brick", ROTATED_BOX)], [("brick", CENTER_BOX)]
TWO_CLASSES = list(zip(("brick", "tile"), TWO_BOXES))
FIRST, SECOND = ([("brick", box)] for box in TWO_BOXES)
# By case: the objects of each image.
EXPECTED_OBJECTS = {
    "voc_rotation_attribute": [ROTATED] * 6,
    "yolo_angle_column": [ROTATED, *[[("brick", (58, 8, 70, 88))]] * 2] * 2,
    "rolabelimg_rotated_box": [ROTATED] * 6,
    "dota_text": [CENTERED] * 6,
    "kitti_text": [[("Brick", CENTER_BOX)]] * 6,
    "open_images_table": [[("Brick", CENTER_BOX)]] * 6,
    "label_studio_rotated_json_min": [ROTATED] * 6,
    "label_studio_per_region_choices": [TWO_CLASSES] * 6,
    "label_studio_bitmask": [FIRST + SECOND] * 6,
    "label_studio_two_images_per_task": [FIRST, SECOND] * 3,
    "label_studio_file_per_task": [CENTERED] * 6,
    "label_studio_unannotated_json_min": [CENTERED] * 2,
    "cvat_video_empty_frames": [CENTERED] * 6 + [[]] * 6,
    "cvat_tracks_on_image_task": [[("brick", (x, 24, x + 20, 72))] for x in range(4, 104, 10)],
    "cvat_project_with_two_subsets": [FIRST] * 6 + [SECOND] * 6,
    "via_default_project_attributes": [TWO_CLASSES] * 6,
    "via_dropdown_option_ids": [TWO_CLASSES] * 6,
    "via_csv_export": [CENTERED] * 6,
}
EXPECTED_PROBLEMS = {
    "yolo_angle_column": ["ambiguous field"],
    "label_studio_unannotated_json_min": ["image without labels"] * 4,
}


def read_case(name, directory):
    getattr(label_cases, f"write_{name}")(directory)
    return read_dataset(directory)


@pytest.mark.parametrize("name", EXPECTED_OBJECTS)
def test_objects_and_problems(tmp_path, name):
    dataset = read_case(name, tmp_path)
    objects = [
        [
            (dataset.classes[annotation["category_id"]], tuple(map(round, annotation["bbox"])))
            for annotation in get_training_annotations(record)
        ]
        for records in dataset.splits.values()
        for record in records
    ]
    assert objects == EXPECTED_OBJECTS[name]
    assert set(dataset.classes) == {label for image in objects for label, _ in image}
    assert [problem.kind for problem in dataset.problems] == EXPECTED_PROBLEMS.get(name, [])


@pytest.mark.parametrize(
    ("name", "split", "file_name"),
    [
        ("cvat_tracks_on_image_task", "train", "images/frame_000001.png"),
        ("cvat_project_with_two_subsets", "train", "images/Train/frame_000000.PNG"),
        ("cvat_project_with_two_subsets", "val", "images/Validation/frame_000000.PNG"),
        ("label_studio_two_images_per_task", "train", "left0.png"),
    ],
)
def test_first_image_of_split(tmp_path, name, split, file_name):
    assert read_case(name, tmp_path).splits[split][0]["file_name"] == str(tmp_path / file_name)
