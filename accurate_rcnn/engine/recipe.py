"""The config layers with which `accurate-rcnn train` adapts a recipe to the data and the machine.

Each `_choose_*` function is one layer: it returns values by dotted key. Its `records` are the
training examples, which are tiles if `INPUT.TILE_SIZE` is set, and otherwise images.
"""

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
from ..data.records import (
    Record,
    Split,
    compute_detection_limit,
    get_training_annotations,
    has_masks,
)
from ..data.transforms.crops import split_into_tiles
from ..data.transforms.flips import find_mirrored_classes
from ..modeling.backbone.feature_cache import MAX_BYTE_COUNT
from ..modeling.backbone.frozen_vit import FROZEN_VIT_BACKBONE_NAME, repeats_images
from ..modeling.meta_arch.dense import is_one_stage
from ..structures.limits import compute_candidate_count
from ..utils.log import logger

Values = dict[str, Any]

_MIN_EPOCH_COUNT, _MAX_EPOCH_COUNT = 12, 100
_MIN_TILED_EPOCH_COUNT = 3
# A small data set gets more epochs, until training covers this many examples in total.
_MIN_EXAMPLE_COUNTS = {"cpu": 4000, "cuda": 12000}
# Steps on cached ViT features take under half the time of a full ResNet's, so there are more.
_CACHED_EPOCH_FACTOR = 1.5
# The ViT runs once for each augmented variant of an image, which this many epochs then reuse.
_EPOCHS_PER_VARIANT, _MIN_VARIANT_COUNT = 4, 2
_CACHED_BYTES_PER_PIXEL = 12  # for ViT-S: 4 maps of 384 fp16 channels for each 16x16 patch
# With `SOLVER.MAX_MINUTES` the time ends the run, and the epoch count is only an upper bound.
_MAX_TIMED_EPOCH_COUNT = 1000
_VALIDATION_COUNT, _TILED_VALIDATION_COUNT = 6, 3
_MAX_WORKER_COUNT = 8
_MAX_CHECKPOINT_PERIOD = 500
# Images are resized so that three objects in four have at least this side, in pixels.
_MIN_OBJECT_SIDE = 20
# A run with more epochs gets fewer at a higher resolution, until objects have this side.
_MIN_ENLARGED_EPOCH_COUNT, _ENLARGED_OBJECT_SIDE = 54, 36
# Tiling starts if resizing leaves objects below this side, and scales them by less than this.
_MIN_UNTILED_OBJECT_SIDE, _MIN_UNTILED_SCALE = 16, 0.75
# An override of these keys assumes a full ResNet, five FPN levels, or the stock RoI heads.
_STRUCTURE_KEY = re.compile(
    r"MODEL\.(WEIGHTS|META_ARCHITECTURE|(BACKBONE|RESNETS|ANCHOR_GENERATOR)\..*|.*\.IN_FEATURES"
    r"|ROI_HEADS\.NAME|ROI_BOX_HEAD\.CLS_AGNOSTIC_BBOX_REG)"
)


def get_default_config_name(device: str, overrides: Mapping[str, Any]) -> str:
    """Return the name of the default recipe.

    Args:
        overrides: the user's values by key. On a CPU the recipe has a frozen ViT, unless these
            need a full ResNet.
    """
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
    """Return the layers that adapt a new run's config, in the order in which they apply.

    Args:
        recipe: the config without the user's overrides, whose rate and schedule are scaled.
        get_split: returns the training split, once that is registered.
        epoch_count: the user's `--epochs`, if any.
        rank_count: the number of training processes.
    """

    def build_data_layer(detail: str, choose: Callable[[list[Record], CfgNode], Values]) -> Layer:
        return Layer(
            Source(Origin.DATA, detail),
            lambda cfg: choose(split_into_tiles(get_split().records, cfg.INPUT.TILE_SIZE), cfg),
        )

    few_images_layer = build_data_layer(
        "few images with small objects", partial(_choose_larger_size, recipe)
    )
    return [
        build_data_layer("masks", _choose_mask_head),
        build_data_layer("small objects in large images", _choose_tile_size),
        build_data_layer("image and object sizes", _choose_image_size),
        build_data_layer("small objects", _choose_anchor_sizes),
        build_data_layer("crowded images", _choose_detection_limits),
        Layer(Source(Origin.DATA, "mirrored classes"), lambda cfg: _choose_flips(get_split(), cfg)),
        Layer(Source(Origin.MACHINE, "devices and cores"), partial(_choose_batch_size, rank_count)),
        Layer(Source(Origin.MACHINE, "scaled to the batch"), partial(_choose_base_lr, recipe)),
        build_epoch_layer(get_split, epoch_count),
        *([] if epoch_count else [few_images_layer]),
        build_data_layer("the feature cache", partial(_choose_variant_count, get_split)),
        build_data_layer("scaled to the schedule", partial(_choose_schedule, recipe)),
    ]


def build_epoch_layer(get_split: Callable[[], Split], epoch_count: int | None) -> Layer:
    """Return the layer for `SOLVER.MAX_ITER`. The arguments are as in `build_recipe_layers`."""

    def compute_values(cfg: CfgNode) -> Values:
        records = split_into_tiles(get_split().records, cfg.INPUT.TILE_SIZE)
        count = _get_default_epoch_count(len(get_split().records), records, cfg)
        count = epoch_count or (_MAX_TIMED_EPOCH_COUNT if cfg.SOLVER.MAX_MINUTES else count)
        return {"SOLVER.MAX_ITER": count * count_epoch_steps(cfg, records)}

    source = Source(Origin.DATA, "--epochs" if epoch_count else "the number of images")
    return Layer(source, compute_values, is_required=bool(epoch_count))


def _get_default_epoch_count(image_count: int, records: list[Record], cfg: CfgNode) -> int:
    count = math.ceil(_MIN_EXAMPLE_COUNTS[cfg.MODEL.DEVICE.partition(":")[0]] / len(records))
    # An epoch of tiles covers each image several times, so the minimum is lower.
    minimum = math.ceil(_MIN_EPOCH_COUNT * image_count / len(records))
    count = min(max(count, minimum, _MIN_TILED_EPOCH_COUNT), _MAX_EPOCH_COUNT)
    return round(count * _CACHED_EPOCH_FACTOR) if _count_cacheable_variants(records, cfg) else count


def _count_cacheable_variants(records: list[Record], cfg: CfgNode) -> int:
    """Return how many variants of each record the feature cache can hold, or 0 for no caching."""
    has_frozen_vit = cfg.MODEL.BACKBONE.NAME == FROZEN_VIT_BACKBONE_NAME
    if not (has_frozen_vit and cfg.MODEL.DEVICE == "cpu" and repeats_images(cfg)):
        return 0
    sides = np.sort([(record["width"], record["height"]) for record in records])
    short_side = max(cfg.INPUT.MIN_SIZE_TRAIN) or sides[:, 0]
    long_sides = np.minimum(short_side * sides[:, 1] / sides[:, 0], cfg.INPUT.MAX_SIZE_TRAIN)
    count = int(MAX_BYTE_COUNT / (_CACHED_BYTES_PER_PIXEL * (short_side * long_sides).sum()))
    return count if count >= _MIN_VARIANT_COUNT else 0


def _choose_variant_count(
    get_split: Callable[[], Split], records: list[Record], cfg: CfgNode
) -> Values:
    """Repeat augmentations only if the frozen ViT's features for them fit into the cache."""
    if not cfg.INPUT.VARIANT_COUNT:
        return {}
    epoch_count = cfg.SOLVER.MAX_ITER / count_epoch_steps(cfg, records)
    if cfg.SOLVER.MAX_MINUTES:
        default_count = _get_default_epoch_count(len(get_split().records), records, cfg)
        epoch_count = min(epoch_count, default_count)
    count = max(round(epoch_count / _EPOCHS_PER_VARIANT), _MIN_VARIANT_COUNT)
    return {"INPUT.VARIANT_COUNT": min(count, _count_cacheable_variants(records, cfg))}


def count_epoch_steps(cfg: CfgNode, records: list[Record]) -> int:
    """Return the number of steps in one pass over `records`."""
    return math.ceil(len(records) / cfg.SOLVER.IMS_PER_BATCH)


def _measure_small_object_side(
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
        for x1, y1, x2, y2 in (x["bbox"] for x in get_training_annotations(record))
    ]
    return float(np.percentile(sides or [1.0], 25))


def _has_fixed_size(cfg: CfgNode) -> bool:
    fixed_keys = get_keys_from(cfg, Origin.USER, Origin.WEIGHTS)
    return any(key.startswith(SIZE_KEY_PREFIXES) for key in fixed_keys)


def _choose_tile_size(records: list[Record], cfg: CfgNode) -> Values:
    """If resizing makes objects too small, choose the largest tile size that does not."""
    if cfg.INPUT.TILE_SIZE or not cfg.INPUT.MIN_SIZE_TEST:
        return {}
    values, explicit_keys = flatten_config(cfg), get_keys_from(cfg, Origin.USER)
    values |= {k: x for k, x in _choose_image_size(records, cfg).items() if k not in explicit_keys}
    short_side, long_side = values["INPUT.MIN_SIZE_TEST"], values["INPUT.MAX_SIZE_TEST"]
    native_side = _measure_small_object_side(records, lambda *_: 1)
    resized_side = _measure_small_object_side(
        records, lambda short, long: min(short_side / short, long_side / long)
    )
    if resized_side >= min(_MIN_UNTILED_OBJECT_SIDE, _MIN_UNTILED_SCALE * native_side):
        return {}
    input_side = short_side if _has_fixed_size(cfg) else cfg.INPUT.MIN_SIZE_TEST
    tile_size = input_side * max(native_side / _MIN_OBJECT_SIDE, 1)
    return {"INPUT.TILE_SIZE": max(int(tile_size // 32), 1) * 32}


def _choose_image_size(records: list[Record], cfg: CfgNode) -> Values:
    explicit_keys = get_keys_from(cfg, Origin.USER)
    if "INPUT.MIN_SIZE_TRAIN" in explicit_keys:
        return _derive_sizes(cfg, list(cfg.INPUT.MIN_SIZE_TRAIN))
    if "INPUT.MIN_SIZE_TEST" in explicit_keys and cfg.INPUT.MIN_SIZE_TEST:
        return _derive_sizes(cfg, [cfg.INPUT.MIN_SIZE_TEST])
    if _has_fixed_size(cfg):
        return {}
    sides = np.sort([(record["width"], record["height"]) for record in records])
    native_side, recipe_side = float(np.median(sides[:, 0])), cfg.INPUT.MIN_SIZE_TEST
    # Upscaling is limited: it adds no detail, and its cost is quadratic in the side.
    max_side = min(2 * native_side, max(recipe_side, min(2 * recipe_side, 1216)))
    required_side = min(_MIN_OBJECT_SIDE / _measure_small_object_side(records), max_side)
    short_side = max(round(max(min(recipe_side, native_side), required_side) / 32), 4) * 32
    aspect_ratio = min(float(np.percentile(sides[:, 1] / sides[:, 0], 75)), 4)
    return _scale_sizes(cfg, short_side, min_long_side=short_side * aspect_ratio)


def _choose_larger_size(recipe: CfgNode, records: list[Record], cfg: CfgNode) -> Values:
    """With a feature cache, raise the image size and lower the epochs, at equal total pixels."""
    if cfg.SOLVER.MAX_MINUTES or "SOLVER.MAX_ITER" in get_keys_from(cfg, Origin.USER):
        return {}
    if _has_fixed_size(cfg) or cfg.INPUT.TILE_SIZE or not _count_cacheable_variants(records, cfg):
        return {}
    side, epoch_steps = cfg.INPUT.MIN_SIZE_TEST, count_epoch_steps(cfg, records)
    epoch_count = cfg.SOLVER.MAX_ITER / epoch_steps
    limit = min(
        _ENLARGED_OBJECT_SIDE / _measure_small_object_side(records),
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
    """Return the sizes for the training short sides `sides`. The test size is the largest."""
    return _build_sizes(sides, max(sides), max(cfg.INPUT.MAX_SIZE_TEST, max(sides) * 5 // 3))


def _build_sizes(train_sides: list[int], test_side: int, long_side: int) -> Values:
    return {
        "INPUT.MIN_SIZE_TRAIN": tuple(train_sides),
        "INPUT.MIN_SIZE_TEST": test_side,
        "INPUT.MAX_SIZE_TRAIN": long_side,
        "INPUT.MAX_SIZE_TEST": long_side,
    }


def _choose_mask_head(records: list[Record], cfg: CfgNode) -> Values:
    if (uses_masks := has_masks(records)) and is_one_stage(cfg):
        logger.info("A one-stage model predicts no masks, so it trains on the objects' boxes.")
        uses_masks = False
    return {"MODEL.MASK_ON": uses_masks}


def _choose_anchor_sizes(records: list[Record], cfg: CfgNode) -> Values:
    """Shrink the anchors if a quarter of the objects are under 70% of the smallest anchor."""
    key, sizes = "MODEL.ANCHOR_GENERATOR.SIZES", cfg.MODEL.ANCHOR_GENERATOR.SIZES
    side = max(_measure_small_object_side(records) * cfg.INPUT.MIN_SIZE_TEST, 8)
    if key in get_keys_from(cfg, Origin.WEIGHTS) or len(sizes) == 1 or side > 0.7 * sizes[0][0]:
        return {}
    smallest = np.geomspace(side, sizes[-1][0], len(sizes)).tolist()
    return {key: [[round(x * new / old[0]) for x in old] for old, new in zip(sizes, smallest)]}


def _choose_detection_limits(records: list[Record], cfg: CfgNode) -> Values:
    """Raise the limits on proposals and detections for images with many objects."""
    if (limit := compute_detection_limit(records)) <= 100:
        return {}
    rpn_keys = [f"MODEL.RPN.{key}" for key in cfg.MODEL.RPN if "_NMS_TOPK_" in key]
    minima = dict.fromkeys(rpn_keys, 4 * limit) | {
        "MODEL.RETINANET.TOPK_CANDIDATES_TEST": compute_candidate_count(limit),
        "TEST.DETECTIONS_PER_IMAGE": limit,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 512,
    }
    return {key: max(flatten_config(cfg)[key], minimum) for key, minimum in minima.items()}


def _choose_flips(split: Split, cfg: CfgNode) -> Values:
    key = "INPUT.RANDOM_FLIP"
    if key in get_keys_from(cfg, Origin.USER):
        return {}
    if names := find_mirrored_classes(split.records, split.classes):
        logger.info(f"A horizontal flip would change the class {names[0]!r}, so there are none.")
    return {key: "none", "INPUT.VERTICAL_FLIP": 0.0} if names else {}


def _choose_batch_size(rank_count: int, cfg: CfgNode) -> Values:
    """A GPU's microbatch has 4 images, or 2 with 11 GiB or less. A CPU's whole batch has 4."""
    microbatch_count = rank_count * cfg.SOLVER.ACCUMULATE_STEPS
    if cfg.MODEL.DEVICE == "cpu":
        return {"SOLVER.IMS_PER_BATCH": math.ceil(4 / microbatch_count) * microbatch_count}
    memory = torch.cuda.get_device_properties(torch.device(cfg.MODEL.DEVICE)).total_memory
    # Each training process needs one core, and its data loader gets the others.
    worker_count = len(os.sched_getaffinity(0)) // rank_count - 1
    return {
        "SOLVER.IMS_PER_BATCH": (4 if memory > 11 * 2**30 else 2) * microbatch_count,
        "DATALOADER.NUM_WORKERS": min(max(worker_count, 2), _MAX_WORKER_COUNT),
    }


def _choose_base_lr(recipe: CfgNode, cfg: CfgNode) -> Values:
    """Scale the rate with the batch size: linearly for SGD, and by the square root for AdamW."""
    batch_ratio = cfg.SOLVER.IMS_PER_BATCH / max(recipe.SOLVER.IMS_PER_BATCH, 1)
    exponent = 1 if cfg.SOLVER.OPTIMIZER == "SGD" else 0.5
    return {"SOLVER.BASE_LR": cfg.SOLVER.BASE_LR * batch_ratio**exponent}


def _choose_schedule(recipe: CfgNode, records: list[Record], cfg: CfgNode) -> Values:
    """Scale the rate milestones, the warm-up, validation and checkpoints to `SOLVER.MAX_ITER`."""
    step_count, epoch_steps = cfg.SOLVER.MAX_ITER, count_epoch_steps(cfg, records)
    validation_count = _TILED_VALIDATION_COUNT if cfg.INPUT.TILE_SIZE else _VALIDATION_COUNT
    period = epoch_steps * max(math.ceil(step_count / epoch_steps / validation_count), 1)
    milestones = {round(x * step_count / max(recipe.SOLVER.MAX_ITER, 1)) for x in cfg.SOLVER.STEPS}
    return {
        "SOLVER.STEPS": tuple(sorted(milestones - {0})),
        "SOLVER.WARMUP_ITERS": min(cfg.SOLVER.WARMUP_ITERS, step_count // 10),
        "SOLVER.CHECKPOINT_PERIOD": min(period, _MAX_CHECKPOINT_PERIOD),
        "SOLVER.KEEP_CHECKPOINTS": 1,
        "TEST.EVAL_PERIOD": 0 if cfg.SOLVER.MAX_MINUTES else period,
    }
