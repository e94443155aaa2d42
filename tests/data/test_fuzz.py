"""Seeded fuzzing of each annotation format."""

import copy
import json
import random

import numpy as np
import pytest
from samples import (
    YOLO_ROWS,
    build_coco,
    build_csv,
    build_cvat,
    build_label_studio,
    build_labelme,
    build_via,
    build_voc,
)

from accurate_rcnn import UserError
from accurate_rcnn.data.checks.summary import summarize_dataset
from accurate_rcnn.data.reading.dataset import read_dataset

TEXT_SAMPLES = {
    "voc": ("a.xml", build_voc()),
    "yolo": ("a.txt", YOLO_ROWS),
    "cvat": ("x.xml", build_cvat()),
    "csv": ("x.csv", build_csv()),
    "kitti": ("a.txt", "cat 0 0 0 10 20 50 60 0 0 0 0 0 0 0\n" * 2),
    "dota": ("a.txt", "gsd:0.1\n10 20 50 20 50 60 10 60 cat 0\n"),
    "open_images": ("x.csv", "ImageID,LabelName,XMin,XMax,YMin,YMax\na,/m/1,0.1,0.5,0.2,0.7\n"),
    "cvat_video": (
        "x.xml",
        '<annotations><meta><task><size>1</size></task></meta><track label="cat">'
        '<box frame="0" xtl="1" ytl="2" xbr="30" ybr="40"/></track></annotations>',
    ),
}
EDGE_CASE_VALUES = [
    None,
    "",
    "x",
    -1,
    0,
    1e308,
    float("nan"),
    10**400,
    True,
    [],
    [[]],
    [None],
    {},
    {"size": [1]},
    "\0",
    "\ud800",
]


def mutate_json(value, generator):
    """Return a copy of the parsed JSON `value` with one element replaced or removed."""
    value = node = copy.deepcopy(value)
    while True:
        key = generator.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and generator.random() < 0.85):
            break
        node = node[key]
    if generator.random() < 0.2:
        del node[key]
    else:
        node[key] = generator.choice(EDGE_CASE_VALUES)
    return value


def build_corrupt_file(format_name, generator):
    """Return the name and bytes of a randomly corrupted annotation file."""
    if format_name in TEXT_SAMPLES:
        name, text = TEXT_SAMPLES[format_name][0], bytearray(TEXT_SAMPLES[format_name][1].encode())
        start = generator.randrange(len(text))
        text[start : start + generator.randrange(12)] = generator.choice(
            [b"", b"-", b"1e999", b"\xff", b"<", b" 9", b"\n", b"<a/>"]
        )
        return name, bytes(text)
    if format_name in ("label_studio", "via"):
        content = build_via() if format_name == "via" else build_label_studio()
        return "x.json", json.dumps(mutate_json(content, generator)).encode()
    content = build_coco() if format_name == "coco" else build_labelme()
    if format_name == "coco":
        content["annotations"][0] |= {
            "segmentation": [[10, 20, 50, 20, 50, 60]],
            "area": 5,
            "iscrowd": 0,
        }
        content["annotations"][1]["segmentation"] = {"size": [80, 100], "counts": [10, 7990]}
    else:
        content["shapes"][0] |= {
            "shape_type": generator.choice(["circle", "polygon"]),
            "group_id": 1,
        }
    return "x.json" if format_name == "coco" else "a.json", json.dumps(
        mutate_json(content, generator)
    ).encode()


@pytest.mark.parametrize("format_name", [*TEXT_SAMPLES, "coco", "labelme", "label_studio", "via"])
def test_corrupt_file_never_crashes_or_yields_invalid_box(image_directory, format_name):
    generator, usable_count, iteration_count = random.Random(0), 0, 400
    for _ in range(iteration_count):
        name, content = build_corrupt_file(format_name, generator)
        (image_directory / name).write_bytes(content)
        try:
            dataset = read_dataset(image_directory)
        except UserError:
            continue
        json.dumps(summarize_dataset(dataset), allow_nan=False)
        for record in dataset.splits["train"]:
            usable_count += 1
            for annotation in record["annotations"]:
                x1, y1, x2, y2 = annotation["bbox"]
                assert x1 < x2 and y1 < y2 and np.isfinite(np.float32(annotation["bbox"])).all(), (
                    content
                )
                assert 0 <= annotation["category_id"] < len(dataset.classes)
    assert 0 < usable_count < iteration_count
