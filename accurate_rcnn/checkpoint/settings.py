"""The config values that belong to a checkpoint's weights, whatever config they are used with."""

import re
import statistics
from functools import partial
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from ..config import (
    Layer,
    Origin,
    Source,
    flatten_config,
    get_default_config,
    get_keys_from,
    load_config,
    read_config_files,
)
from ..errors import UserError, format_names
from ..log import logger
from .architecture import infer_architecture
from .files import Checkpoint
from .names import QUALITY_HEAD, is_caffe2, is_detector

Values = dict[str, Any]

_PREPROCESSING_KEYS = (
    "MODEL.PIXEL_MEAN",
    "MODEL.PIXEL_STD",
    "INPUT.FORMAT",
    "MODEL.RESNETS.STRIDE_IN_1X1",
)
# What shapes the weights or gives them their meaning, as opposed to how they are trained.
_ARCHITECTURE_KEY = re.compile(
    r"MODEL\.(META_ARCHITECTURE|(BACKBONE|TIMM|PROPOSAL_GENERATOR|ROI_HEADS)\.NAME|FRM\.CHANNELS"
    r"|(RESNETS|ANCHOR_GENERATOR|ROI_BOX_CASCADE_HEAD)\..*|FPN\.(?!DEFORM_ON).*"
    r"|.*\.(IN_FEATURES|BBOX_REG_WEIGHTS|NUM_CONVS)|RPN\.(HEAD_NAME|CONV_DIMS)|RETINANET\.NORM"
    r"|ROI_(BOX|MASK|KEYPOINT)_HEAD\.(NAME|NORM|NUM_.*|POOLER_.*|.*_DIMS?|CLS_AGNOSTIC_.*|DIRECT_.*))"
)
# With a one-stage model's architecture come its losses and thresholds, and no RoI head's switches.
_ONE_STAGE_KEY = re.compile(
    r"MODEL\.(RETINANET\.(?!NUM_CLASSES).*|EIOU\..*|ROI_BOX_HEAD\.QUALITY_ON"
    r"|ROI_HEADS\.VOTE_THRESH_TEST)"
)
# The zoo's weights do not depend on these, and a recipe's values for them are faster.
_RECIPE_KEY = re.compile(r"INPUT\.M(IN|AX)_SIZE_.*|MODEL\.FRM\..*|.*\.POOLER_SAMPLING_RATIO")
SIZE_KEY_PREFIXES = "INPUT.MIN_SIZE_", "INPUT.MAX_SIZE_"
_SWITCH_WEIGHTS = {"MODEL.FPN.DEFORM_ON": ".fpn_deform", "MODEL.FRM.ENABLED": ".frm."}
_RATE_KEY = "SOLVER.BACKBONE_LR_FACTOR"
_SMALL_KERNEL_DEVIATION, _LOW_RATE_FACTOR = 0.06, 0.2


def build_weights_layers(checkpoint: Checkpoint, warm_start: bool = False) -> list[Layer]:
    """Return the layers that make a config suit `checkpoint`.

    Args:
        warm_start: whether a new run starts from it. Otherwise it is evaluated or resumed.
    """
    source, trained = Source(Origin.WEIGHTS, checkpoint.path.name), read_training_config(checkpoint)
    values = infer_architecture(checkpoint.weights)
    values |= {key: value for key, value in trained.items() if _ARCHITECTURE_KEY.fullmatch(key)}
    if "head.cls_score.bias" in checkpoint.weights:
        values |= {key: value for key, value in trained.items() if _ONE_STAGE_KEY.fullmatch(key)}
    values |= _get_preprocessing(checkpoint, trained) | get_switches(checkpoint, warm_start)
    if trained.get("MODEL.TIMM.NAME"):
        values["MODEL.TIMM.PRETRAINED"] = False  # the checkpoint replaces what timm would download
    if checkpoint.config is not None and not warm_start:
        values |= {key: trained[key] for key in ("INPUT.PIXEL_RANGE", "INPUT.TILE_SIZE")}
    if checkpoint.config is not None:  # the keys of the user's own components
        defaults = flatten_config(get_default_config())
        values |= {k: x for k, x in trained.items() if k.startswith("MODEL.") and k not in defaults}
    return [
        Layer(source, lambda cfg: {k: values[k] for k in flatten_config(cfg) if k in values}),
        Layer(source, partial(_get_image_sizes, trained)),
        Layer(source, partial(_get_backbone_rate, checkpoint, warm_start)),
    ]


def read_training_config(checkpoint: Checkpoint) -> Values:
    """Return the values that `checkpoint` was trained with: its own, its zoo config's, or those of
    the `config.yaml` that Detectron2 writes beside it. Empty if none exists."""
    if checkpoint.config is not None:
        return flatten_config(get_default_config()) | checkpoint.config
    if checkpoint.zoo_config:
        values = flatten_config(load_config(checkpoint.zoo_config))
        values |= infer_architecture(checkpoint.weights)
        return {key: value for key, value in values.items() if not _RECIPE_KEY.fullmatch(key)}
    path = checkpoint.path.with_name("config.yaml")
    if checkpoint.author or not is_detector(checkpoint.weights) or not path.is_file():
        return {}
    try:
        return {k: value for _, values in read_config_files(path) for k, value in values.items()}
    except UserError as error:
        logger.info(str(error))
        return {}


def get_switches(checkpoint: Checkpoint, warm_start: bool = False) -> Values:
    """Return the switches of the checkpoint's trained layers. Training can add a quality head."""
    names = checkpoint.weights
    values = {key: True for key, text in _SWITCH_WEIGHTS.items() if any(text in x for x in names)}
    if not warm_start:
        values["MODEL.ROI_BOX_HEAD.QUALITY_ON"] = any(map(QUALITY_HEAD.search, names))
    return values


def _get_preprocessing(checkpoint: Checkpoint, trained: Values) -> Values:
    """A mismatch in these gives no error anywhere, only a poor model."""
    weights = checkpoint.weights
    if trained:
        values = trained
    elif is_caffe2(weights) or checkpoint.author == "Detectron2 Model Zoo":
        values = flatten_config(get_default_config()) | _get_resnext_preprocessing(weights)
    elif not is_detector(weights):
        values = flatten_config(load_config("Base-AccurateRCNN-FPN"))
    else:
        keys, values = format_names(_PREPROCESSING_KEYS), {}
        logger.info(f"{checkpoint.path.name} does not say how it was trained. Check {keys}.")
    return {key: values[key] for key in _PREPROCESSING_KEYS if key in values}


def _get_resnext_preprocessing(weights: dict[str, Tensor]) -> Values:
    """Return what the zoo's configs change for a ResNeXt, or nothing for a ResNet."""
    kernels = (value for value in weights.values() if value.shape[2:] == (3, 3))
    if not any(len(kernel) >= 32 * kernel.shape[1] for kernel in kernels):
        return {}
    values: Values = {"MODEL.RESNETS.STRIDE_IN_1X1": False}
    architecture = infer_architecture(weights)
    # X-152-32x8d and X-101-64x4d have the standard deviation folded into the stem's weights.
    depth, group_count = (architecture.get(f"MODEL.RESNETS.{x}") for x in ("DEPTH", "NUM_GROUPS"))
    if depth != 152 and group_count != 64:
        values["MODEL.PIXEL_STD"] = [57.375, 57.12, 58.395]
    return values


def _get_image_sizes(trained: Values, cfg: CfgNode) -> Values:
    """The sizes belong together, so one that the user sets keeps all of the checkpoint's out."""
    if any(key.startswith(SIZE_KEY_PREFIXES) for key in get_keys_from(cfg, Origin.USER)):
        return {}
    return {key: value for key, value in trained.items() if key.startswith(SIZE_KEY_PREFIXES)}


def _get_backbone_rate(checkpoint: Checkpoint, warm_start: bool, cfg: CfgNode) -> Values:
    """Adam's steps do not shrink with the weights, so a ResNet with small kernels needs a low rate.

    timm's `a1` kernels have a deviation near 0.2, and torchvision's and the zoo's near 0.02.
    """
    if not warm_start:
        return (
            {} if checkpoint.config is None else {_RATE_KEY: checkpoint.config.get(_RATE_KEY, 1.0)}
        )
    if cfg.MODEL.TIMM.NAME:
        return {}
    is_backbone = not is_detector(checkpoint.weights)
    deviations = [
        float(value.float().std())
        for name, value in checkpoint.weights.items()
        if value.shape[2:] == (3, 3) and (is_backbone or ".bottom_up." in name)
    ]
    are_small = bool(deviations) and statistics.median(deviations) < _SMALL_KERNEL_DEVIATION
    is_too_high = (
        cfg.SOLVER.OPTIMIZER == "AdamW" and cfg.SOLVER.BACKBONE_LR_FACTOR > _LOW_RATE_FACTOR
    )
    return {_RATE_KEY: _LOW_RATE_FACTOR} if are_small and is_too_high else {}
