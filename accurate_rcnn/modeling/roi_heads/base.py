"""The construction of the RoI heads' components from a config."""

from typing import Any, NamedTuple

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.matcher import Matcher
from torch import nn

from ...errors import UserError
from ...ops.geometry import AXIS_ALIGNED
from ...runtime.fusion import fuse_children
from ..adapters.roi_heads import ROIHeadsAdapter
from ..backbone.frozen_vit import VIT_FEATURE
from ..matcher import EIoUMatcher
from .direct_classifier import DirectClassifier
from .fast_rcnn import AccurateOutputLayers
from .poolers import FRMPooler

Shapes = dict[str, ShapeSpec]


class BoxStage(NamedTuple):
    head: nn.Module
    predictor: AccurateOutputLayers
    matcher: Matcher
    name: str  # added to the names of its losses and statistics; empty without a cascade


class BaseFRMROIHeads(ROIHeadsAdapter):
    """Holds the components of `FRMROIHeads`.

    Args:
        eiou_matcher: proposals that it ignores are not sampled.
        direct_classifier: decides the classes together with the box head.
        jittered_gt_count, test_pass_count: `JITTERED_GT_COUNT` and `PASS_COUNT_TEST` of
            `MODEL.ROI_HEADS`.
    """

    geometry = AXIS_ALIGNED

    @configurable
    def __init__(
        self,
        *,
        eiou_matcher: EIoUMatcher | None = None,
        direct_classifier: DirectClassifier | None = None,
        jittered_gt_count: int = 0,
        test_pass_count: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.eiou_matcher, self.jittered_gt_count = eiou_matcher, jittered_gt_count
        self.direct_classifier, self.test_pass_count = direct_classifier, test_pass_count
        fuse_children(self)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Shapes) -> dict[str, Any]:
        components, heads = super().from_config(cfg, input_shape), cfg.MODEL.ROI_HEADS
        if cfg.MODEL.EIOU.ROI_MATCH_ON:
            thresholds, power = heads.IOU_THRESHOLDS, cfg.MODEL.EIOU.CENTERNESS_POWER
            components["eiou_matcher"] = EIoUMatcher(thresholds, heads.IOU_LABELS, power=power)
        if cfg.MODEL.ROI_BOX_HEAD.DIRECT_CLASSES_ON and VIT_FEATURE in input_shape:
            vit_shape = input_shape[VIT_FEATURE]
            components["direct_classifier"] = DirectClassifier(vit_shape, heads.NUM_CLASSES)
        pass_count, jittered_gt_count = heads.PASS_COUNT_TEST, heads.JITTERED_GT_COUNT
        if pass_count > 1 and not cfg.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG:
            raise UserError(
                f"MODEL.ROI_HEADS.PASS_COUNT_TEST {pass_count} needs "
                "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG. Set that, or the count to 1."
            )
        return components | {"jittered_gt_count": jittered_gt_count, "test_pass_count": pass_count}

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: Shapes) -> dict[str, Any]:
        components = super()._init_box_head(cfg, input_shape)
        if pooler := _build_pooler(cfg, cfg.MODEL.ROI_BOX_HEAD, input_shape):
            components["box_pooler"] = pooler
        if (head := components.get("box_head")) is not None:
            components["box_predictor"] = AccurateOutputLayers(cfg, head.output_shape)
        else:
            components["box_predictors"] = [
                AccurateOutputLayers(cfg, x.output_shape, box2box_transform=stock.box2box_transform)
                for x, stock in zip(components["box_heads"], components["box_predictors"])
            ]
        return components

    @classmethod
    def _init_mask_head(cls, cfg: CfgNode, input_shape: Shapes) -> dict[str, Any]:
        components = super()._init_mask_head(cfg, input_shape)
        if components and (pooler := _build_pooler(cfg, cfg.MODEL.ROI_MASK_HEAD, input_shape)):
            components["mask_pooler"] = pooler
        return components

    def get_box_stages(self) -> list[BoxStage]:
        return [BoxStage(self.box_head, self.box_predictor, self.proposal_matcher, "")]


def _build_pooler(cfg: CfgNode, head: CfgNode, input_shape: Shapes) -> FRMPooler | None:
    """Return the pooler for `head`, or None if `head.POOLER_TYPE` needs the stock one."""
    if head.POOLER_TYPE != "ROIAlignV2":
        if cfg.MODEL.FRM.ENABLED:
            raise UserError(f"MODEL.FRM.ENABLED needs POOLER_TYPE ROIAlignV2: {head.POOLER_TYPE}.")
        return None
    shapes = [input_shape[name] for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]
    return FRMPooler(
        head.POOLER_RESOLUTION,
        scales=[1 / shape.stride for shape in shapes],
        sampling_ratio=head.POOLER_SAMPLING_RATIO,
        in_channels=shapes[0].channels,
        frm_channels=cfg.MODEL.FRM.CHANNELS if cfg.MODEL.FRM.ENABLED else 0,
    )
