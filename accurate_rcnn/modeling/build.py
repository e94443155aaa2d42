"""Building a model from a config, in which every switch takes effect or is an error."""

from typing import Any

from detectron2 import modeling
from detectron2.config import CfgNode
from torch import nn

from ..config import Origin, flatten_config, get_config_overrides, get_default_config, get_keys_from
from ..errors import UserError, format_names
from ..layers import UpsampleDeformConv
from ..layers.dense_frm import DenseFeatureReassignment
from ..layers.frm import FeatureReassignment
from ..runtime.bottom_up import find_backbone_method
from ..runtime.capabilities import can_run_padded
from .backbone.frozen_vit import FROZEN_VIT_BACKBONE_NAME, FrozenViT
from .backbone.timm_backbone import TimmBottomUp
from .matcher import EIoUMatcher
from .meta_arch.dense import PaddedDenseDetector, is_one_stage
from .meta_arch.padded import PaddedDetector
from .proposals.rpn import EIoURPN
from .roi_heads.direct_classifier import DirectClassifier
from .roi_heads.fast_rcnn import AccurateOutputLayers
from .roi_heads.heads import FRMROIHeads

_RPN = "MODEL.PROPOSAL_GENERATOR.NAME EIoURPN or a subclass of it"
_HEADS = "MODEL.ROI_HEADS.NAME FRMROIHeads or a subclass of it"
_BACKBONE = "MODEL.BACKBONE.NAME build_resnet_deformable_fpn_backbone"
_TIMM = "MODEL.BACKBONE.NAME build_timm_fpn_backbone"
_FROZEN_VIT = f"MODEL.BACKBONE.NAME {FROZEN_VIT_BACKBONE_NAME} and FRMROIHeads"
_MODEL = "MODEL.META_ARCHITECTURE AccurateRCNN or a subclass of it"
_DENSE_MODEL = "MODEL.META_ARCHITECTURE AccurateRetinaNet or AccurateFCOS, with no step overridden"


def build_model(cfg: CfgNode) -> Any:
    """Detectron2's `build_model`, with errors that name the key."""
    try:
        model = modeling.build_model(cfg)
    except KeyError as error:
        settings = [
            f"{key} {name}"
            for key, value in get_config_overrides(cfg).items()
            for name in (value if isinstance(value, list | tuple) else [value])
            if isinstance(name, str) and repr(name) in str(error)
        ]
        if not settings:
            raise
        raise UserError(
            f"Unknown name in {format_names(settings)}. Check its spelling, or for a component of "
            "your own, add --import MODULE."
        ) from error
    require_effective_switches(cfg, model)
    return model


def require_effective_switches(cfg: CfgNode, model: nn.Module) -> None:
    """Raise a UserError if `cfg` turns on something that no component of `model` implements."""

    def has_module(module_class: type) -> bool:
        return any(isinstance(module, module_class) for module in model.modules())

    rpn, heads = (getattr(model, name, None) for name in ("proposal_generator", "roi_heads"))
    has_eiou_anchors = isinstance(getattr(rpn, "anchor_matcher", None), EIoUMatcher)
    # By key: whether the model implements a value other than the default, and what would.
    requirements: dict[str, tuple[Any, str]] = {
        "MODEL.EIOU.MATCH_ON": (has_eiou_anchors, _RPN),
        "MODEL.EIOU.NMS_ON": (isinstance(rpn, EIoURPN), _RPN),
        "MODEL.EIOU.ROI_MATCH_ON": (getattr(heads, "eiou_matcher", None), _HEADS),
        "MODEL.FPN.DEFORM_ON": (has_module(UpsampleDeformConv), _BACKBONE),
        "MODEL.FRM.ENABLED": (has_module(FeatureReassignment), _HEADS),
        "MODEL.ROI_BOX_HEAD.QUALITY_ON": (has_module(AccurateOutputLayers), _HEADS),
        "MODEL.ROI_HEADS.VOTE_THRESH_TEST": (has_module(AccurateOutputLayers), _HEADS),
        "MODEL.ROI_BOX_HEAD.DIRECT_CLASSES_ON": (has_module(DirectClassifier), _FROZEN_VIT),
        "MODEL.ROI_HEADS.JITTERED_GT_COUNT": (isinstance(heads, FRMROIHeads), _HEADS),
        "MODEL.ROI_HEADS.PASS_COUNT_TEST": (isinstance(heads, FRMROIHeads), _HEADS),
        "MODEL.TIMM.NAME": (has_module(TimmBottomUp) or has_module(FrozenViT), _TIMM),
        "SOLVER.LAYER_LR_DECAY": (find_backbone_method(model, "get_lr_factors"), _TIMM),
        "MODEL.PRECISION": (has_module(PaddedDetector) or cfg.MODEL.PRECISION == "fp32", _MODEL),
        "MODEL.BACKEND": (has_module(PaddedDetector) or has_eiou_anchors, _MODEL),
        "MODEL.MASK_ON": (heads is not None, _HEADS),
        "MODEL.KEYPOINT_ON": (getattr(heads, "keypoint_on", False), _HEADS),
    }
    replacements = {}
    if is_one_stage(cfg):
        is_padded = isinstance(model, PaddedDenseDetector) and can_run_padded(model)
        replacements = {_HEADS: "a two-stage model", _MODEL: _DENSE_MODEL}
        requirements |= {
            "MODEL.EIOU.MATCH_ON": (is_padded, _DENSE_MODEL),
            "MODEL.EIOU.NMS_ON": (is_padded, _DENSE_MODEL),
            "MODEL.FRM.ENABLED": (has_module(DenseFeatureReassignment), _DENSE_MODEL),
        }
    # A stored model must open, whatever its config recorded.
    stored_keys = get_keys_from(cfg, Origin.WEIGHTS)
    values, defaults = get_config_overrides(cfg), flatten_config(get_default_config())
    lines = [
        f"  {key} {values[key]} needs {replacements.get(component, component)}; "
        f"or set it to {defaults[key]!r}."
        for key, (is_effective, component) in requirements.items()
        if key in values and not is_effective and key not in stored_keys
    ]
    if lines:
        raise UserError("\n".join(["These keys would have no effect on this model:", *lines]))
