"""FCOS with optional EIoU assignment of positive points. See `dense` for the glossary."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.modeling.meta_arch.fcos import FCOS, FCOSHead
from torch import Tensor

from ...errors import UserError
from ...ops.eiou import area, centerness_weight, eiou
from ...runtime.capabilities import can_run_padded
from ...structures.padded import GroundTruth
from ..box_loss import BoxLoss
from .dense import Matches, PaddedDenseDetector, Targets, build_dense_backbone, read_head_options

_PAIRS_PER_CHUNK = 2**22


@META_ARCH_REGISTRY.register()
class AccurateFCOS(PaddedDenseDetector, FCOS):
    """`FCOS` on padded tensors.

    Args:
        match_power: if not None, the exponent of the centerness in the EIoU that chooses each
            object's points. Otherwise they are those in stock's square around its centre.
        box_reg_loss_type: one of the IoU family.
    """

    initial_normalizer = 300.0
    center_sampling_radius: float

    @configurable
    def __init__(
        self,
        *,
        match_power: float | None = None,
        box_reg_loss_type: str = "giou",
        aiou_alpha: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.match_power = match_power
        self.box_loss = BoxLoss(box_reg_loss_type, self.box2box_transform, 0.0, aiou_alpha)
        if self.box_loss.box_function is None:
            raise UserError(
                f"MODEL.RETINANET.BBOX_REG_LOSS_TYPE is {box_reg_loss_type!r}; FCOS needs a loss "
                "of the IoU family, such as giou."
            )

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        backbone, eiou = build_dense_backbone(cfg, extends_pyramid=True), cfg.MODEL.EIOU
        return cls.read_dense_options(cfg, backbone) | {
            "head": FCOSHead(**read_head_options(cfg, backbone)),
            "match_power": eiou.CENTERNESS_POWER if eiou.MATCH_ON else None,
            "box_reg_loss_type": cfg.MODEL.RETINANET.BBOX_REG_LOSS_TYPE,
            "aiou_alpha": cfg.MODEL.AIOU_ALPHA,
        }

    def supports_padding(self) -> bool:
        return can_run_padded(self.anchor_generator)

    def _assign_anchors(self, anchors: Tensor, levels: Tensor, objects: GroundTruth) -> Targets:
        points, strides = (anchors[:, :2] + anchors[:, 2:]) / 2, anchors[:, 2] - anchors[:, 0]
        # A level takes the objects whose farthest side is within this range of a point.
        lower = torch.where(levels == 0, 0.0, 4 * strides)
        upper = torch.where(levels == len(self.head_in_features) - 1, math.inf, 8 * strides)
        chunk_size = max(_PAIRS_PER_CHUNK // (len(objects.boxes) * len(anchors)), 1)
        priorities, indices = [], []
        for number, boxes in enumerate(objects.boxes[:, :, None].split(chunk_size, 1)):
            distances = torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], 3)
            farthest = distances.amax(3)
            is_eligible = (distances.amin(3) > 0) & (farthest > lower) & (farthest < upper)
            priority, index = self._rank_points(boxes, points, strides, is_eligible).max(1)
            priorities.append(priority)
            indices.append(index + number * chunk_size)
        priority, chunk = torch.stack(priorities).max(0, keepdim=True)
        return Targets((priority[0] > 0).to(torch.int8), torch.stack(indices).gather(0, chunk)[0])

    def _rank_points(
        self, boxes: Tensor, points: Tensor, strides: Tensor, is_eligible: Tensor
    ) -> Tensor:
        """Return Tensor[N, M, A]. A point goes to the object of highest value, unless that is 0.

        Args:
            boxes: Tensor[N, M, 1, 4]
            points, strides: Tensor[A, 2] and Tensor[A].
            is_eligible: Tensor[N, M, A], whether a point is inside an object and on its level.
        """
        shifts = points - (boxes[..., :2] + boxes[..., 2:]) / 2
        if self.match_power is None:
            is_central = shifts.abs().amax(3) < self.center_sampling_radius * strides
            return (is_eligible & is_central) * (1e8 - area(boxes))  # rounds as stock does
        # A point has no box, so its EIoU is that of the object's box centred on the point.
        quality = eiou(boxes, boxes + shifts.repeat(1, 1, 1, 2), self.match_power) * is_eligible
        # The number of points in stock's centre-sampling square.
        point_count = min(round((2 * self.center_sampling_radius) ** 2), len(points))
        return quality * (quality >= quality.topk(point_count).values[..., -1:])

    def _sum_losses(
        self, class_loss: Tensor, predictions: Sequence[Tensor], matches: Matches
    ) -> dict[str, Tensor]:
        (deltas, centerness_logits), (anchors, gt_boxes, is_positive) = predictions, matches
        # A target without area would make the gradient NaN, even under a weight of 0.
        gt_boxes = torch.where(is_positive[:, None], gt_boxes, anchors)
        boxes, weights = self.box2box_transform.apply_deltas(deltas, anchors), is_positive.float()
        centerness = centerness_weight(gt_boxes, anchors, 1.0)
        return {
            "loss_fcos_cls": class_loss,
            "loss_fcos_loc": (self.box_loss.box_function(boxes, gt_boxes) * weights).sum(),
            "loss_fcos_ctr": F.binary_cross_entropy_with_logits(
                centerness_logits[:, 0], centerness, weights, reduction="sum"
            ),
        }

    def _compute_scores(self, logits: Tensor, *predictions: Tensor) -> Tensor:
        return (logits.sigmoid() * predictions[1].sigmoid()).sqrt()
