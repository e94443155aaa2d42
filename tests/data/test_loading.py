from itertools import islice

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.data.datasets import register_coco_instances, register_pascal_voc
from detectron2.structures import polygons_to_bitmask
from helpers import build_tiny_config, write_coco
from PIL import Image
from samples import build_voc, write, write_image

from accurate_rcnn import UserError
from accurate_rcnn.data import masks
from accurate_rcnn.data.catalog import load_ground_truth, load_split
from accurate_rcnn.data.loader import TrainingBatches
from accurate_rcnn.data.mapper import Mapper
from accurate_rcnn.data.records import Split


def apply_mapper(mapper, record):
    np.random.seed(3)
    return mapper(record)


@pytest.mark.parametrize("variant", [[], ["INPUT.FORMAT", "BGR"], ["INPUT.CROP.ENABLED", True]])
def test_the_mapper_equals_stock_on_clean_data(data, variant):
    cfg = build_tiny_config("MODEL.MASK_ON", True, *variant)
    for record in load_split(f"{data}:train").records[:3]:
        ours, stock = (
            apply_mapper(mapper_class(cfg, True), record)
            for mapper_class in (Mapper, DatasetMapper)
        )
        assert torch.equal(ours["image"], stock["image"])
        ours, stock = ours["instances"], stock["instances"]
        torch.testing.assert_close(ours.gt_boxes.tensor, stock.gt_boxes.tensor)
        assert torch.equal(ours.gt_masks.area(), stock.gt_masks.area())


def test_polygons_rle_and_bare_boxes_in_one_image(data):
    record = load_split(f"{data}:train").records[0]
    polygon = record["annotations"][0]
    rle = polygon | {"segmentation": masks.to_rle(polygon["segmentation"], 64, 96)}
    bare = {key: value for key, value in polygon.items() if key != "segmentation"}
    mapper = Mapper(build_tiny_config("MODEL.MASK_ON", True), True)
    for annotations in ([polygon, polygon, bare], [polygon, rle, bare, rle | {"iscrowd": 1}]):
        instances = mapper(record | {"annotations": annotations})["instances"]
        assert instances.gt_has_mask.tolist() == [True, True, False]
        crops = instances.gt_masks.crop_and_resize(instances.gt_boxes.tensor, 14)
        assert (crops[0] != crops[1]).float().mean() < 0.05 and 0.6 < crops[0].float().mean() < 0.9


@pytest.mark.parametrize("sampler", ["TrainingSampler", "RepeatFactorTrainingSampler"])
def test_batches_depend_only_on_their_number(data, sampler):
    def batches(workers, start):
        cfg = build_tiny_config(
            "DATALOADER.NUM_WORKERS", workers, "DATALOADER.SAMPLER_TRAIN", sampler
        )
        loader = TrainingBatches(cfg, load_split(f"{data}:val").records, Mapper(cfg, True))
        return [
            [example["image"] for example in batch.inputs]
            for batch in islice(loader.load_collated(start), 9 - start)
        ]

    torch.testing.assert_close(batches(0, 0)[5:], batches(2, 5), rtol=0, atol=0)


def test_registered_coco_and_voc_names(tmp_path):
    content = write_coco(tmp_path / "coco", 3)
    content["annotations"][0]["area"] = 77
    write(tmp_path / "coco/labels.json", content)
    register_coco_instances(
        "some_coco", {}, str(tmp_path / "coco/labels.json"), str(tmp_path / "coco")
    )
    x, y, width, height = content["annotations"][0]["bbox"]
    assert load_split("some_coco").records[0]["annotations"][0]["bbox"] == [
        x,
        y,
        x + width,
        y + height,
    ]
    assert load_ground_truth("some_coco").records[0]["annotations"][0]["area"] == 77

    write_image(tmp_path / "voc/JPEGImages/a.jpg")
    write(tmp_path / "voc/Annotations/a.xml", build_voc())
    write(tmp_path / "voc/ImageSets/Main/trainval.txt", "a")
    register_pascal_voc("some_voc", str(tmp_path / "voc"), "trainval", 2007)
    split = load_split("some_voc")
    assert [annotation["category_id"] for annotation in split.records[0]["annotations"]] == [7, 11]
    assert (len(split.classes), split.voc_year) == (20, 2007)

    register_pascal_voc("absent_voc", str(tmp_path / "absent"), "test", 2007)
    for name, words in (("absent_voc", "DETECTRON2_DATASETS"), ("coco_2071_val", "not registered")):
        with pytest.raises(UserError, match=words):
            load_split(name)


def test_a_large_jpeg_is_decoded_smaller_with_the_same_labels(data, tmp_path):
    record = load_split(f"{data}:train").records[0]
    Image.open(record["file_name"]).resize((1925, 1283)).save(tmp_path / "large.jpg")
    box = [400.0, 300, 1200, 900]
    rle = masks.to_rle([[400, 300, 1200, 300, 1200, 900, 400, 900]], 1283, 1925)
    annotation = record["annotations"][0] | {"bbox": box, "segmentation": rle}
    record = {
        "file_name": tmp_path / "large.jpg",
        "width": 1925,
        "height": 1283,
        "annotations": [annotation],
    }
    cfg = build_tiny_config("MODEL.MASK_ON", True)
    reduced, full = (
        apply_mapper(mapper, record)
        for mapper in (Mapper(cfg, True), Mapper(cfg, True, max_short_side=0))
    )
    assert 0 < (reduced["image"].float() - full["image"]).abs().mean() < 3
    reduced, full = reduced["instances"], full["instances"]
    torch.testing.assert_close(reduced.gt_boxes.tensor, full.gt_boxes.tensor)
    np.testing.assert_allclose(reduced.gt_masks.polygons, full.gt_masks.polygons, atol=1e-6)
    with pytest.raises(UserError, match="not 1000x1283"):
        Mapper(cfg, True)(record | {"width": 1000})


@pytest.mark.parametrize(
    ("own", "expected_classes", "expected_labels"),
    [
        (["TILE", "Brick"], ["brick", "tile"], [1, 0]),
        (["Brick", "brick"], ["brick", "tile", "Brick"], [2, 0]),
    ],
)
def test_classes_match_across_letter_case_where_that_is_unambiguous(
    own, expected_classes, expected_labels
):
    record = {"annotations": [{"category_id": 0}, {"category_id": 1}]}
    split = Split("data", [record], own, {})
    split.require_shared_classes(["brick", "tile"])
    split = split.with_classes(["brick", "tile"])
    assert split.classes == expected_classes
    assert [
        annotation["category_id"] for annotation in split.records[0]["annotations"]
    ] == expected_labels


@pytest.mark.parametrize("has_crop", [False, True])
def test_an_rle_mask_keeps_its_hole_and_is_never_decoded_whole(data, monkeypatch, has_crop):
    pixels = np.zeros((64, 96), bool)
    pixels[10:50, 20:70], pixels[20:40, 35:55] = True, False
    record = load_split(f"{data}:train").records[0]
    annotation = record["annotations"][0] | {"bbox": [20, 10, 70, 50]}
    annotation["segmentation"] = masks.encode(pixels)
    monkeypatch.delattr(masks.mask_utils, "decode")
    augmentations = [T.CropTransform(0, 0, 80, 60)] * has_crop
    mapper = Mapper(build_tiny_config("MODEL.MASK_ON", True), True, augmentations=augmentations)
    instances = mapper(record | {"annotations": [annotation]})["instances"]
    monkeypatch.undo()
    assert np.array_equal(polygons_to_bitmask(instances.gt_masks.polygons[0], 64, 96), pixels)


def test_a_large_rle_mask_is_traced_from_a_sample(tmp_path):
    rows, columns = np.mgrid[:1200, :1500]
    pixels = np.abs(np.hypot(rows - 600, columns - 700) - 400) < 150
    Image.new("L", (1500, 1200)).save(tmp_path / "a.png")
    annotation = {"bbox": [150, 50, 1250, 1150], "bbox_mode": 0, "category_id": 0}
    annotation["segmentation"] = masks.encode(pixels)
    mapper = Mapper(build_tiny_config("MODEL.MASK_ON", True), True, augmentations=[])
    record = {"file_name": tmp_path / "a.png", "annotations": [annotation]}
    (polygons,) = mapper(record)["instances"].gt_masks.polygons
    assert (polygons_to_bitmask(polygons, 1200, 1500) != pixels).sum() < 0.01 * pixels.sum()
    assert sum(map(len, polygons)) < 3000
