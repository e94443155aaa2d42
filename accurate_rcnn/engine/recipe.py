"""The layers with which `accurate-rcnn train` fits a config to the data and the machine."""

import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode

from ..checkpoint import read_checkpoint
from ..checkpoint.settings import SIZE_KEY_PREFIXES
from ..config import Layer, Origin, Source, flatten_config, get_keys_from
from ..data.crops import split_into_tiles
from ..data.flips import find_mirrored_classes
from ..data.records import (
    Record,
    Split,
    compute_detection_limit,
    get_training_annotations,
    has_masks,
)
from ..log import logger
from ..modeling.dense import compute_candidate_count, is_one_stage
from ..modeling.feature_cache import MAX_BYTE_COUNT
from ..modeling.trunk import FROZEN_VIT_BACKBONE_NAME, repeats_images

Values = dict[str, Any]

_MIN_EPOCH_COUNT, _MAX_EPOCH_COUNT = 12, 100
# A small data set gets more epochs, until the model has seen this many images.
_MIN_SEEN_IMAGE_COUNTS = {"cpu": 4000, "cuda": 12000}
# A step on a trunk's cached features takes under half the time of a whole ResNet's.
_CACHED_EPOCH_FACTOR = 1.5
# The trunk runs once for each variant, which then serves this many epochs.
_EPOCHS_PER_VARIANT, _MIN_VARIANT_COUNT = 4, 2
_CACHED_BYTES_PER_PIXEL = 12  # of ViT-S
# With a time budget, the epochs are only a limit.
_MAX_TIMED_EPOCH_COUNT = 1000
_VALIDATION_COUNT, _TILED_VALIDATION_COUNT = 6, 3
_MIN_TILED_EPOCH_COUNT = 3
_MAX_WORKER_COUNT = 8
_MAX_CHECKPOINT_PERIOD = 500
# Images are scaled so that most objects have at least this many pixels a side.
_MIN_OBJECT_SIDE = 20
# Epochs beyond this count are exchanged for resolution, until objects have this many pixels a side.
_MIN_ENLARGED_EPOCH_COUNT, _ENLARGED_OBJECT_SIDE = 54, 36
# Tiles are chosen if the objects would have fewer pixels, in images scaled by less than this.
_MIN_UNTILED_OBJECT_SIDE, _MIN_UNTILED_SCALE = 16, 0.75
# An override of these presumes a whole ResNet, five levels, or stock's RoI heads.
_STRUCTURE_KEY = re.compile(
    r"MODEL\.(WEIGHTS|META_ARCHITECTURE|(BACKBONE|RESNETS|ANCHOR_GENERATOR)\..*|.*\.IN_FEATURES"
    r"|ROI_HEADS\.NAME|ROI_BOX_HEAD\.CLS_AGNOSTIC_BBOX_REG)"
)


def get_default_config_name(device: str, overrides: Mapping[str, Any]) -> str:
    """Return the recipe for `device`. On a CPU it has a trunk, unless `overrides` need a ResNet."""
    if device.startswith("cuda"):
        name = "R_50"
    elif weights := overrides.get("MODEL.WEIGHTS"):
        backbone_name = (read_checkpoint(weights).config or {}).get("MODEL.BACKBONE.NAME")
        name = "R_18_trunk" if backbone_name == FROZEN_VIT_BACKBONE_NAME else "R_18"
    else:
        name = "R_18" if any(map(_STRUCTURE_KEY.fullmatch, map(str, overrides))) else "R_18_trunk"
    return f"finetune/accurate_rcnn_{name}_FPN.yaml"


def build_recipe_layers(
    recipe: CfgNode, get_split: Callable[[], Split], epoch_count: int | None, rank_count: int
) -> list[Layer]:
    """
    Args:
        recipe: the config without the user's overrides, whose batch and schedule are scaled.
        get_split: returns the training split, once that is registered.
        epoch_count: the user's `--epochs`, if any.
    """

    def build_data_layer(detail: str, compute: Callable[[list[Record], CfgNode], Values]) -> Layer:
        return Layer(
            Source(Origin.DATA, detail),
            lambda cfg: compute(split_into_tiles(get_split().records, cfg.INPUT.TILE_SIZE), cfg),
        )

    return [
        build_data_layer("masks", _fit_masks),
        build_data_layer("small objects in large images", _fit_tiles),
        build_data_layer("image and object sizes", _fit_image_size),
        build_data_layer("small objects", _fit_anchors),
        build_data_layer("crowded images", _fit_crowding),
        Layer(Source(Origin.DATA, "mirrored classes"), lambda cfg: _fit_flips(get_split(), cfg)),
        Layer(Source(Origin.MACHINE, "devices and cores"), partial(_fit_batch, rank_count)),
        Layer(Source(Origin.MACHINE, "scaled to the batch"), partial(_scale_rate, recipe)),
        build_epoch_layer(get_split, epoch_count),
        build_data_layer(
            "few images with small objects",
            lambda records, cfg: {} if epoch_count else _fit_few_images(recipe, records, cfg),
        ),
        Layer(Source(Origin.DATA, "the trunk's cache"), partial(_fit_variants, get_split)),
        build_data_layer("scaled to the schedule", partial(_fit_schedule, recipe)),
    ]


def build_epoch_layer(get_split: Callable[[], Split], epoch_count: int | None) -> Layer:
    """Return the layer for `SOLVER.MAX_ITER`: `epoch_count` epochs, or by the size of the data."""

    def compute_values(cfg: CfgNode) -> Values:
        records = split_into_tiles(get_split().records, cfg.INPUT.TILE_SIZE)
        count = _choose_epoch_count(len(get_split().records), records, cfg)
        count = epoch_count or (_MAX_TIMED_EPOCH_COUNT if cfg.SOLVER.MAX_MINUTES else count)
        return {"SOLVER.MAX_ITER": count * count_epoch_steps(cfg, records)}

    source = Source(Origin.DATA, "--epochs" if epoch_count else "the number of images")
    return Layer(source, compute_values, is_required=bool(epoch_count))


def _choose_epoch_count(image_count: int, records: list[Record], cfg: CfgNode) -> int:
    count = math.ceil(_MIN_SEEN_IMAGE_COUNTS[cfg.MODEL.DEVICE.partition(":")[0]] / len(records))
    # With tiles, an epoch has each image several times.
    minimum = math.ceil(_MIN_EPOCH_COUNT * image_count / len(records))
    count = min(max(count, minimum, _MIN_TILED_EPOCH_COUNT), _MAX_EPOCH_COUNT)
    return round(count * _CACHED_EPOCH_FACTOR) if _count_cacheable_variants(records, cfg) else count


def _count_cacheable_variants(records: list[Record], cfg: CfgNode) -> int:
    """Return how many variants of all `records` the trunk's cache holds, or 0 if it is no use."""
    has_trunk = cfg.MODEL.BACKBONE.NAME == FROZEN_VIT_BACKBONE_NAME
    if not (has_trunk and cfg.MODEL.DEVICE == "cpu" and repeats_images(cfg)):
        return 0
    sides = np.sort([(record["width"], record["height"]) for record in records])
    short_side = max(cfg.INPUT.MIN_SIZE_TRAIN) or sides[:, 0]
    long_sides = np.minimum(short_side * sides[:, 1] / sides[:, 0], cfg.INPUT.MAX_SIZE_TRAIN)
    count = int(MAX_BYTE_COUNT / (_CACHED_BYTES_PER_PIXEL * (short_side * long_sides).sum()))
    return count if count >= _MIN_VARIANT_COUNT else 0


def _fit_variants(get_split: Callable[[], Split], cfg: CfgNode) -> Values:
    """Augmentations are repeated only where that saves the trunk's time."""
    if not cfg.INPUT.VARIANT_COUNT:
        return {}
    records = split_into_tiles(get_split().records, cfg.INPUT.TILE_SIZE)
    epoch_count = cfg.SOLVER.MAX_ITER / count_epoch_steps(cfg, records)
    if cfg.SOLVER.MAX_MINUTES:
        epoch_count = min(epoch_count, _choose_epoch_count(len(get_split().records), records, cfg))
    count = max(round(epoch_count / _EPOCHS_PER_VARIANT), _MIN_VARIANT_COUNT)
    return {"INPUT.VARIANT_COUNT": min(count, _count_cacheable_variants(records, cfg))}


def count_epoch_steps(cfg: CfgNode, records: list[Record]) -> int:
    return math.ceil(len(records) / cfg.SOLVER.IMS_PER_BATCH)


def _measure_small_objects(
    records: list[Record],
    get_scale: Callable[[int, int], float] = lambda short_side, _: 1 / short_side,
) -> float:
    """Return the first quartile of the objects' sides, by default as a fraction of the short side.

    Args:
        get_scale: returns the factor for an image's objects, given its short and its long side.
    """
    sides = [
        math.sqrt((x2 - x1) * (y2 - y1)) * get_scale(*sorted((record["width"], record["height"])))
        for record in records[:: math.ceil(len(records) / 5000)]
        for x1, y1, x2, y2 in (
            annotation["bbox"] for annotation in get_training_annotations(record)
        )
    ]
    return float(np.percentile(sides or [1.0], 25))


def _has_fixed_size(cfg: CfgNode) -> bool:
    fixed_keys = get_keys_from(cfg, Origin.USER, Origin.WEIGHTS)
    return any(key.startswith(SIZE_KEY_PREFIXES) for key in fixed_keys)


def _fit_tiles(records: list[Record], cfg: CfgNode) -> Values:
    """Choose the largest tiles that keep small objects visible, if whole images would not."""
    if cfg.INPUT.TILE_SIZE or not cfg.INPUT.MIN_SIZE_TEST:
        return {}
    values, explicit_keys = flatten_config(cfg), get_keys_from(cfg, Origin.USER)
    values |= {k: x for k, x in _fit_image_size(records, cfg).items() if k not in explicit_keys}
    short_side, long_side = values["INPUT.MIN_SIZE_TEST"], values["INPUT.MAX_SIZE_TEST"]
    native_side = _measure_small_objects(records, lambda *_: 1)
    resized_side = _measure_small_objects(
        records, lambda short, long: min(short_side / short, long_side / long)
    )
    if resized_side >= min(_MIN_UNTILED_OBJECT_SIDE, _MIN_UNTILED_SCALE * native_side):
        return {}
    input_side = short_side if _has_fixed_size(cfg) else cfg.INPUT.MIN_SIZE_TEST
    tile_size = input_side * max(native_side / _MIN_OBJECT_SIDE, 1)
    return {"INPUT.TILE_SIZE": max(int(tile_size // 32), 1) * 32}


def _fit_image_size(records: list[Record], cfg: CfgNode) -> Values:
    explicit_keys = get_keys_from(cfg, Origin.USER)
    if "INPUT.MIN_SIZE_TRAIN" in explicit_keys:
        return _derive_sizes(cfg, list(cfg.INPUT.MIN_SIZE_TRAIN))
    if "INPUT.MIN_SIZE_TEST" in explicit_keys and cfg.INPUT.MIN_SIZE_TEST:
        return _derive_sizes(cfg, [cfg.INPUT.MIN_SIZE_TEST])
    if _has_fixed_size(cfg):
        return {}
    sides = np.sort([(record["width"], record["height"]) for record in records])
    native_side, recipe_side = float(np.median(sides[:, 0])), cfg.INPUT.MIN_SIZE_TEST
    # Enlarging adds no detail, and the cost grows with the square of the side.
    max_side = min(2 * native_side, max(recipe_side, min(2 * recipe_side, 1216)))
    required_side = min(_MIN_OBJECT_SIDE / _measure_small_objects(records), max_side)
    short_side = max(round(max(min(recipe_side, native_side), required_side) / 32), 4) * 32
    aspect_ratio = min(float(np.percentile(sides[:, 1] / sides[:, 0], 75)), 4)
    return _scale_sizes(cfg, short_side, min_long_side=short_side * aspect_ratio)


def _fit_few_images(recipe: CfgNode, records: list[Record], cfg: CfgNode) -> Values:
    """Train a cached trunk at a larger size for fewer epochs, on the same number of pixels."""
    has_fixed_schedule = cfg.SOLVER.MAX_MINUTES or "SOLVER.MAX_ITER" in get_keys_from(
        cfg, Origin.USER
    )
    if has_fixed_schedule or _has_fixed_size(cfg) or cfg.INPUT.TILE_SIZE:
        return {}
    if not _count_cacheable_variants(records, cfg):
        return {}
    side, epoch_steps = cfg.INPUT.MIN_SIZE_TEST, count_epoch_steps(cfg, records)
    epoch_count = cfg.SOLVER.MAX_ITER / epoch_steps
    limit = min(
        _ENLARGED_OBJECT_SIDE / _measure_small_objects(records),
        side * math.sqrt(epoch_count / _MIN_ENLARGED_EPOCH_COUNT),
        float(np.median([min(record["width"], record["height"]) for record in records])),
        2 * recipe.INPUT.MIN_SIZE_TEST,
    )
    short_side = round(limit / 32) * 32
    if (scale := short_side / side) <= 1:
        return {}
    step_count = round(epoch_count / scale**2) * epoch_steps
    return _scale_sizes(cfg, short_side) | {"SOLVER.MAX_ITER": step_count}


def _scale_sizes(cfg: CfgNode, short_side: int, min_long_side: float = 0) -> Values:
    """Return the sizes of `cfg`, scaled so that `INPUT.MIN_SIZE_TEST` is `short_side`."""
    scale = short_side / cfg.INPUT.MIN_SIZE_TEST
    long_side = round(max(cfg.INPUT.MAX_SIZE_TEST * scale, min_long_side))
    train_sides = [round(side * scale) for side in cfg.INPUT.MIN_SIZE_TRAIN]
    return _build_sizes(train_sides, short_side, long_side)


def _derive_sizes(cfg: CfgNode, sides: list[int]) -> Values:
    """A model must be tested at the scale that it is trained at."""
    return _build_sizes(sides, max(sides), max(cfg.INPUT.MAX_SIZE_TEST, max(sides) * 5 // 3))


def _build_sizes(train_sides: list[int], test_side: int, long_side: int) -> Values:
    return {
        "INPUT.MIN_SIZE_TRAIN": tuple(train_sides),
        "INPUT.MIN_SIZE_TEST": test_side,
        "INPUT.MAX_SIZE_TRAIN": long_side,
        "INPUT.MAX_SIZE_TEST": long_side,
    }


def _fit_masks(records: list[Record], cfg: CfgNode) -> Values:
    if (uses_masks := has_masks(records)) and is_one_stage(cfg):
        logger.info("A one-stage model predicts no masks, so it trains on the objects' boxes.")
        uses_masks = False
    return {"MODEL.MASK_ON": uses_masks}


def _fit_anchors(records: list[Record], cfg: CfgNode) -> Values:
    """Shrink the anchors where many objects are well below the smallest."""
    key, sizes = "MODEL.ANCHOR_GENERATOR.SIZES", cfg.MODEL.ANCHOR_GENERATOR.SIZES
    side = max(_measure_small_objects(records) * cfg.INPUT.MIN_SIZE_TEST, 8)
    if key in get_keys_from(cfg, Origin.WEIGHTS) or len(sizes) == 1 or side > 0.7 * sizes[0][0]:
        return {}
    smallest = np.geomspace(side, sizes[-1][0], len(sizes)).tolist()
    return {key: [[round(x * new / old[0]) for x in old] for old, new in zip(sizes, smallest)]}


def _fit_crowding(records: list[Record], cfg: CfgNode) -> Values:
    if (limit := compute_detection_limit(records)) <= 100:
        return {}
    rpn = cfg.MODEL.RPN
    return {f"MODEL.RPN.{key}": max(rpn[key], 4 * limit) for key in rpn if "_NMS_TOPK_" in key} | {
        "MODEL.RETINANET.TOPK_CANDIDATES_TEST": max(
            cfg.MODEL.RETINANET.TOPK_CANDIDATES_TEST, compute_candidate_count(limit)
        ),
        "TEST.DETECTIONS_PER_IMAGE": max(cfg.TEST.DETECTIONS_PER_IMAGE, limit),
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": max(cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE, 512),
    }


def _fit_flips(split: Split, cfg: CfgNode) -> Values:
    key = "INPUT.RANDOM_FLIP"
    if key in get_keys_from(cfg, Origin.USER):
        return {}
    if names := find_mirrored_classes(split.records, split.classes):
        logger.info(f"A horizontal flip would change the class {names[0]!r}, so there are none.")
    return {key: "none", "INPUT.VERTICAL_FLIP": 0.0} if names else {}


def _fit_batch(rank_count: int, cfg: CfgNode) -> Values:
    """Four images at a time, or two on a GPU with little memory."""
    part_count = rank_count * cfg.SOLVER.ACCUMULATE_STEPS
    if cfg.MODEL.DEVICE == "cpu":
        return {"SOLVER.IMS_PER_BATCH": math.ceil(4 / part_count) * part_count}
    memory = torch.cuda.get_device_properties(torch.device(cfg.MODEL.DEVICE)).total_memory
    # One core for each training process, and the rest to keep its GPU fed.
    worker_count = len(os.sched_getaffinity(0)) // rank_count - 1
    return {
        "SOLVER.IMS_PER_BATCH": (4 if memory > 11 * 2**30 else 2) * part_count,
        "DATALOADER.NUM_WORKERS": min(max(worker_count, 2), _MAX_WORKER_COUNT),
    }


def _scale_rate(recipe: CfgNode, cfg: CfgNode) -> Values:
    """The linear rule holds for SGD, and the square-root rule for Adam."""
    growth = cfg.SOLVER.IMS_PER_BATCH / max(recipe.SOLVER.IMS_PER_BATCH, 1)
    exponent = 1 if cfg.SOLVER.OPTIMIZER == "SGD" else 0.5
    return {"SOLVER.BASE_LR": cfg.SOLVER.BASE_LR * growth**exponent}


def _fit_schedule(recipe: CfgNode, records: list[Record], cfg: CfgNode) -> Values:
    step_count, epoch_steps = cfg.SOLVER.MAX_ITER, count_epoch_steps(cfg, records)
    validation_count = _TILED_VALIDATION_COUNT if cfg.INPUT.TILE_SIZE else _VALIDATION_COUNT
    period = epoch_steps * max(math.ceil(step_count / epoch_steps / validation_count), 1)
    drops = {round(step * step_count / max(recipe.SOLVER.MAX_ITER, 1)) for step in cfg.SOLVER.STEPS}
    return {
        "SOLVER.STEPS": tuple(sorted(drops - {0})),
        "SOLVER.WARMUP_ITERS": min(cfg.SOLVER.WARMUP_ITERS, step_count // 10),
        "SOLVER.CHECKPOINT_PERIOD": min(period, _MAX_CHECKPOINT_PERIOD),
        "SOLVER.KEEP_CHECKPOINTS": 1,
        "TEST.EVAL_PERIOD": 0 if cfg.SOLVER.MAX_MINUTES else period,
    }
