"""The steps of Detectron2's RoI heads, on the padded methods of `FRMROIHeads`."""

from typing import Any

import torch
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.proposal_generator.proposal_utils import add_ground_truth_to_proposals
from detectron2.modeling.roi_heads import CascadeROIHeads
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ...layers.canvas import FeaturePyramid
from ...structures.padded import pad_gt_boxes, pad_tensors, pad_with_flags


class ROIHeadsAdapter(StandardROIHeads):
    """Each step calls the steps that stock's would, so that a subclass can override any of them."""

    _create_proposals_from_boxes = CascadeROIHeads._create_proposals_from_boxes

    @torch.no_grad()
    def label_and_sample_proposals(
        self, proposals: list[Instances], targets: list[Instances]
    ) -> list[Instances]:
        def label_by_eiou(gt_boxes: Tensor, gt_counts: Tensor, boxes: Tensor) -> Tensor:
            pairs = zip(targets, boxes)
            match_boxes = self.eiou_matcher.match_boxes
            return torch.stack([match_boxes(gt.gt_boxes.tensor, rois)[1] for gt, rois in pairs])

        boxes, is_valid = pad_with_flags([rois.proposal_boxes.tensor for rois in proposals])
        end = boxes.shape[1]  # of the proposals, which the jittered boxes follow
        objects = pad_gt_boxes(targets)
        boxes, is_valid = self._select_candidates(boxes, is_valid, objects, label_by_eiou)
        flags = [torch.cat([row[: len(rois)], row[end:]]) for row, rois in zip(is_valid, proposals)]
        if self.jittered_gt_count:
            proposals = add_ground_truth_to_proposals(list(map(Boxes, boxes[:, end:])), proposals)
        candidates = [rois[is_candidate] for rois, is_candidate in zip(proposals, flags)]
        return super().label_and_sample_proposals(candidates, targets)

    def _forward_box(
        self, features: dict[str, Tensor], proposals: list[Instances], *targets: Any
    ) -> Any:
        pyramid = FeaturePyramid(features)
        if self.training:
            boxes = pad_tensors([rois.proposal_boxes.tensor for rois in proposals])
            classes = pad_tensors([rois.gt_classes for rois in proposals], value=-1)
            losses = self._compute_direct_loss(pyramid, boxes, classes)
            return losses | super()._forward_box(features, proposals, *targets)
        if self.direct_classifier or self.test_pass_count > 1 or isinstance(self, CascadeROIHeads):
            return self._run_test_passes(pyramid, proposals)
        return super()._forward_box(features, proposals)

    def _run_test_passes(self, pyramid: FeaturePyramid, proposals: list[Instances]) -> Any:
        """Stock's cascade would bypass the predictor's box voting."""
        levels, sizes = pyramid.get_levels(self.box_in_features), [x.image_size for x in proposals]
        first_boxes, is_valid = pad_with_flags([x.proposal_boxes.tensor for x in proposals])

        def run_pass(stage: Any, boxes: Tensor) -> tuple[Tensor, Tensor]:
            rois = proposals
            if boxes is not first_boxes:
                box_lists = [row[: len(x)] for row, x in zip(boxes, proposals)]
                rois = self._create_proposals_from_boxes(box_lists, sizes)
            if stage.name:
                predictions = self._run_stage(levels, rois, self.get_box_stages().index(stage))
            else:
                pooled = self.box_pooler(levels, [x.proposal_boxes for x in rois])
                predictions = stage.predictor(stage.head(pooled))
            scores = pad_tensors(stage.predictor.predict_probs(predictions, rois))
            return scores, pad_tensors(stage.predictor.predict_boxes(predictions, rois))

        image_sizes = torch.tensor(sizes, device=is_valid.device)
        detections = self._detect_boxes(run_pass, pyramid, first_boxes, is_valid, image_sizes)
        return detections.to_instances(sizes)

    def _forward_mask(self, features: dict[str, Tensor], instances: list[Instances]) -> Any:
        # An object that is labelled with only a box has no mask target.
        with_masks = [x[x.gt_has_mask] if x.has("gt_has_mask") else x for x in instances]
        return super()._forward_mask(features, with_masks)
