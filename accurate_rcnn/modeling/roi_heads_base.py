"""The components of the RoI heads, and the steps of stock's `forward` on lists of `Instances`."""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator.proposal_utils import add_ground_truth_to_proposals
from detectron2.modeling.roi_heads import CascadeROIHeads
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ..backends.sampler import build_integers
from ..errors import UserError
from ..ops.geometry import AXIS_ALIGNED
from ..ops.jitter import sample_jittered_boxes
from ..structures import (
    pad_tensors,
)
from .canvas import FeaturePyramid
from .direct_classifier import DirectClassifier, combine_scores, compute_direct_loss
from .fast_rcnn import AccurateOutputLayers
from .fused import fuse_children
from .matcher import EIoUMatcher
from .poolers import FRMPooler, concatenate_boxes
from .trunk import TRUNK_FEATURE

Shapes = dict[str, ShapeSpec]


class BoxStage(NamedTuple):
    head: nn.Module
    predictor: AccurateOutputLayers
    matcher: Matcher
    name: str  # added to the names of its losses and statistics; empty without a cascade


class BaseFRMROIHeads(StandardROIHeads):
    """`FRMROIHeads` without its padded methods.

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
        components = super().from_config(cfg, input_shape)
        if cfg.MODEL.EIOU.ROI_MATCH_ON:
            heads, power = cfg.MODEL.ROI_HEADS, cfg.MODEL.EIOU.CENTERNESS_POWER
            components["eiou_matcher"] = EIoUMatcher(
                heads.IOU_THRESHOLDS, heads.IOU_LABELS, power=power
            )
        if cfg.MODEL.ROI_BOX_HEAD.DIRECT_CLASSES_ON and TRUNK_FEATURE in input_shape:
            components["direct_classifier"] = DirectClassifier(
                input_shape[TRUNK_FEATURE], cfg.MODEL.ROI_HEADS.NUM_CLASSES
            )
        pass_count = cfg.MODEL.ROI_HEADS.PASS_COUNT_TEST
        if pass_count > 1 and not cfg.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG:
            raise UserError(
                f"MODEL.ROI_HEADS.PASS_COUNT_TEST {pass_count} needs "
                "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG. Set that, or the count to 1."
            )
        jittered_gt_count = cfg.MODEL.ROI_HEADS.JITTERED_GT_COUNT
        return components | {"jittered_gt_count": jittered_gt_count, "test_pass_count": pass_count}

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: Shapes) -> dict[str, Any]:
        components = super()._init_box_head(cfg, input_shape)
        components |= _build_pooler("box_pooler", cfg, cfg.MODEL.ROI_BOX_HEAD, input_shape)
        if "box_head" in components:
            components["box_predictor"] = AccurateOutputLayers(
                cfg, components["box_head"].output_shape
            )
        else:
            components["box_predictors"] = [
                AccurateOutputLayers(
                    cfg, head.output_shape, box2box_transform=stock_predictor.box2box_transform
                )
                for head, stock_predictor in zip(
                    components["box_heads"], components["box_predictors"]
                )
            ]
        return components

    @classmethod
    def _init_mask_head(cls, cfg: CfgNode, input_shape: Shapes) -> dict[str, Any]:
        components = super()._init_mask_head(cfg, input_shape)
        return components and components | _build_pooler(
            "mask_pooler", cfg, cfg.MODEL.ROI_MASK_HEAD, input_shape
        )

    def get_box_stages(self) -> list[BoxStage]:
        return [BoxStage(self.box_head, self.box_predictor, self.proposal_matcher, "")]

    def _list_test_stages(self) -> list[tuple[int, BoxStage]]:
        """Return each pass's stage with its index. Further passes repeat the last stage."""
        stages = list(enumerate(self.get_box_stages()))
        return stages + stages[-1:] * (self.test_pass_count - 1)

    @torch.no_grad()
    def label_and_sample_proposals(
        self, proposals: list[Instances], targets: list[Instances]
    ) -> list[Instances]:
        if self.jittered_gt_count:
            objects = [target.gt_boxes.tensor for target in targets]
            counts = build_integers(list(map(len, objects)), objects[0].device)
            jittered = sample_jittered_boxes(pad_tensors(objects), counts, self.jittered_gt_count)
            additions = [Boxes(boxes[self.geometry.is_nonempty(boxes)]) for boxes in jittered]
            proposals = add_ground_truth_to_proposals(additions, proposals)
        if self.eiou_matcher is not None:
            # The proposals that EIoU does not ignore have the labels that IoU gives them.
            match = self.eiou_matcher.match_boxes
            proposals = [
                image_proposals[
                    match(ground_truth.gt_boxes.tensor, image_proposals.proposal_boxes.tensor)[1]
                    >= 0
                ]
                for image_proposals, ground_truth in zip(proposals, targets)
            ]
        return super().label_and_sample_proposals(proposals, targets)

    def _forward_box(
        self, features: dict[str, Tensor], proposals: list[Instances], *targets: Any
    ) -> Any:
        logits = None
        if self.direct_classifier:
            sampler = FeaturePyramid(features).get_sampler([TRUNK_FEATURE])
            rois = concatenate_boxes([rois.proposal_boxes for rois in proposals])
            logits = self.direct_classifier(sampler, *rois)
        if self.training:
            classes = torch.cat([rois.gt_classes for rois in proposals])
            losses = {} if logits is None else compute_direct_loss(logits, classes)
            return losses | super()._forward_box(features, proposals, *targets)
        if (
            logits is None
            and len(self._list_test_stages()) == 1
            and not self.get_box_stages()[0].name
        ):
            return super()._forward_box(features, proposals)
        # Stock's cascade bypasses the predictor's voting.
        levels, scores = [features[name] for name in self.box_in_features], []
        for index, stage in self._list_test_stages():
            predictions, predictor = self._predict_stage(levels, proposals, index), stage.predictor
            scores.append(torch.cat(predictor.predict_probs(predictions, proposals)))
            boxes = predictor.predict_boxes(predictions, proposals)
            proposals = self._create_proposals_from_boxes(boxes, [p.image_size for p in proposals])
        means = sum(scores[1:], scores[0]) / len(scores)
        means = means if logits is None else combine_scores(means, logits)
        return predictor.select_instances(boxes, means.split(list(map(len, boxes))), proposals)[0]

    def _predict_stage(self, levels: list[Tensor], proposals: list[Instances], index: int) -> Any:
        pooled = self.box_pooler(levels, [rois.proposal_boxes for rois in proposals])
        return self.box_predictor(self.box_head(pooled))

    _create_proposals_from_boxes = CascadeROIHeads._create_proposals_from_boxes

    def _forward_mask(self, features: dict[str, Tensor], instances: list[Instances]) -> Any:
        # An object that is labelled with only a box has no mask target.
        with_masks = [
            rois[rois.gt_has_mask] if rois.has("gt_has_mask") else rois for rois in instances
        ]
        return super()._forward_mask(features, with_masks)


def _build_pooler(
    key: str, cfg: CfgNode, head: CfgNode, input_shape: Shapes
) -> dict[str, FRMPooler]:
    """Return `{key: FRMPooler}`, or `{}` if `head.POOLER_TYPE` needs the stock pooler."""
    if head.POOLER_TYPE != "ROIAlignV2":
        if cfg.MODEL.FRM.ENABLED:
            raise UserError(f"MODEL.FRM.ENABLED needs POOLER_TYPE ROIAlignV2: {head.POOLER_TYPE}.")
        return {}
    shapes = [input_shape[name] for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]
    pooler = FRMPooler(
        head.POOLER_RESOLUTION,
        scales=[1 / shape.stride for shape in shapes],
        sampling_ratio=head.POOLER_SAMPLING_RATIO,
        in_channels=shapes[0].channels,
        frm_channels=cfg.MODEL.FRM.CHANNELS if cfg.MODEL.FRM.ENABLED else 0,
    )
    return {key: pooler}
