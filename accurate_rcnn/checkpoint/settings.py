"""The config values that belong to a checkpoint's weights, whatever config they are used with."""

import re
import statistics
from functools import partial
from typing import Any

from detectron2.config import CfgNode

from ..config import Layer, Origin, Source, flatten_config, get_default_config, get_keys_from
from ..errors import format_names
from ..runtime.bottom_up import get_backbone_preprocessing
from ..utils.log import logger
from .files import Checkpoint
from .weights import QUALITY_HEAD

Values = dict[str, Any]

# These are the preprocessing keys. A wrong value raises no error, and only lowers the accuracy.
_TORCHVISION_PREPROCESSING = {
    "MODEL.PIXEL_MEAN": [123.675, 116.28, 103.53],
    "MODEL.PIXEL_STD": [58.395, 57.12, 57.375],
    "INPUT.FORMAT": "RGB",
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
}
# Keys that determine the weights' shapes or meaning, as opposed to how they are trained.
_ARCHITECTURE_KEY = re.compile(
    r"MODEL\.(META_ARCHITECTURE|(BACKBONE|TIMM|PROPOSAL_GENERATOR|ROI_HEADS)\.NAME|FRM\.CHANNELS"
    r"|(RESNETS|ANCHOR_GENERATOR|ROI_BOX_CASCADE_HEAD)\..*|FPN\.(?!DEFORM_ON).*"
    r"|.*\.(IN_FEATURES|BBOX_REG_WEIGHTS|NUM_CONVS)|RPN\.(HEAD_NAME|CONV_DIMS)|RETINANET\.NORM"
    r"|ROI_(BOX|MASK|KEYPOINT)_HEAD\.(NAME|NORM|NUM_.*|POOLER_.*|.*_DIMS?|CLS_AGNOSTIC_.*|DIRECT_.*))"
)
# A one-stage model also keeps its losses and thresholds, and turns the RoI heads' switches off.
_ONE_STAGE_KEY = re.compile(
    r"MODEL\.(RETINANET\.(?!NUM_CLASSES).*|EIOU\..*|ROI_BOX_HEAD\.QUALITY_ON"
    r"|ROI_HEADS\.VOTE_THRESH_TEST)"
)
SIZE_KEY_PREFIXES = "INPUT.MIN_SIZE_", "INPUT.MAX_SIZE_"
_SWITCH_WEIGHTS = {"MODEL.FPN.DEFORM_ON": ".fpn_deform", "MODEL.FRM.ENABLED": ".frm."}
_RATE_KEY = "SOLVER.BACKBONE_LR_FACTOR"
_SMALL_KERNEL_DEVIATION, _LOW_RATE_FACTOR = 0.06, 0.2


def build_weights_layers(checkpoint: Checkpoint, warm_start: bool = False) -> list[Layer]:
    """Return the layers that make a config suit `checkpoint`.

    Args:
        warm_start: whether a new run starts from it. Otherwise it is evaluated or resumed.
    """
    source, trained = Source(Origin.WEIGHTS, checkpoint.path.name), checkpoint.training_config
    values = {key: value for key, value in trained.items() if _ARCHITECTURE_KEY.fullmatch(key)}
    if "head.cls_score.bias" in checkpoint.weights:
        values |= {key: value for key, value in trained.items() if _ONE_STAGE_KEY.fullmatch(key)}
    values |= get_switches(checkpoint, warm_start)
    if trained.get("MODEL.TIMM.NAME"):
        values["MODEL.TIMM.PRETRAINED"] = False  # the checkpoint replaces what timm would download
    if checkpoint.config is not None:
        if not warm_start:
            values |= {key: trained[key] for key in ("INPUT.PIXEL_RANGE", "INPUT.TILE_SIZE")}
        # The keys of the user's own components
        defaults = flatten_config(get_default_config())
        values |= {k: x for k, x in trained.items() if k.startswith("MODEL.") and k not in defaults}
    return [
        Layer(source, lambda cfg: {k: values[k] for k in flatten_config(cfg) if k in values}),
        Layer(source, partial(_get_preprocessing, checkpoint)),
        Layer(source, partial(_get_image_sizes, trained)),
        Layer(source, partial(_get_backbone_rate, checkpoint, warm_start)),
    ]


def get_switches(checkpoint: Checkpoint, warm_start: bool = False) -> Values:
    """Return the switches of the checkpoint's trained layers. Training can add a quality head."""
    names = checkpoint.weights
    values = {key: True for key, text in _SWITCH_WEIGHTS.items() if any(text in x for x in names)}
    if not warm_start:
        values["MODEL.ROI_BOX_HEAD.QUALITY_ON"] = any(map(QUALITY_HEAD.search, names))
    return values


def _get_preprocessing(checkpoint: Checkpoint, cfg: CfgNode) -> Values:
    """ImageNet weights that state none get the backbone's preprocessing, or else torchvision's."""
    trained = checkpoint.training_config
    values = {key: trained[key] for key in _TORCHVISION_PREPROCESSING if key in trained}
    if not checkpoint.is_detector:
        return _TORCHVISION_PREPROCESSING | get_backbone_preprocessing(cfg) | values
    if not values:
        keys = format_names(_TORCHVISION_PREPROCESSING)
        logger.info(f"{checkpoint.path.name} does not say how it was trained. Check {keys}.")
    return values


def _get_image_sizes(trained: Values, cfg: CfgNode) -> Values:
    """The sizes depend on each other, so none is taken from `trained` if the user sets one."""
    if any(key.startswith(SIZE_KEY_PREFIXES) for key in get_keys_from(cfg, Origin.USER)):
        return {}
    return {key: value for key, value in trained.items() if key.startswith(SIZE_KEY_PREFIXES)}


def _get_backbone_rate(checkpoint: Checkpoint, warm_start: bool, cfg: CfgNode) -> Values:
    """Adam's steps do not shrink with the weights, so a ResNet with small kernels needs a low rate.

    timm's `a1` kernels have a deviation near 0.2, and torchvision's and the zoo's near 0.02.
    """
    if not warm_start:
        is_stock = checkpoint.config is None
        return {} if is_stock else {_RATE_KEY: checkpoint.training_config[_RATE_KEY]}
    if cfg.MODEL.TIMM.NAME or cfg.SOLVER.OPTIMIZER != "AdamW":
        return {}
    deviations = [
        float(value.float().std())
        for name, value in checkpoint.weights.items()
        if value.shape[2:] == (3, 3) and (not checkpoint.is_detector or ".bottom_up." in name)
    ]
    are_small = bool(deviations) and statistics.median(deviations) < _SMALL_KERNEL_DEVIATION
    is_too_high = cfg.SOLVER.BACKBONE_LR_FACTOR > _LOW_RATE_FACTOR
    return {_RATE_KEY: _LOW_RATE_FACTOR} if are_small and is_too_high else {}
