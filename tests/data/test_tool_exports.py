"""The exports of CVAT, Label Studio and VIA whose images or classes must be inferred."""

import csv
import json
from pathlib import Path

import pytest
from samples import (
    OBJECTS,
    assert_reads_sample,
    build_label_studio,
    build_via,
    get_only_problem,
    list_objects,
    write,
    write_image,
)

from accurate_rcnn import UserError
from accurate_rcnn.data.reading.dataset import read_dataset

BOX = 'xtl="1" ytl="2" xbr="30" ybr="40"'
RESULTS = build_label_studio()[0]["annotations"][0]["result"]
REGIONS = [result["value"] | {"original_width": 100, "original_height": 80} for result in RESULTS]
UNLABELLED_REGIONS = [
    {key: value for key, value in region.items() if key != "rectanglelabels"} for region in REGIONS
]


def count_objects_by_stem(dataset, split="train"):
    return {
        Path(record["file_name"]).stem: len(record["annotations"])
        for record in dataset.splits[split]
    }


def write_cvat(directory, image_names, content):
    for name in image_names:
        write_image(directory / f"images/{name}.png")
    write(directory / "annotations.xml", f"<annotations>{content}</annotations>")


def format_track(frames, attributes=""):
    boxes = "".join(f'<box frame="{frame}" outside="0" {BOX}/>' for frame in frames)
    return f'<track label="cat" {attributes}>{boxes}</track>'


def write_task(directory, data, results):
    write(directory / "x.json", [{"id": 1, "data": data, "annotations": [{"result": results}]}])


@pytest.mark.parametrize(
    ("pattern", "expected_count", "is_reported"),
    [
        ("bbbb" + "-" * 16, 4, True),
        ("b-b---", 3, True),
        ("b----t", 6, True),
        ("bb-b--", 6, False),
        ("bttt--", 6, False),
    ],
)
def test_cvat_task_with_empty_images(tmp_path, pattern, expected_count, is_reported):
    contents = {"b": f'<box label="cat" {BOX}/>', "t": '<tag label="good"/>', "-": ""}
    images = [f'<image name="{i}.png">{contents[code]}</image>' for i, code in enumerate(pattern)]
    write_cvat(tmp_path, range(len(pattern)), "".join(images))
    dataset = read_dataset(tmp_path)
    assert list(count_objects_by_stem(dataset)) == list(map(str, range(expected_count)))
    assert any(problem.kind == "mostly empty task" for problem in dataset.problems) == is_reported


def test_cvat_job_with_start_frame_and_step(tmp_path):
    job = "<size>3</size><start_frame>10</start_frame><frame_filter>step=5</frame_filter>"
    names = [f"frame_{frame:06}" for frame in (5, 10, 15, 20)]
    write_cvat(tmp_path, names, f"<meta><job>{job}</job></meta>{format_track([10, 20])}")
    assert count_objects_by_stem(read_dataset(tmp_path)) == dict(zip(names[1:], [1, 0, 1]))


def test_cvat_project_numbers_the_tasks_of_a_subset_consecutively(tmp_path):
    tasks, tracks = "", ""
    for task_id, (subset, frame) in enumerate([("Train", 0), ("Train", 3), ("Test", 1)]):
        tasks += f"<task><id>{task_id}</id><size>2</size><subset>{subset}</subset></task>"
        tracks += format_track([frame], f'task_id="{task_id}" subset="{subset}"')
    names = [f"Train/frame_{i:06}" for i in range(4)] + [f"Test/frame_{i:06}" for i in range(2)]
    write_cvat(tmp_path, names, f"<meta><project><tasks>{tasks}</tasks></project></meta>{tracks}")
    dataset = read_dataset(tmp_path)
    assert list(count_objects_by_stem(dataset).values()) == [1, 0, 0, 1]
    assert list(count_objects_by_stem(dataset, "test").values()) == [0, 1]


def test_cvat_subsets_with_equal_image_names(tmp_path):
    images = [
        f'<image name="a.png" subset="{subset}"><box label="{subset}" {BOX}/></image>'
        for subset in ("Train", "Test")
    ]
    write_cvat(tmp_path, ["Train/a", "Test/a"], "".join(images))
    dataset = read_dataset(tmp_path)
    assert list_objects(dataset, "test") == [("Test", [1, 2, 30, 40])] and dataset.problems == []


def test_cvat_task_subset_names_its_split(tmp_path):
    for name, subset in {"a": "default", "b": "Test"}.items():
        image = f'<image name="{name}.png"><box label="cat" {BOX}/></image>'
        write_cvat(
            tmp_path / name, [name], f"<meta><task><subset>{subset}</subset></task></meta>{image}"
        )
    assert count_objects_by_stem(read_dataset(tmp_path), "test") == {"b": 1}


def test_cvat_video_with_frames_from_another_program(tmp_path):
    metadata = "<meta><task><size>2</size><mode>{}</mode></task></meta>"
    write_cvat(tmp_path, ["f9", "f10"], metadata.format("interpolation") + format_track([0]))
    assert count_objects_by_stem(read_dataset(tmp_path)) == {"f9": 1, "f10": 0}
    assert "sorted images" in get_only_problem(tmp_path).message
    write_cvat(tmp_path, ["f11"], metadata.format("annotation") + format_track([0]))
    with pytest.raises(UserError, match="CVAT for images"):
        read_dataset(tmp_path)


def test_cvat_cuboid_and_unknown_shape(tmp_path):
    corners = " ".join(
        f'x{corner}{face}="{10 * face + (corner[1] == "r") * 30}" '
        f'y{corner}{face}="{5 * face + (corner[0] == "b") * 20}"'
        for corner in ("tl", "bl", "tr", "br")
        for face in (1, 2)
    )
    content = f'<image name="a.png"><cuboid label="cat" {corners}/></image>'
    write_cvat(tmp_path, "ab", content + '<image name="b.png"><spline label="cat"/></image>')
    assert list_objects(read_dataset(tmp_path)) == [("cat", [10, 5, 50, 30])]
    assert "<spline> is not one of CVAT's shapes" in get_only_problem(tmp_path).message


@pytest.mark.parametrize(
    ("data", "field", "values"),
    [
        ({"image1": "b.jpg", "image2": "a.jpg"}, "to_name", ["img-2", "img-1"]),
        ({"pages": ["b.jpg", "a.jpg"]}, "item_index", [1, 0]),
    ],
)
def test_label_studio_task_with_two_images(image_directory, data, field, values):
    write_image(image_directory / "b.jpg")
    results = [result | {field: values[0]} for result in RESULTS]
    write_task(image_directory, data, [*results, RESULTS[0] | {field: values[1]}])
    assert count_objects_by_stem(read_dataset(image_directory)) == {"a": 2, "b": 1}


@pytest.mark.parametrize(
    "data", [{"thumbnail": "small.jpg", "image": "a.jpg"}, {"url": "s3://b/a.jpg", "file": "a.jpg"}]
)
def test_label_studio_task_with_one_labelled_image(image_directory, data):
    write_task(image_directory, data, [result | {"to_name": "img"} for result in RESULTS])
    assert_reads_sample(image_directory)


@pytest.mark.parametrize(
    ("data", "result", "expected_message"),
    [
        ({"x": "a.jpg", "y": "a.png"}, RESULTS[0] | {"to_name": "left"}, "selects one of x, y"),
        ({"image": "a.jpg"}, {"type": "splinelabels", "value": {"labels": ["cat"]}}, "spline"),
        ({"image": "a.jpg"}, {"value": UNLABELLED_REGIONS[0]}, "a region has no label"),
    ],
)
def test_label_studio_unreadable_region_skips_image(
    image_directory, data, result, expected_message
):
    write_task(image_directory, data, [RESULTS[1], result])
    assert expected_message in get_only_problem(image_directory).message
    assert read_dataset(image_directory).splits["train"] == []


def test_label_studio_labels_outrank_choices(image_directory):
    results = [result | {"id": index} for index, result in enumerate(RESULTS)]
    choice = {"type": "choices", "from_name": "quality", "value": {"choices": ["blurred"]}}
    others = [
        choice | {"id": 0},
        choice | {"id": "image"},
        {"type": "relation", "labels": ["near"]},
    ]
    write_task(image_directory, {"image": "a.jpg"}, results + others)
    assert_reads_sample(image_directory)


def test_label_studio_json_min_choices_and_transcriptions(image_directory):
    record = {"id": 1, "annotation_id": 1, "image": "a.jpg", "box": UNLABELLED_REGIONS}
    write(image_directory / "x.json", [record | {"class": ["cat", "dog"]}])
    assert_reads_sample(image_directory)
    write(image_directory / "x.json", [record | {"transcription": ["A1", "B2"]}])
    assert read_dataset(image_directory).classes == ["object"]
    assert get_only_problem(image_directory).kind == "no class names"


def test_label_studio_json_min_reads_newest_annotation(image_directory):
    records = [
        {"id": 1, "annotation_id": annotation_id, "image": "a.jpg", "label": regions}
        for annotation_id, regions in [(10, REGIONS), (9, REGIONS[:1])]
    ]
    write(image_directory / "x.json", records)
    assert list_objects(read_dataset(image_directory)) == OBJECTS
    assert get_only_problem(image_directory).kind == "labelled twice"


def test_label_studio_target_storage_without_suffixes(image_directory):
    task = {"id": 1, "data": {"image": "a.jpg"}}
    write(image_directory / "target/7", {"id": 7, "result": RESULTS, "task": task})
    write(
        image_directory / "target/8", {"id": 8, "result": [], "task": task, "was_cancelled": True}
    )
    assert_reads_sample(image_directory)


@pytest.mark.parametrize("delimiter", ",;")
def test_label_studio_csv_export(image_directory, delimiter):
    with open(image_directory / "x.csv", "w", newline="") as file:
        header = ["annotation_id", "annotator", "id", "image", "label", "lead_time"]
        rows = [header, [1, 1, 1, "/data/upload/1/a.jpg", json.dumps(REGIONS), 3.5]]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert_reads_sample(image_directory)


def write_via_attributes(directory, values_by_key, definitions=None):
    content = build_via()
    content["a.jpg1"]["regions"] = [
        {
            "shape_attributes": {"name": "rect", "x": index, "y": 2, "width": 9, "height": 9},
            "region_attributes": dict(zip(values_by_key, values)),
        }
        for index, values in enumerate(zip(*values_by_key.values()))
    ]
    project = {"_via_img_metadata": content, "_via_attributes": {"region": definitions or {}}}
    write(directory / "x.json", project)


@pytest.mark.parametrize(
    ("values_by_key", "option_key", "is_reported"),
    [
        ({"name": "pqrstu", "type": "ababab"}, None, False),
        ({"name": ["not_defined"] * 2, "type": "ab"}, None, False),
        ({"name": "pq", "type": "ab"}, "type", False),
        ({"name": "ababab", "quality": "xxxxyy"}, "quality", False),
        ({"class": "ab", "name": "pp"}, None, False),
        ({"name": "ababab", "type": "xxxxyy"}, None, True),
    ],
)
def test_via_class_attribute(image_directory, values_by_key, option_key, is_reported):
    write_via_attributes(image_directory, values_by_key, {option_key: {"type": "dropdown"}})
    dataset = read_dataset(image_directory)
    assert (dataset.classes, bool(dataset.problems)) == (["a", "b"], is_reported)


def test_via_descriptions_replace_only_option_codes(image_directory):
    options = {"cup": "Cup (object)", "2": "bird", "3": ""}
    values = {"class": [{key: True} for key in options]}
    write_via_attributes(
        image_directory, values, {"class": {"type": "checkbox", "options": options}}
    )
    assert read_dataset(image_directory).classes == ["3", "bird", "cup"]
