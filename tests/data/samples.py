"""One image with two objects, and its annotations in each format."""

import json

import numpy as np
import pytest
from PIL import Image

from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.splits.preparation import clean_training_split

PARAMETRIZE_FORMATS = pytest.mark.parametrize(
    "format_name", ["coco", "voc", "yolo", "labelme", "cvat", "label_studio", "via", "csv"]
)
OBJECTS = [("cat", [10, 20, 50, 60]), ("dog", [60, 8, 90, 40])]


def write_image(path, size=(100, 80), **options):
    """Write a noise image of `size`, (width, height), seeded by the end of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(list(str(path).encode()[-30:]))
    Image.fromarray(generator.integers(0, 256, (size[1], size[0], 3), np.uint8)).save(
        path, **options
    )


def write(path, text, encoding="utf-8"):
    """Write `text` to `path`, as JSON unless it is a string, and create the parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        (text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)).encode(encoding)
    )


def read_training_data(path):
    """Read `path`, and remove from its training split what training would."""
    clean_training_split(dataset := read_dataset(path))
    return dataset


def build_coco(name="a.jpg"):
    return {
        "images": [{"id": 1, "file_name": name, "width": 100, "height": 80}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [
            {
                "id": category_id,
                "image_id": 1,
                "category_id": category_id,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            for category_id, (_, (x1, y1, x2, y2)) in enumerate(OBJECTS, 1)
        ],
    }


def build_voc(name="a.jpg", objects=OBJECTS, size=(100, 80), extra=""):
    elements = "".join(
        f"<object><name>{label}</name>{extra}<bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for label, (x1, y1, x2, y2) in objects
    )
    size = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{name}</filename>{size}{elements}</annotation>"


YOLO_ROWS = "0 0.3 0.5 0.4 0.5\n1 0.75 0.3 0.3 0.4\n"


def build_labelme(name="a.jpg"):
    shapes = [
        {"label": label, "shape_type": "rectangle", "points": [box[2:], box[:2]]}
        for label, box in OBJECTS
    ]
    return {"imagePath": name, "imageWidth": 100, "imageHeight": 80, "shapes": shapes}


def build_cvat(name="a.jpg"):
    boxes = "".join(
        '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(label, *box)
        for label, box in OBJECTS
    )
    element = f'<image id="0" name="{name}" width="100" height="80">{boxes}</image>'
    return f"<annotations>{element}</annotations>"


def build_label_studio(name="a.jpg"):
    values = [
        {"x": x1, "y": y1 / 0.8, "width": x2 - x1, "height": (y2 - y1) / 0.8}
        | {"rectanglelabels": [label]}
        for label, (x1, y1, x2, y2) in OBJECTS
    ]
    results = [{"original_width": 100, "original_height": 80, "value": value} for value in values]
    return [{"id": 1, "data": {"image": name}, "annotations": [{"result": results}]}]


def build_via(name="a.jpg"):
    regions = [
        {
            "shape_attributes": {"name": "rect", "x": x, "y": y, "width": x2 - x, "height": y2 - y},
            "region_attributes": {"label": label},
        }
        for label, (x, y, x2, y2) in OBJECTS
    ]
    return {f"{name}1": {"filename": name, "size": 1, "regions": regions}}


def build_csv(name="a.jpg"):
    rows = ["{},100,80,{},{},{},{},{}\n".format(name, label, *box) for label, box in OBJECTS]
    return "filename,width,height,class,xmin,ymin,xmax,ymax\n" + "".join(rows)


def write_labels(format_name, directory, stem="a", image_name=None, encoding="utf-8"):
    """Write `OBJECTS` to a file named after `stem`, which refers to its image as `image_name`."""
    image_name = image_name or f"{stem}.jpg"
    if format_name == "yolo":
        write(directory / "classes.txt", "cat\r\ndog\r\n", encoding)
    suffix, content = {
        "coco": (".coco.json", build_coco(image_name)),
        "voc": (".xml", build_voc(image_name)),
        "yolo": (".txt", YOLO_ROWS),
        "labelme": (".json", build_labelme(image_name)),
        "cvat": (".cvat.xml", build_cvat(image_name)),
        "label_studio": (".tasks.json", build_label_studio(image_name)),
        "via": (".via.json", build_via(image_name)),
        "csv": (".table.csv", build_csv(image_name)),
    }[format_name]
    write(directory / f"{stem}{suffix}", content, encoding)


def list_objects(dataset, split="train", index=0):
    """Return (class name, XYXY box) for each annotation of record `index` in `split`."""
    annotations = dataset.splits[split][index]["annotations"]
    return [
        (
            dataset.classes[annotation["category_id"]],
            [round(value, 4) for value in annotation["bbox"]],
        )
        for annotation in annotations
    ]


def assert_reads_sample(path):
    """Assert that `path` reads as `OBJECTS` without problems, and return the data set."""
    dataset = read_dataset(path)
    assert dataset.problems == []
    assert list_objects(dataset) == OBJECTS
    assert (dataset.splits["train"][0]["width"], dataset.splits["train"][0]["height"]) == (100, 80)
    return dataset


def get_only_problem(directory):
    (problem,) = read_dataset(directory).problems
    return problem
