"""Each object has its own colour, so the pixels say where its box, mask and keypoints belong."""

from collections import Counter

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper, MetadataCatalog
from detectron2.structures.masks import polygons_to_bitmask
from helpers import build_tiny_config
from PIL import Image, ImageDraw
from scipy import ndimage

from accurate_rcnn import Mapper, UserError
from accurate_rcnn.config import validate_config
from accurate_rcnn.data import masks
from accurate_rcnn.data.loader import TrainingBatches
from accurate_rcnn.data.transforms.compositing import Compositor

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
BOXES = [(20, 30, 100, 90), (150, 20, 210, 110), (90, 110, 230, 180)]
GEOMETRIC_OVERRIDES = {
    "tile": ["INPUT.TILE_SIZE", 128],
    "scale": ["INPUT.SCALE_JITTER", (0.5, 2)],
    "rotation": ["INPUT.ROTATION", 60],
    "flip": ["INPUT.VERTICAL_FLIP", 0.5],
    "mosaic": ["INPUT.MOSAIC", 1],
    "paste": ["INPUT.COPY_PASTE", 1],
}
ALL_OVERRIDES = [word for words in GEOMETRIC_OVERRIDES.values() for word in words]


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """Three ellipses as RLE, of which the last has a hole, each with two keypoints."""
    path, annotations = tmp_path_factory.mktemp("scene") / "a.png", []
    image = Image.new("RGB", (256, 192))
    for label, (x1, y1, x2, y2) in enumerate(BOXES):
        ImageDraw.Draw(image).ellipse((x1, y1, x2 - 1, y2 - 1), COLOURS[label])
        if label == 2:
            ImageDraw.Draw(image).ellipse((145, 130, 175, 160), "black")
        annotation = {"bbox": [x1, y1, x2, y2], "bbox_mode": 0, "category_id": label}
        annotation["segmentation"] = masks.encode(np.asarray(image)[:, :, label] > 0)
        annotation["keypoints"] = [x1 + 12, (y1 + y2) / 2, 2, x2 - 12, (y1 + y2) / 2, 2]
        annotations.append(annotation)
    image.save(path)
    MetadataCatalog.get("ellipses").set(
        keypoint_names=["left", "right"], keypoint_flip_map=[("left", "right")]
    )
    return {"file_name": str(path), "width": 256, "height": 192, "annotations": annotations}


def build_config(*overrides):
    sizes = "INPUT.MIN_SIZE_TRAIN", (160, 192), "INPUT.FORMAT", "RGB", "DATASETS.TRAIN", "ellipses"
    return build_tiny_config(*sizes, "MODEL.MASK_ON", True, "MODEL.KEYPOINT_ON", True, *overrides)


def sample_examples(cfg, record, count):
    mapper = Compositor(cfg, [record], Mapper(cfg, True))
    for seed in range(count):
        np.random.seed(seed)
        yield mapper(record)


def get_bounds(mask):
    rows, columns = np.nonzero(mask)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


@pytest.mark.parametrize("name", [*GEOMETRIC_OVERRIDES, "all"])
def test_the_ground_truth_follows_the_pixels(record, name):
    cfg = build_config(*GEOMETRIC_OVERRIDES.get(name, ALL_OVERRIDES))
    labelled_area = coloured_area = keypoint_count = 0
    images = set()
    for example in sample_examples(cfg, record, 12):
        image, instances = example["image"].numpy(), example["instances"]
        images.add(image.tobytes())
        assert instances.image_size == image.shape[1:]
        is_coloured = (image >= 128) & (image.min(0) < 100)
        coverage = np.zeros(image.shape[1:], int)
        for index, label in enumerate(instances.gt_classes.tolist()):
            mask = polygons_to_bitmask(instances.gt_masks.polygons[index], *image.shape[1:])
            interior = ndimage.binary_erosion(mask, iterations=2)
            assert is_coloured[label][interior].all()
            coverage += interior
            labelled_area += mask.sum()
            error = np.abs(instances.gt_boxes.tensor[index].numpy() - get_bounds(mask))
            # The thin tips of an occluded mask cover no pixel's centre.
            assert np.median(error) <= 1 and (error.max() <= 3 or name in ("paste", "all"))
            for x, y, visibility in instances.gt_keypoints.tensor[index].tolist():
                keypoint_count += visibility > 0
                assert not visibility or ndimage.binary_dilation(mask)[int(y), int(x)]
        coloured_area += is_coloured.sum()
        assert coverage.max() <= 1
    assert labelled_area > 0.8 * coloured_area and keypoint_count > 12 and len(images) > 6


def test_a_vertical_flip_exchanges_left_and_right_keypoints(record):
    cfg = build_config("INPUT.VERTICAL_FLIP", 1, "INPUT.RANDOM_FLIP", "none")
    instances = next(sample_examples(cfg, record, 1))["instances"]
    left, right = instances.gt_keypoints.tensor[0]
    assert left[0] > right[0] and left[1] > instances.image_size[0] / 2


def test_a_rotated_box_without_a_mask_stays_tight(record):
    record = record | {"annotations": record["annotations"][:2]}
    cfg, count = build_config("INPUT.ROTATION", 45, "MODEL.MASK_ON", False), 0
    for example in sample_examples(cfg, record, 10):
        image, instances = example["image"].numpy(), example["instances"]
        for box, label in zip(instances.gt_boxes.tensor.numpy(), instances.gt_classes):
            if box.min() > 0 and (box[2:] < image.shape[:0:-1]).all():
                assert np.abs(box - get_bounds(image[label] > 150)).max() < 2
                count += 1
    assert count > 5


def test_colour_jitter_changes_only_the_pixels(record):
    plain, jittered = (
        next(sample_examples(build_config("INPUT.COLOR_JITTER", x), record, 1)) for x in (0, 0.5)
    )
    assert plain["image"].shape == jittered["image"].shape
    assert not plain["image"].equal(jittered["image"])
    assert plain["instances"].gt_boxes.tensor.equal(jittered["instances"].gt_boxes.tensor)


def test_most_crops_hold_an_object_and_some_do_not(tmp_path):
    image = Image.new("RGB", (1200, 800))
    ImageDraw.Draw(image).rectangle((700, 300, 715, 315), "red")
    image.save(tmp_path / "a.bmp")
    annotation = {"bbox": [700, 300, 716, 316], "bbox_mode": 0, "category_id": 0}
    record = {"file_name": tmp_path / "a.bmp", "width": 1200, "height": 800}
    cfg = build_tiny_config("INPUT.TILE_SIZE", 64, "INPUT.MIN_SIZE_TRAIN", 64)
    examples = list(sample_examples(cfg, record | {"annotations": [annotation]}, 60))
    crops = [x["instances"] for x in examples if x["image"].shape == (3, 64, 64)]
    boxes = torch.cat([x.gt_boxes.tensor for x in crops])
    assert 45 < len(crops) < 60 and 0.6 * len(crops) < len(boxes) < len(crops)
    assert (boxes[:, 2:] - boxes[:, :2]).median() == 16 and boxes[:, 0].std() > 8


def test_a_crop_of_a_jpeg_that_is_decoded_at_half_size(record, tmp_path):
    Image.open(record["file_name"]).resize((1024, 768)).save(tmp_path / "a.jpg", quality=95)
    annotation = {"bbox": [4 * x for x in BOXES[0]], "bbox_mode": 0, "category_id": 0}
    large = {"file_name": tmp_path / "a.jpg", "width": 1024, "height": 768}
    cfg = build_tiny_config("INPUT.TILE_SIZE", 512, "INPUT.FORMAT", "RGB")
    errors = [
        np.abs(x["instances"].gt_boxes.tensor[0].numpy() - get_bounds(x["image"][0].numpy() > 127))
        for x in sample_examples(cfg, large | {"annotations": [annotation]}, 8)
        if len(x["instances"])
    ]
    assert len(errors) > 4 and np.median(np.max(errors, 1)) < 1.5


def test_with_everything_off_the_pixels_and_draws_are_stock(record):
    cfg, results = build_config("MODEL.MASK_ON", False), []
    for mapper_class in (Mapper, DatasetMapper):
        np.random.seed(0)
        results.append((mapper_class(cfg, True)(record)["image"], np.random.random()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_augmented_batches_depend_only_on_their_number(record):
    def load_batches(worker_count, start):
        overrides = "INPUT.COLOR_JITTER", 0.3, "DATALOADER.NUM_WORKERS", worker_count
        cfg = build_config(*ALL_OVERRIDES, *overrides)
        batches = TrainingBatches(cfg, [record] * 2, Mapper(cfg, True)).load_collated(start)
        return [
            [(x["image"], x["instances"].gt_boxes.tensor) for x in next(batches).inputs]
            for _ in range(start, 3)
        ]

    torch.testing.assert_close(load_batches(0, 0)[2:], load_batches(1, 2), rtol=0, atol=0)


@pytest.mark.parametrize(("tile_size", "tile_count"), [(0, 1), (128, 3)])
def test_each_image_or_tile_repeats_its_own_variants(record, tile_size, tile_count):
    settings = "INPUT.VARIANT_COUNT", 2, "INPUT.COLOR_JITTER", 0.3, "INPUT.TILE_SIZE", tile_size
    cfg = build_config(*settings, "INPUT.MOSAIC", 0.5, "SOLVER.IMS_PER_BATCH", 2)
    batches = TrainingBatches(cfg, [record] * 2, Mapper(cfg, True)).load_collated(0)
    examples = [x for _ in range(6 * tile_count) for x in next(batches).inputs]
    counts = Counter(example["image"].numpy().tobytes() for example in examples)
    assert list(counts.values()) == [3] * (4 * tile_count)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("INPUT.VARIANT_COUNT", -1),
        ("INPUT.TILE_SIZE", -1),
        ("INPUT.TILE_SIZE", 8),
        ("INPUT.SCALE_JITTER", (2, 0.5)),
        ("INPUT.SCALE_JITTER", 0.5),
        ("INPUT.COLOR_JITTER", 1.5),
        ("INPUT.ROTATION", -10),
        ("INPUT.VERTICAL_FLIP", 2),
        ("INPUT.MOSAIC", float("nan")),
        ("INPUT.COPY_PASTE", -1),
        ("SOLVER.EMA_DECAY", 1),
        ("SOLVER.MAX_MINUTES", -1),
    ],
)
def test_an_invalid_value_is_named(key, value):
    with pytest.raises(UserError, match=key):
        validate_config(build_tiny_config(key, value))
