"""The methods of Detectron2's `RPN`, on the padded methods of `EIoURPN`."""

import torch
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from ...layers.canvas import FeaturePyramid
from ...runtime.capabilities import can_run_padded
from ...structures.padded import pad_gt_boxes, pad_tensors
from ..matcher import EIoUMatcher


class RPNAdapter(RPN):
    """`forward` runs the padded methods, or stock's steps if a subclass overrides one of them."""

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if not can_run_padded(self, is_in_forward=True):
            return super().forward(images, features, gt_instances)
        pyramid, losses = FeaturePyramid(features), {}
        image_sizes = torch.tensor(images.image_sizes, device=images.device)
        # The losses come first: autocast would reuse weights that it had cast without a gradient.
        if self.training:
            objects = pad_gt_boxes(gt_instances or [])
            losses = self.compute_losses(pyramid, image_sizes, *objects).log_statistics()
        return self.propose(pyramid, image_sizes).to_instances(images.image_sizes), losses

    @torch.no_grad()
    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return each image's anchor labels, Tensor[A], and matched objects, Tensor[A, 4]."""
        if not isinstance(self.anchor_matcher, EIoUMatcher):
            return super().label_and_sample_anchors(anchors, gt_instances)
        boxes, all_labels, all_targets = Boxes.cat(anchors).tensor, [], []
        for instances in gt_instances:
            objects, size = instances.gt_boxes.tensor, boxes.new_tensor([instances.image_size])
            matches, labels = self.anchor_matcher.match_boxes(objects, boxes)
            labels = self._ignore_boundary_anchors(labels[None], boxes[None], size)[0]
            all_labels.append(self._subsample_labels(labels))
            all_targets.append(pad_tensors([objects])[0, matches])
        return all_labels, all_targets

    def losses(
        self,
        anchors: list[Boxes],
        pred_objectness_logits: list[Tensor],
        gt_labels: list[Tensor],
        pred_anchor_deltas: list[Tensor],
        gt_boxes: list[Tensor],
    ) -> dict[str, Tensor]:
        return self._sum_losses(
            torch.cat(pred_objectness_logits, 1),
            torch.cat(pred_anchor_deltas, 1),
            Boxes.cat(anchors).tensor.repeat(len(gt_labels), 1),
            torch.cat(gt_boxes),
            torch.stack(gt_labels),
        ).log_statistics()

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[Boxes],
        pred_objectness_logits: list[Tensor],
        pred_anchor_deltas: list[Tensor],
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        boxes = Boxes.cat(anchors).tensor
        sizes = torch.tensor(image_sizes, device=boxes.device)
        return self._select_proposals(
            pred_objectness_logits, pred_anchor_deltas, boxes.__getitem__, sizes
        ).to_instances(image_sizes)
