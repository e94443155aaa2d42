import base64
import io
import json
import unicodedata

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as mask_utils
from samples import (
    OBJECTS,
    PARAMETRIZE_FORMATS,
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
from accurate_rcnn.data.checks.summary import summarize_dataset
from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.reading.formats import labels
from accurate_rcnn.data.records import has_masks


@PARAMETRIZE_FORMATS
@pytest.mark.parametrize(
    ("file", "stem", "image_name"),
    [
        ("images/a.jpg", "a", "a.jpg"),
        ("Images/A.JPG", "a", "a.jpg"),
        ("images/a.png", "a", "a.jpg"),
        ("images/我的 图片.v2.jpg", "我的 图片.v2", "我的 图片.v2.jpg"),
        (unicodedata.normalize("NFD", "images/café.jpg"), "café", "café.jpg"),
        ("images/a.jpg", "a", "C:\\Users\\me\\Desktop\\a.jpg"),
        ("images/a.jpg", "a", "../../gone/a.jpg"),
        ("images/a b.jpg", "a b", "/data/upload/1/a%20b.jpg"),
    ],
)
def test_image_name_variants_are_resolved(tmp_path, format_name, file, stem, image_name):
    write_image(tmp_path / file)
    write_labels(format_name, tmp_path / "LABELS", stem, image_name)
    assert assert_reads_sample(tmp_path).splits["train"][0]["file_name"] == str(tmp_path / file)


@PARAMETRIZE_FORMATS
def test_bom_upper_case_suffixes_and_macos_metadata(image_directory, format_name):
    write_labels(format_name, image_directory, encoding="utf-8-sig")
    for path in list(image_directory.iterdir()):
        path.rename(path.with_suffix(path.suffix.upper()))
        write(image_directory / f"._{path.name}", "metadata")
        write(image_directory / "__MACOSX" / path.name, "metadata")
    assert_reads_sample(image_directory)


@pytest.mark.parametrize("encoding", ["GBK", "UTF-16"])
def test_declared_xml_encoding(image_directory, encoding):
    head = f'<?xml version="1.0" encoding="{encoding}"?>'
    write(
        image_directory / "a.xml",
        head + build_voc(objects=[("红细胞", [1, 2, 30, 40])]),
        encoding,
    )
    assert list_objects(read_dataset(image_directory)) == [("红细胞", [1, 2, 30, 40])]


def test_xml_stem_overrides_filename_element(image_directory):
    write_image(image_directory / "b.jpg")
    write(image_directory / "a.xml", build_voc("b.jpg"))
    write(image_directory / "b.xml", build_voc("b.jpg", objects=[]))
    write(image_directory / "deleted.xml", build_voc("b.jpg"))
    dataset = read_dataset(image_directory)
    assert [list_objects(dataset, index=i) for i in range(2)] == [OBJECTS, []]
    assert [(problem.kind, problem.file) for problem in dataset.problems] == [
        ("missing image", "deleted.xml")
    ]


def test_voc_decimals_no_size_parts_and_difficult(image_directory):
    extra = (
        "<difficult>True</difficult><part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
    )
    write(
        image_directory / "a.xml",
        build_voc(objects=[("cat", [1.5, 2.25, 30.5, 40])], size=(0, 0), extra=extra),
    )
    dataset = read_dataset(image_directory)
    assert list_objects(dataset) == [("cat", [1.5, 2.25, 30.5, 40])]
    record = dataset.splits["train"][0]
    assert (record["width"], record["annotations"][0]["difficult"]) == (100, 1)


@pytest.mark.parametrize("entity", ['"cat"', 'SYSTEM "secret.dat"'])
def test_xml_entities_are_never_expanded(image_directory, entity):
    write(image_directory / "secret.dat", "cat")
    write(
        image_directory / "a.xml",
        f"<!DOCTYPE a [<!ENTITY e {entity}>]>" + build_voc().replace("cat", "&e;"),
    )
    dataset = read_dataset(image_directory)
    assert dataset.classes == [] and "entities" in dataset.problems[0].message


@pytest.mark.parametrize(
    "convert_id", [str, float, lambda value: value - 1, lambda value: f"id-{value}"]
)
def test_coco_id_types(image_directory, convert_id):
    content = build_coco()
    for element in (*content["images"], *content["categories"], *content["annotations"]):
        element.update(
            {key: convert_id(value) for key, value in element.items() if key.endswith("id")}
        )
    write(image_directory / "labels.json", content)
    assert_reads_sample(image_directory)


def test_coco_mixed_id_types_and_zero_size(image_directory):
    content = build_coco()
    content["annotations"][0] |= {
        "image_id": "1",
        "category_id": "1",
        "iscrowd": "0",
        "segmentation": [[]],
    }
    content["images"][0] |= {"width": 0, "height": 0}
    write(image_directory / "labels.json", content)
    assert not has_masks(assert_reads_sample(image_directory).splits["train"])


def test_categories_match_by_name_without_roboflow_placeholder(tmp_path):
    content, val_content = build_coco(), build_coco()
    content["categories"] = [{"id": 0, "name": "pets", "supercategory": "none"}] + [
        category | {"supercategory": "pets"} for category in content["categories"]
    ]
    val_content["categories"] = [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}]
    for split, split_content in (("train", content), ("valid", val_content)):
        write_image(tmp_path / split / "a.jpg")
        write(tmp_path / split / "_annotations.coco.json", split_content)
    dataset = read_dataset(tmp_path)
    assert dataset.classes == ["cat", "dog"]
    assert list_objects(dataset, "val") == [("dog", OBJECTS[0][1]), ("cat", OBJECTS[1][1])]


def test_coco_polygons_rle_encodings_and_crowds(image_directory):
    square = np.zeros((80, 100), np.uint8)
    square[20:60, 10:50] = 1
    segmentations = [
        [[10, 20, 50, 20, 50, 60, 10, 60]],
        masks.encode(square),
        {"size": [80, 100], "counts": [820, *[40] * 79, 4020]},
    ]
    content = build_coco()
    content["annotations"] = [
        {"image_id": 1, "category_id": 1, "segmentation": segmentation, "iscrowd": int(number == 2)}
        for number, segmentation in enumerate(segmentations)
    ]
    write(image_directory / "labels.json", content)
    dataset = read_dataset(image_directory)
    assert list_objects(dataset) == [OBJECTS[0]] * 3
    for annotation in dataset.splits["train"][0]["annotations"]:
        assert np.array_equal(masks.decode(annotation["segmentation"], 80, 100), square)
    assert summarize_dataset(dataset)["splits"]["train"]["objects"] == 2


@pytest.mark.parametrize("seed", range(20))
def test_rle_and_patches_equal_pycocotools(seed):
    generator = np.random.default_rng(seed)
    full_mask = np.zeros((40, 300), bool)
    x, y = generator.integers(0, 30, 2) * (seed % 2)
    patch = masks.Patch(int(x), int(y), generator.random(full_mask[y:, x:].shape) < seed / 19)
    full_mask[y:, x:] = patch.pixels
    assert (
        patch.to_rle(40, 300)
        == masks.encode(full_mask)
        == masks.parse_segmentation(masks.encode(full_mask))
    )


@pytest.mark.parametrize("holes", [[], [(14, 15, 7)], [(9, 15, 3), (18, 11, 4), (17, 21, 2)]])
def test_patch_polygons_match_its_pixels(holes):
    y, x = np.mgrid[:30, :30]
    pixels = np.hypot(x - 14, y - 15) < 12
    for hole_x, hole_y, radius in holes:
        pixels &= np.hypot(x - hole_x, y - hole_y) >= radius
    patch = masks.Patch(5, 7, pixels)
    rasterized = masks.to_rle(patch.to_polygons(), 50, 50)
    assert mask_utils.iou([rasterized], [patch.to_rle(50, 50)], [0]).item() > 0.97


@pytest.mark.parametrize("names", ["names: [cat, dog]", "names:\n  1: dog\n  0: cat"])
def test_yolo_with_yaml_polygons_and_backgrounds(tmp_path, names):
    write(tmp_path / "data.yaml", f"train: ../train/images\n{names}")
    write(tmp_path / "README.roboflow.txt", "expected_message")
    write(
        tmp_path / "train/labels/a.txt", "0 0.1 0.25 0.5 0.25 0.5 0.75\n\n1\t0.75 0.3 0.3 0.4 0.9"
    )
    write(tmp_path / "train/labels/b.txt", "")
    for name in "abc":
        write_image(tmp_path / f"train/images/{name}.jpg")
    dataset = read_dataset(tmp_path)
    assert [list_objects(dataset, index=i) for i in range(3)] == [OBJECTS, [], []]
    assert dataset.splits["train"][0]["annotations"][0]["segmentation"] == [
        [10, 20, 50, 20, 50, 60]
    ]
    assert [(problem.kind, problem.file) for problem in dataset.problems] == [
        ("taken as background", "train/images/c.jpg")
    ]


def test_yaml_class_names_are_strings(image_directory):
    write(image_directory / "a.txt", YOLO_ROWS)
    write(image_directory / "data.yaml", "names: [no, 007]")
    assert read_dataset(image_directory).classes == ["no", "007"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("dog\ncat\n", r"classes\.txt and data\.yaml"), ("cat\n\ndog\n", r"Line 2 of .*classes\.txt")],
)
def test_ambiguous_class_list_raises(image_directory, text, message):
    write(image_directory / "a.txt", YOLO_ROWS)
    write(image_directory / "data.yaml", "names: [cat, dog]")
    write(image_directory / "classes.txt", text)
    with pytest.raises(UserError, match=message):
        read_dataset(image_directory)


def test_cvat_yolo_export_layout(tmp_path):
    write_image(tmp_path / "obj_train_data/a.jpg")
    write(tmp_path / "obj_train_data/a.txt", YOLO_ROWS)
    write(tmp_path / "obj.names", "cat\ndog\n")
    write(tmp_path / "train.txt", "data/obj_train_data/a.jpg\n")
    assert_reads_sample(tmp_path)


def test_labelme_polygons_groups_circles_and_painted_masks(image_directory):
    mask_png = io.BytesIO()
    Image.new("L", (5, 4), 1).save(mask_png, "PNG")
    content = build_labelme()
    content["shapes"] = [
        {"label": "cat", "group_id": 1, "points": [[10, 20], [20, 20], [20, 30]]},
        {"label": "cat", "group_id": 1, "points": [[40, 50], [50, 50], [50, 60]]},
        {"label": "dog", "shape_type": "circle", "points": [[70, 30], [73, 34]]},
        {
            "label": "dog",
            "shape_type": "mask",
            "points": [[2, 3], [6, 6]],
            "mask": base64.b64encode(mask_png.getvalue()).decode(),
        },
        {"label": "nose", "shape_type": "point", "points": [[1, 1]]},
    ]
    write(image_directory / "a.json", content)
    dataset = read_dataset(image_directory)
    assert list_objects(dataset) == [OBJECTS[0], ("dog", [65, 25, 75, 35]), ("dog", [2, 3, 7, 7])]
    assert "nose" in dataset.problems[0].message and dataset.classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("file", "content", "expected_message"),
    [
        ("a.xml", build_voc(objects=[("cat", [-0.9, -0.8, 0.5, 0.7])]), "between 0 and 1"),
        (
            "x.json",
            build_coco()
            | {"annotations": [{"image_id": 1, "category_id": 1, "bbox": [0.1, 0.2, 0.3, 0.4]}]},
            "between 0 and 1",
        ),
        ("a.xml", build_voc(size=(200, 160)), "200x160, but the image is 100x80"),
        ("a.xml", build_voc()[:-20], "not valid XML"),
        ("a.json", json.dumps(build_labelme())[:-1], "not valid JSON"),
        ("a.json", build_labelme() | {"imageWidth": "n/a"}, "stated size is 'n/a' by 80"),
        ("a.xml", build_voc().replace(">11<", ">nan<"), "finite"),
        ("a.xml", "<annotation>" + "<a>" * 5000, "not valid XML"),
        ("a.txt", "0 30 40 40 40", "Line 1: 40 looks like pixels"),
        ("a.txt", YOLO_ROWS + "7 0.5 0.5 0.1 0.1", "Line 3: class 7"),
        (
            "x.json",
            build_coco()
            | {"annotations": [{"image_id": 1, "category_id": 9, "bbox": [1, 2, 3, 4]}]},
            "category id 9",
        ),
        (
            "x.json",
            build_coco()
            | {
                "annotations": [
                    {
                        "image_id": 1,
                        "category_id": 1,
                        "segmentation": {"size": [80, 100], "counts": "99"},
                    }
                ]
            },
            "RLE",
        ),
    ],
)
def test_invalid_label_file_is_reported_with_cause(
    image_directory, file, content, expected_message
):
    write(image_directory / "classes.txt", "cat\ndog")
    write(image_directory / file, content)
    problem = get_only_problem(image_directory)
    assert problem.file == file and expected_message in problem.message
    assert read_dataset(image_directory).splits["train"] == []


def test_two_images_with_equal_stem(image_directory):
    write_image(image_directory / "a.png")
    write(image_directory / "a.xml", build_voc("a.png"))
    assert read_dataset(image_directory).splits["train"][0]["file_name"].endswith("a.png")
    write(image_directory / "a.xml", build_voc("other.jpg"))
    assert "a.jpg, a.png" in get_only_problem(image_directory).message


def test_equal_names_in_many_directories(tmp_path):
    for clip in range(12):
        write_image(tmp_path / f"images/clip{clip}/0.jpg")
        write(
            tmp_path / f"labels/clip{clip}/0.xml",
            build_voc("0.jpg", [(f"clip{clip}", [1, 2, 30, 40])]),
        )
    dataset = read_dataset(tmp_path)
    assert len({record["image_id"] for record in dataset.splits["train"]}) == 12
    for index, record in enumerate(dataset.splits["train"]):
        assert record["file_name"].endswith(f"/{list_objects(dataset, index=index)[0][0]}/0.jpg")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [('{"images": [', "not valid JSON"), ("[" * 200_000, "nested too deeply")],
)
def test_corrupt_coco_file_raises(image_directory, content, expected_message):
    write(image_directory / "val.json", build_coco())
    write(image_directory / "train.json", content)
    with pytest.raises(UserError, match=f"train.json is {expected_message}"):
        read_dataset(image_directory)


def test_limits_on_objects_file_size_and_depth(image_directory, monkeypatch):
    monkeypatch.setattr(labels, "MAX_OBJECTS_PER_IMAGE", 1)
    write(image_directory / "a.xml", build_voc())
    assert "limit of 1 objects" in get_only_problem(image_directory).message
    with open(image_directory / "a.xml", "r+b") as file:
        file.truncate(2**27)
    assert "the limit is 67,108,864" in get_only_problem(image_directory).message
    image_directory.joinpath(*"d" * 40).mkdir(parents=True)
    with pytest.raises(UserError, match="32 directories deep"):
        read_dataset(image_directory)


@pytest.mark.parametrize(
    ("missing_name", "existing_name"), [("x/0.jpg", "y/0.jpg"), ("0.jpg", "0.png")]
)
def test_entry_of_missing_image_is_not_attached_to_equal_stem(
    tmp_path, missing_name, existing_name
):
    content = build_coco(existing_name)
    content["images"].insert(0, {"id": 0, "file_name": missing_name})
    write_image(tmp_path / existing_name)
    write(tmp_path / "labels.json", content)
    assert list_objects(read_dataset(tmp_path)) == OBJECTS
    assert missing_name in get_only_problem(tmp_path).message


def test_exact_file_name_overrides_nearer_image(tmp_path):
    write_image(tmp_path / "annotations/a.png")
    write_image(tmp_path / "photos/a.jpg")
    write(tmp_path / "annotations/labels.json", build_coco())
    assert read_dataset(tmp_path).splits["train"][0]["file_name"].endswith("photos/a.jpg")
