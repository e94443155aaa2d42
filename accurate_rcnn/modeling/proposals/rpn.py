"""The region proposal network, with EIoU matching and EIoU NMS.

Glossary:
    N: images in the batch
    M: ground-truth slots of an image
    A: anchors of an image, over all levels
    S: anchors sampled for an image's loss
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from torch import Tensor

from ...backends import get_backend
from ...backends.sampler import build_integers
from ...layers.canvas import FeaturePyramid
from ...ops.boxes import gather_boxes
from ...ops.geometry import AXIS_ALIGNED
from ...ops.labels import sample_labels
from ...runtime.capabilities import can_capture_children, can_run_padded
from ...runtime.fusion import fuse_children
from ...structures.limits import MODEL_LIMITS, DetectionLimits
from ...structures.padded import PaddedProposals, TrainingOutputs
from ..adapters.rpn import RPNAdapter
from ..box_loss import BoxLoss
from ..matcher import EIoUMatcher, build_anchor_matcher
from .anchors import AnchorGrid
from .rpn_head import is_standard_head, predict_all_anchors, predict_sampled_anchors


@PROPOSAL_GENERATOR_REGISTRY.register()
class EIoURPN(RPNAdapter):
    """An RPN whose `compute_losses` and `propose` work on padded tensors.

    Args:
        nms_power: the exponent of the centerness in the NMS's EIoU. 0 compares by IoU.
        aiou_alpha: the weight of the aspect term in the "aiou" loss.
    """

    geometry = AXIS_ALIGNED
    supports_capture = can_capture_children

    @configurable
    def __init__(self, *, nms_power: float = 1.0, aiou_alpha: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.nms_power = nms_power
        self.box_loss = BoxLoss(
            self.box_reg_loss_type, self.box2box_transform, self.smooth_l1_beta, aiou_alpha
        )
        fuse_children(self.rpn_head)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        eiou, rpn = cfg.MODEL.EIOU, cfg.MODEL.RPN
        return super().from_config(cfg, input_shape) | {
            "anchor_matcher": build_anchor_matcher(cfg, rpn),
            "nms_thresh": rpn.NMS_THRESH + eiou.NMS_THRESH_SHIFT * eiou.NMS_ON,
            "nms_power": eiou.CENTERNESS_POWER if eiou.NMS_ON else 0.0,
            "aiou_alpha": cfg.MODEL.AIOU_ALPHA,
        }

    def supports_padding(self) -> bool:
        return can_run_padded(self.anchor_generator) and can_run_padded(self.anchor_matcher)

    def compute_losses(
        self, pyramid: FeaturePyramid, image_sizes: Tensor, gt_boxes: Tensor, gt_counts: Tensor
    ) -> TrainingOutputs:
        """Label and sample the anchors, and compute the RPN's losses on the sample.

        Args:
            image_sizes: Tensor[N, 2]
            gt_boxes: Tensor[N, M, 4], zero in the padding.
            gt_counts: Tensor[N], the number of objects in each image.

        Returns:
            The scalars "loss_rpn_cls" and "loss_rpn_loc", and the mean anchor counts.
        """
        levels = pyramid.get_levels(self.in_features)
        grid = AnchorGrid(self.anchor_generator, levels)
        labels = self._label_anchors(grid, pyramid, image_sizes, gt_boxes, gt_counts)
        indices, labels = sample_labels(labels, self.batch_size_per_image, self.positive_fraction)
        positions = grid.locate(indices)
        anchors = grid.compute_boxes(positions)
        gt_indices = get_backend(anchors.device).assign_objects(gt_boxes, gt_counts, anchors)

        if is_standard_head(self.rpn_head):
            sampler = pyramid.get_sampler(self.in_features)
            logits, deltas = predict_sampled_anchors(self.rpn_head, sampler, positions)
        else:  # another head's receptive field is unknown
            logits, deltas = (torch.cat(x, 1) for x in predict_all_anchors(self.rpn_head, levels))
            logits, deltas = logits.gather(1, indices), gather_boxes(deltas, indices)
        return self._sum_losses(logits, deltas, anchors, gather_boxes(gt_boxes, gt_indices), labels)

    def _label_anchors(
        self,
        grid: AnchorGrid,
        pyramid: FeaturePyramid,
        image_sizes: Tensor,
        gt_boxes: Tensor,
        gt_counts: Tensor,
    ) -> Tensor:
        """Return Tensor[N, A], which is -1 for anchors in the margin."""
        positions = grid.locate(torch.arange(grid.anchor_count, device=gt_boxes.device))
        anchors = grid.compute_boxes(positions).expand(len(gt_boxes), -1, -1)
        matcher = EIoUMatcher.convert(self.anchor_matcher)
        if (extents := pyramid.compute_extents(self.in_features)) is None:
            labels = matcher.label_boxes(gt_boxes, gt_counts, anchors)
        else:
            heights, widths = extents.permute(2, 1, 0)[:, :, positions.level]
            exists = (positions.row < heights) & (positions.column < widths)
            labels = matcher.label_boxes(gt_boxes, gt_counts, anchors * exists[..., None])
            labels = labels.masked_fill(~exists, -1)
        return self._ignore_boundary_anchors(labels, anchors, image_sizes)

    def _ignore_boundary_anchors(self, labels: Tensor, anchors: Tensor, sizes: Tensor) -> Tensor:
        """Set Tensor[N, A] `labels` to -1 for anchors too far outside Tensor[N, 2] `sizes`."""
        if (distance := self.anchor_boundary_thresh) < 0:
            return labels
        limits = sizes.flip(1)[:, None] + distance
        is_inside = ((anchors[..., :2] >= -distance) & (anchors[..., 2:] < limits)).all(2)
        return labels.masked_fill(~is_inside, -1)

    def _sum_losses(
        self, logits: Tensor, deltas: Tensor, anchors: Tensor, targets: Tensor, labels: Tensor
    ) -> TrainingOutputs:
        """`labels` is Tensor[N, S]. Each other argument has one value or box per label."""
        image_count, labels = len(labels), labels.flatten()
        deltas, anchors, targets = (boxes.flatten(0, -2) for boxes in (deltas, anchors, targets))
        is_positive, weights = labels == 1, (labels >= 0).float()
        sums = {
            "loss_rpn_cls": F.binary_cross_entropy_with_logits(
                logits.flatten().float(), is_positive.float(), weights, reduction="sum"
            ),
            "loss_rpn_loc": self.box_loss(deltas, anchors, targets, is_positive),
        }
        scale = 1 / (self.batch_size_per_image * image_count)
        return TrainingOutputs(
            {name: loss * (scale * self.loss_weight.get(name, 1.0)) for name, loss in sums.items()},
            {
                "rpn/num_pos_anchors": is_positive.sum() / image_count,
                "rpn/num_neg_anchors": (labels == 0).sum() / image_count,
            },
        )

    @torch.no_grad()
    def propose(
        self, pyramid: FeaturePyramid, image_sizes: Tensor, limits: DetectionLimits = MODEL_LIMITS
    ) -> PaddedProposals:
        """Predict proposals on `pyramid`.

        Args:
            image_sizes: Tensor[N, 2], as (height, width).
            limits: a higher `detection_count` raises the number of proposals.

        Returns:
            `POST_NMS_TOPK` slots for each image.
        """
        levels = pyramid.get_levels(self.in_features)
        logits, deltas = predict_all_anchors(self.rpn_head, levels)
        if pyramid.canvases is not None:
            for index, (name, level) in enumerate(zip(self.in_features, levels)):
                exists = pyramid.canvases[name].compute_mask(level).view(len(level), -1, 1)
                by_cell = logits[index].unflatten(1, (exists.shape[1], -1))
                logits[index] = torch.where(exists, by_cell, -math.inf).flatten(1)
        grid = AnchorGrid(self.anchor_generator, levels)
        return self._select_proposals(
            logits, deltas, lambda x: grid.compute_boxes(grid.locate(x)), image_sizes, limits
        )

    def _select_proposals(
        self,
        logits: list[Tensor],
        deltas: list[Tensor],
        get_anchors: Callable[[Tensor], Tensor],
        image_sizes: Tensor,
        limits: DetectionLimits = MODEL_LIMITS,
    ) -> PaddedProposals:
        """As stock, with NMS by EIoU. Only each level's best anchors are decoded."""
        limit = limits.get_proposal_count(self.pre_nms_topk[self.training])
        kept_count = limits.get_proposal_count(self.post_nms_topk[self.training])
        counts = [level.shape[1] for level in logits]
        # One top-k over levels of a common length launches a fifth of the kernels.
        length = max(counts) + limit
        padded = [F.pad(x, (0, length - x.shape[1]), value=-math.inf) for x in logits]
        scores, indices = torch.stack(padded, 1).topk(limit)
        starts = build_integers([0, *counts[:-1]], scores.device).cumsum(0)
        scores = scores.float()
        indices = torch.where(scores > -math.inf, indices + starts[:, None], 0).flatten(1)

        geometry, selected = self.geometry, gather_boxes(torch.cat(deltas, 1), indices)
        boxes = geometry.decode(selected, get_anchors(indices), self.box2box_transform)
        boxes = boxes.view(-1, len(logits), limit, geometry.coordinate_count)
        is_finite = (boxes.sum(3) + scores).isfinite()
        boxes = geometry.clip(boxes, image_sizes)
        is_candidate = is_finite & geometry.is_nonempty(boxes, self.min_box_size)
        scores = torch.where(is_candidate, scores, -math.inf)
        kept, is_valid = get_backend(boxes.device).select_by_nms(
            boxes, scores, self.nms_thresh, self.nms_power, kept_count
        )
        boxes = torch.where(is_valid[..., None], gather_boxes(boxes.flatten(1, 2), kept), 0.0)
        return PaddedProposals(boxes, scores.flatten(1).gather(1, kept), is_valid)
