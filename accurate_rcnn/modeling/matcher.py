import torch
from detectron2.config import CfgNode
from detectron2.modeling.matcher import Matcher
from torch import Tensor

from ..backends import get_backend
from ..errors import UserError
from ..runtime.capabilities import can_capture_children
from ..structures.padded import pad_tensors


class EIoUMatcher(Matcher):
    """Positives are decided by EIoU and negatives by IoU; the boxes in between are ignored.

    Low-quality matches also use IoU, so that a small object keeps all the anchors that contain it
    and tie in IoU. With power 0 the labels are those of the stock `Matcher`.
    """

    supports_capture = can_capture_children

    def __init__(
        self,
        thresholds: list[float],
        labels: list[int],
        allow_low_quality_matches: bool = False,
        power: float = 1.0,
    ) -> None:
        super().__init__(list(thresholds), list(labels), allow_low_quality_matches)
        self.power = power

    def supports_padding(self) -> bool:
        return True

    def __call__(self, match_quality_matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Stock's interface on an IoU matrix. Raises UserError unless `power` is 0."""
        if self.power:
            raise UserError(
                "EIoUMatcher needs the boxes, and this model gives it only their IoU matrix. Call "
                "`match_boxes(gt_boxes, boxes)`, or use EIoURPN, or FRMROIHeads with "
                "MODEL.EIOU.ROI_MATCH_ON."
            )
        return super().__call__(match_quality_matrix)

    @staticmethod
    def convert(matcher: Matcher) -> "EIoUMatcher":
        """Return `matcher`, or for a stock one the `EIoUMatcher` that gives the same labels."""
        if isinstance(matcher, EIoUMatcher):
            return matcher
        thresholds = matcher.thresholds[1:-1]
        return EIoUMatcher(thresholds, matcher.labels, matcher.allow_low_quality_matches, 0.0)

    @torch.no_grad()
    def label_boxes(self, gt_boxes: Tensor, gt_counts: Tensor, boxes: Tensor) -> Tensor:
        """Label padded boxes, in bounded memory.

        Args:
            gt_boxes: Tensor[N, M, 4], zero in the padding.
            gt_counts: Tensor[N], the number of objects in each image.
            boxes: Tensor[N, B, 4]

        Returns:
            int8 Tensor[N, B]: 1 (positive), 0 (negative) or -1 (ignored).
        """
        overlaps = get_backend(boxes.device).find_overlaps(
            gt_boxes, gt_counts, boxes, self.power, floor=self.thresholds[1]
        )
        is_positive = self._apply_thresholds(overlaps.eiou) == 1
        if self.allow_low_quality_matches:
            is_positive |= overlaps.is_best
        is_negative = self._apply_thresholds(overlaps.iou) == 0
        return torch.where(is_positive, 1, is_negative.to(torch.int8) - 1)

    @torch.no_grad()
    def match_boxes(self, gt_boxes: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Label one image's Tensor[B, 4] `boxes` against its Tensor[M, 4] `gt_boxes`.

        Returns:
            matches: for each positive box the index of its object, and 0 for the others.
            labels: as in `label_boxes`.
        """
        matches = boxes.new_zeros(len(boxes), dtype=torch.long)
        objects = pad_tensors([gt_boxes]), matches.new_full((1,), len(gt_boxes))
        labels = self.label_boxes(*objects, pad_tensors([boxes]))[0, : len(boxes)]
        if len(positives := (labels == 1).nonzero()[:, 0]):
            backend = get_backend(boxes.device)
            matches[positives] = backend.assign_objects(*objects, boxes[None, positives])[0]
        return matches, labels

    def _apply_thresholds(self, quality: Tensor) -> Tensor:
        labels = torch.full_like(quality, self.labels[0], dtype=torch.int8)
        for threshold, label in zip(self.thresholds[1:-1], self.labels[1:]):
            labels.masked_fill_(quality >= threshold, label)
        return labels


def build_anchor_matcher(cfg: CfgNode, settings: CfgNode) -> EIoUMatcher:
    """Return the matcher for `settings`, which is `cfg.MODEL.RPN` or `cfg.MODEL.RETINANET`."""
    eiou = cfg.MODEL.EIOU
    *lower, positive = settings.IOU_THRESHOLDS
    positive = max([*lower, positive + eiou.MATCH_THRESH_SHIFT * eiou.MATCH_ON])
    power = eiou.CENTERNESS_POWER if eiou.MATCH_ON else 0.0
    return EIoUMatcher([*lower, positive], settings.IOU_LABELS, True, power)
