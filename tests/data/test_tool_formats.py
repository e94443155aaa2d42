"""The files of CVAT, Label Studio and VIA, CSV tables, mask images, and dialects of the others."""

import base64
import itertools

import numpy as np
import pytest
from PIL import Image
from samples import (
    OBJECTS,
    YOLO_ROWS,
    assert_reads_sample,
    build_coco,
    build_csv,
    build_cvat,
    build_label_studio,
    build_labelme,
    build_via,
    get_only_problem,
    list_objects,
    write,
    write_image,
    write_labels,
)

from accurate_rcnn import UserError
from accurate_rcnn.data import masks
from accurate_rcnn.data.images.decoding import read_image, read_record_image
from accurate_rcnn.data.reading.dataset import read_dataset

RING = np.zeros((80, 100), bool)
RING[20:60, 10:50], RING[30:40, 20:30] = True, False


def read_first_mask(directory):
    annotation = read_dataset(directory).splits["train"][0]["annotations"][0]
    return masks.decode(annotation["segmentation"], 80, 100) > 0


def write_cvat_shapes(directory, shapes):
    element = f'<image id="0" name="a.jpg" width="100" height="80">{shapes}</image>'
    write(directory / "annotations.xml", f"<annotations>{element}</annotations>")


def write_label_studio_region(directory, value):
    tasks = build_label_studio()
    results = tasks[0]["annotations"][0]["result"]
    results[:] = [results[0] | {"value": value}]
    write(directory / "export.json", tasks)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.xml", build_cvat()),
        ("x.json", build_label_studio()),
        ("x.json", build_via()),
        ("x.csv", build_csv()),
    ],
)
def test_listing_file_by_directory_or_file_path(image_directory, name, content):
    write(image_directory / name, content)
    assert_reads_sample(image_directory)
    assert_reads_sample(image_directory / name)


def test_cvat_masks_groups_ellipses_and_lines(image_directory):
    runs = [0] + [len(list(run)) for _, run in itertools.groupby(RING[20:60, 10:50].ravel())]
    write_cvat_shapes(
        image_directory,
        f'<mask label="a" rle="{str(runs)[1:-1]}" left="10" top="20" width="40" height="40"/>'
        '<polygon label="b" group_id="1" points="0,0;9,0;9,9"/><tag label="day"/>'
        '<polygon label="b" group_id="1" points="20,0;30,0;30,5"/>'
        '<ellipse label="c" cx="50" cy="40" rx="20" ry="10" rotation="90"/>'
        '<polyline label="d" points="0,0;9,9"/>',
    )
    expected = [("a", [10, 20, 50, 60]), ("b", [0, 0, 30, 9]), ("c", [40, 20, 60, 60])]
    assert list_objects(read_dataset(image_directory)) == expected
    assert np.array_equal(read_first_mask(image_directory), RING)
    assert "polyline 'd'" in get_only_problem(image_directory).message


def test_cvat_tracks(tmp_path):
    boxes = ""
    for frame in range(2):
        write_image(tmp_path / f"frame_{frame:06}.PNG")
        boxes += f'<box frame="{frame}" outside="{frame}" xtl="1" ytl="2" xbr="30" ybr="40"/>'
    write(tmp_path / "x.xml", f'<annotations><track label="cat">{boxes}</track></annotations>')
    dataset = read_dataset(tmp_path)
    assert [list_objects(dataset, index=i) for i in range(2)] == [[("cat", [1, 2, 30, 40])], []]


@pytest.mark.parametrize(
    "url", ["/data/upload/3/0a1b2c3d-a.jpg", "/data/local-files/?d=x%2Fa.jpg", "s3://b/a.jpg?v=1"]
)
def test_label_studio_urls(image_directory, url):
    write(image_directory / "export.json", build_label_studio(url))
    assert_reads_sample(image_directory)


def test_label_studio_json_min(image_directory):
    results = build_label_studio()[0]["annotations"][0]["result"]
    regions = [
        result["value"] | {"original_width": 100, "original_height": 80} for result in results
    ]
    write(
        image_directory / "x.json",
        [{"id": 1, "annotation_id": 1, "image": "a.jpg", "label": regions}],
    )
    assert_reads_sample(image_directory)


def test_label_studio_skipped_tasks_are_not_background(image_directory):
    write_image(image_directory / "b.jpg")
    skipped = {"data": {"image": "b.jpg"}, "annotations": [{"was_cancelled": True, "result": []}]}
    write(image_directory / "export.json", [*build_label_studio(), skipped])
    assert get_only_problem(image_directory)[:2] == ("image without labels", "b.jpg")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"x": 50, "y": 25, "width": 30, "height": 25, "rotation": 90}, [30, 20, 50, 50]),
        ({"points": [[10, 25], [50, 25], [50, 75]]}, [10, 20, 50, 60]),
        ({"x": 50, "y": 50, "radiusX": 10, "radiusY": 25}, [40, 20, 60, 60]),
    ],
)
def test_label_studio_shapes(image_directory, value, expected):
    write_label_studio_region(image_directory, value | {"labels": ["cat"]})
    assert list_objects(read_dataset(image_directory)) == [("cat", expected)]


def test_label_studio_brush(image_directory):
    values = (RING.ravel() * 255).repeat(4).tolist()
    # The header; two literal bytes; then repeated runs with lengths of 16 bits.
    bits = f"{len(values):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}" + "0" + "00" + "001" + "0" * 16
    for value, run in itertools.groupby(values[2:]):
        bits += f"111{len(list(run)) - 1:016b}{value:08b}"
    rle = [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]
    write_label_studio_region(image_directory, {"rle": rle, "brushlabels": ["cat"]})
    assert np.array_equal(read_first_mask(image_directory), RING)


def test_via_project_and_class_attribute_selection(image_directory):
    content = build_via()
    regions = content["a.jpg1"]["regions"]
    for region in regions:
        region["region_attributes"]["quality"] = "good"
    regions[0]["shape_attributes"] = {
        "name": "polygon",
        "all_points_x": [10, 50, 50],
        "all_points_y": [20, 20, 60],
    }
    content["a.jpg1"]["regions"] = dict(enumerate(regions))
    write(image_directory / "via.json", {"_via_settings": {}, "_via_img_metadata": content})
    assert (
        "segmentation" in assert_reads_sample(image_directory).splits["train"][0]["annotations"][0]
    )
    write(
        image_directory / "via.json",
        (image_directory / "via.json").read_text().replace('"label"', '"animal"'),
    )
    with pytest.raises(UserError, match="animal, quality"):
        read_dataset(image_directory)


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg,10,20,50,60,cat\n\na.jpg,60,8,90,40,dog\n",
        "sep=,\nMy labels\na.jpg,10,20,50,60,cat,\na.jpg,60,8,90,40,dog,\n",
        "\ufeffLabel;X Min;Y Min;X Max;Y Max;Image\r\n"
        "cat;10,0;20;50;60;a.jpg\r\ndog;60;8;90;40;a.jpg",
        ',image_id,image_path,x1,y1,x2,y2,class\n0,7,a.jpg,10,20,50,60,"cat"\n'
        "1,7,a.jpg,60,8,90,40,dog",
    ],
)
def test_csv_dialects(image_directory, text):
    write(image_directory / "labels.csv", text)
    assert_reads_sample(image_directory)


def test_csv_backgrounds_bad_rows_and_splits(image_directory):
    for name in "bc":
        write_image(image_directory / f"{name}.jpg")
    write(image_directory / "train.csv", "b.jpg,,,,,\nc.jpg,1,2,x,4,cat\n")
    write(image_directory / "test.csv", build_csv())
    dataset = read_dataset(image_directory)
    assert list_objects(dataset) == [] and list_objects(dataset, "test") == OBJECTS
    assert get_only_problem(image_directory).message.startswith("Line 2: ")


@pytest.mark.parametrize(
    ("path", "values"),
    [
        ("masks/a.png", np.uint8([1, 2])),
        ("PedMasks/a_mask.png", np.uint16([300, 7000])),
        ("a_masks.tif", np.uint8([255, 255])),
        ("masks/a.png", np.uint8([[0, 0, 9], [9, 0, 0]])),
    ],
)
def test_instance_id_mask_image(image_directory, path, values):
    pixels = np.zeros((80, 100, *values.shape[1:]), values.dtype)
    pixels[RING], pixels[8:40, 60:90] = values
    (image_directory / path).parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(image_directory / path)
    dataset = read_dataset(image_directory)
    assert sorted(list_objects(dataset)) == [("object", box) for _, box in OBJECTS]
    rles = [annotation["segmentation"] for annotation in dataset.splits["train"][0]["annotations"]]
    assert masks.encode(RING) in rles and dataset.problems == []


@pytest.mark.parametrize(
    ("template", "class_names"),
    [("a/masks/{}.png", ["object"] * 2), ("masks/{}/a.png", ["cat", "dog"])],
)
def test_mask_image_per_object_or_class(tmp_path, template, class_names):
    write_image(tmp_path / "a/images/a.png")
    for name, (x1, y1, x2, y2) in OBJECTS:
        (path := tmp_path / template.format(name)).parent.mkdir(exist_ok=True, parents=True)
        mask = Image.new("L", (100, 80))
        mask.paste(255, (x1, y1, x2, y2))
        mask.save(path)
    assert list_objects(read_dataset(tmp_path)) == list(zip(class_names, dict(OBJECTS).values()))


def test_labelme_with_only_an_embedded_image(image_directory):
    expected, encoded = (
        read_image(image_directory / "a.jpg"),
        (image_directory / "a.jpg").read_bytes(),
    )
    write(
        image_directory / "a.json",
        build_labelme() | {"imageData": base64.b64encode(encoded).decode()},
    )
    (image_directory / "a.jpg").unlink()
    assert np.array_equal(
        read_record_image(assert_reads_sample(image_directory).splits["train"][0]), expected
    )


def test_labelme_group_merges_rectangle_and_polygon(image_directory):
    content = build_labelme()
    content["shapes"][0]["group_id"] = 0
    points = [[10, 20], [50, 20], [50, 60]]
    content["shapes"].append({"label": "cat", "group_id": 0, "points": points})
    write(image_directory / "a.json", content)
    assert (
        "segmentation" in assert_reads_sample(image_directory).splits["train"][0]["annotations"][0]
    )


@pytest.mark.parametrize("is_nested", [False, True])
def test_coco_polygons_as_pairs(image_directory, is_nested):
    content, points = build_coco(), [[10, 20], [50, 20], [50, 60]]
    content["annotations"][0]["segmentation"] = [points] if is_nested else points
    write(image_directory / "labels.json", content)
    annotation = assert_reads_sample(image_directory).splits["train"][0]["annotations"][0]
    assert annotation["segmentation"] == [[10, 20, 50, 20, 50, 60]]


@pytest.mark.parametrize(
    "text",
    [
        "0 0.3 0.5 0.4 0.5 0.2 0.4 2 0 0 0\n1 0.75 0.3 0.3 0.4 0.7 0.2 1 0.8 0.3 2",
        "0 0.3 0.5 0.4 0.5 0.2 0.4 0 0\n1 0.75 0.3 0.3 0.4 0 0 0.8 0.3",
        "0 7 0.3 0.5 0.4 0.5\n1 -1 0.75 0.3 0.3 0.4",
        "0 0.1 0.25 0.5 0.25 0.5 0.75 4\n1 0.6 0.1 0.9 0.1 0.9 0.5 0.6 0.5 12",
        YOLO_ROWS.replace("\n", " 0.87\n"),
    ],
)
def test_yolo_rows_with_keypoints_track_ids_or_scores(image_directory, text):
    write_labels("yolo", image_directory)
    write(image_directory / "a.txt", text)
    assert_reads_sample(image_directory)


def test_duplicate_category_names_are_reported(image_directory):
    content = build_coco()
    content["categories"][1]["name"] = "cat"
    write(image_directory / "labels.json", content)
    assert "ids 1, 2 share the name 'cat'" in get_only_problem(image_directory).message


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("camera.csv", "file,width,height,iso,hour,site\na.jpg,100,80,200,9,north\n"),
        ("tags.json", [{"id": 1, "file": "a.jpg", "tags": [{"weather": "rain"}]}]),
    ],
)
def test_metadata_files_are_not_labels(image_directory, name, content):
    write_labels("voc", image_directory)
    write(image_directory / name, content)
    assert_reads_sample(image_directory)


def test_flat_images_under_a_mask_directory_are_images(tmp_path):
    for split in ("train", "val"):
        write(tmp_path / f"face_masks/{split}/labels.json", build_coco("a.png"))
        Image.new("L", (100, 80), len(split)).save(tmp_path / f"face_masks/{split}/a.png")
    assert_reads_sample(tmp_path)
