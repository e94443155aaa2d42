"""The box predictor.

Glossary:
    N: images in the batch
    R: RoI slots of an image
    B: RoIs over all images
    K: foreground classes. A RoI's class is K for the background, and -1 in the padding.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...backends import get_backend
from ...ops.boxes import gather_boxes
from ...ops.geometry import AXIS_ALIGNED
from ...ops.voting import vote_boxes
from ...runtime.capabilities import can_capture_children
from ...structures.limits import MODEL_LIMITS, DetectionLimits
from ...structures.padded import PaddedDetections, TrainingOutputs
from ..adapters.fast_rcnn import OutputLayersAdapter, Predictions
from ..box_loss import BoxLoss


class AccurateOutputLayers(OutputLayersAdapter):
    """The stock predictor in fp32, with the IoU family of losses, a quality head and box voting."""

    geometry = AXIS_ALIGNED
    supports_capture = can_capture_children

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        aiou_alpha: float = 0.1,
        quality_on: bool = False,
        vote_threshold: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        self.box_loss = BoxLoss(
            self.box_reg_loss_type, self.box2box_transform, self.smooth_l1_beta, aiou_alpha
        )
        self.vote_threshold = vote_threshold
        self.quality = nn.Linear(self.cls_score.in_features, 1) if quality_on else None
        for parameter in self.quality.parameters() if self.quality else ():
            nn.init.zeros_(parameter)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "aiou_alpha": cfg.MODEL.AIOU_ALPHA,
            "quality_on": cfg.MODEL.ROI_BOX_HEAD.QUALITY_ON,
            "vote_threshold": cfg.MODEL.ROI_HEADS.VOTE_THRESH_TEST,
        }

    def forward(self, x: Tensor) -> Predictions:
        # Half-precision logits tie, and ties reorder the detections.
        with torch.autocast(x.device.type, enabled=False):
            x = x.float().flatten(1)
            stock = super().forward(x)
            return (*stock, self.quality(x)[:, 0]) if self.quality else stock

    def supports_padding(self) -> bool:
        return not getattr(self, "use_sigmoid_ce", False)  # only on Detectron2's main branch

    def compute_losses(
        self, predictions: Predictions, boxes: Tensor, targets: Tensor, classes: Tensor
    ) -> TrainingOutputs:
        """Return the losses, each a mean over the RoIs that are not padding.

        Args:
            predictions: the outputs of `forward` for B RoIs.
            boxes, targets: Tensor[B, 4], the RoIs and their objects.
            classes: Tensor[B]
        """
        logits, deltas = predictions[:2]
        roi_count = (classes >= 0).sum().clamp(min=1)
        class_loss = F.cross_entropy(logits, classes, ignore_index=-1, reduction="sum")
        losses = {
            "loss_cls": class_loss / roi_count,
            "loss_box_reg": self.box_reg_loss(boxes, targets, deltas, classes),
        }
        losses = {name: loss * self.loss_weight.get(name, 1.0) for name, loss in losses.items()}
        losses |= self._compute_quality_loss(predictions, boxes, targets, classes)

        predicted, is_foreground = logits.argmax(1), self._is_foreground(classes)
        is_correct, is_missed = predicted == classes, predicted == self.num_classes
        foreground_count = is_foreground.sum().clamp(min=1)
        statistics = {
            "fast_rcnn/cls_accuracy": is_correct.sum() / roi_count,
            "fast_rcnn/fg_cls_accuracy": (is_correct & is_foreground).sum() / foreground_count,
            "fast_rcnn/false_negative": (is_missed & is_foreground).sum() / foreground_count,
        }
        return TrainingOutputs(losses, statistics)

    def box_reg_loss(
        self, proposal_boxes: Tensor, gt_boxes: Tensor, pred_deltas: Tensor, gt_classes: Tensor
    ) -> Tensor:
        """Summed over the foreground and divided by the number of all RoIs, as in stock."""
        deltas = self._select_class(pred_deltas, gt_classes)
        loss = self.box_loss(deltas, proposal_boxes, gt_boxes, self._is_foreground(gt_classes))
        return loss / (gt_classes >= 0).sum().clamp(min=1)

    def _compute_quality_loss(
        self, predictions: Predictions, boxes: Tensor, targets: Tensor, classes: Tensor
    ) -> dict[str, Tensor]:
        """The target runs from 0 to 1 as the predicted box's IoU runs from 0.5 to 1."""
        if not self.quality:
            return {}
        is_foreground = self._is_foreground(classes)
        overlap = self.geometry.compute_iou(targets, self.refine_boxes(predictions, boxes, classes))
        expected = torch.where(is_foreground, (2 * overlap - 1).clamp(min=0), 0.0)
        loss = F.binary_cross_entropy_with_logits(
            predictions[2], expected, is_foreground.float(), reduction="sum"
        )
        return {"loss_quality": loss / (classes >= 0).sum().clamp(min=1)}

    def _select_class(self, deltas: Tensor, classes: Tensor) -> Tensor:
        """Tensor[B, K * 4] or Tensor[B, 4] -> Tensor[B, 4]"""
        per_class = deltas.unflatten(1, (-1, self.geometry.coordinate_count))
        return gather_boxes(per_class, classes.clamp(0, per_class.shape[1] - 1)[:, None])[:, 0]

    def _is_foreground(self, classes: Tensor) -> Tensor:
        return (classes >= 0) & (classes < self.num_classes)

    @torch.no_grad()
    def refine_boxes(self, predictions: Predictions, boxes: Tensor, classes: Tensor) -> Tensor:
        """Return Tensor[B, 4], the predicted box of each RoI for its class in `classes`."""
        deltas = self._select_class(predictions[1], classes)
        return self.geometry.decode(deltas, boxes, self.box2box_transform)

    def weight_by_quality(self, probabilities: Tensor, predictions: Predictions) -> Tensor:
        """Return the scores for Tensor[..., K + 1] `probabilities`."""
        if not self.quality:
            return probabilities
        return probabilities * predictions[2].sigmoid().sqrt()[..., None]

    def select_detections(
        self,
        boxes: Tensor,
        scores: Tensor,
        is_valid: Tensor,
        image_sizes: Tensor,
        limits: DetectionLimits = MODEL_LIMITS,
    ) -> tuple[PaddedDetections, Tensor]:
        """Apply the score threshold, NMS within each class, the limit and box voting.

        Args:
            boxes: Tensor[N, R, K * 4], or Tensor[N, R, 4] if the classes share them.
            scores: Tensor[N, R, K + 1]
            is_valid: Tensor[N, R]
            image_sizes: Tensor[N, 2]

        Returns:
            The detections, and Tensor[N, D], the index of each one's RoI.
        """
        roi_count, class_count = scores.shape[1], self.num_classes
        is_valid = is_valid & (boxes.sum(2) + scores.sum(2)).isfinite()
        scores = torch.where(is_valid[..., None], scores[..., :-1], -math.inf).transpose(1, 2)
        boxes = boxes.reshape(boxes.shape[0], roi_count, -1, self.geometry.coordinate_count)
        boxes = self.geometry.clip(boxes, image_sizes)
        boxes = boxes.transpose(1, 2).expand(-1, class_count, -1, -1)
        limit = limits.detection_count or self.test_topk_per_image
        threshold = limits.get_score_threshold(self.test_score_thresh)
        kept, is_kept = get_backend(boxes.device).select_by_nms(
            boxes,
            torch.where(scores > threshold, scores, -math.inf),
            self.test_nms_thresh,
            0.0,
            limit if limit >= 0 else class_count * roi_count,
        )
        classes, rois = kept // roi_count, kept % roi_count
        slots = torch.arange(len(kept), device=kept.device)[:, None], classes, rois
        kept_boxes, kept_scores = boxes[slots], torch.where(is_kept, scores[slots], 0.0)
        if self.vote_threshold:
            voter_scores = scores.clamp(min=0)
            kept_boxes = vote_boxes(kept_boxes, classes, boxes, voter_scores, self.vote_threshold)
        kept_boxes = torch.where(is_kept[..., None], kept_boxes, 0.0)
        return PaddedDetections(kept_boxes, kept_scores, classes, is_kept), rois
