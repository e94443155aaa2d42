"""The methods of `FastRCNNOutputLayers`, on the padded methods of `AccurateOutputLayers`."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.modeling import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ...structures.padded import pad_tensors, pad_with_flags

# Class logits and box deltas, as in stock; with a quality head, its logits follow.
Predictions = Sequence[Tensor]


class OutputLayersAdapter(FastRCNNOutputLayers):
    """Adds the quality head and box voting to stock's methods, which take two predictions."""

    def losses(self, predictions: Predictions, proposals: list[Instances]) -> dict[str, Tensor]:
        classes = torch.cat([rois.gt_classes for rois in proposals])
        boxes = Boxes.cat([rois.proposal_boxes for rois in proposals])
        # An image without objects has no `gt_boxes`, and no foreground.
        targets = Boxes.cat([r.get_fields().get("gt_boxes", r.proposal_boxes) for r in proposals])
        quality = self._compute_quality_loss(predictions, boxes.tensor, targets.tensor, classes)
        return super().losses(predictions[:2], proposals) | quality

    def inference(self, predictions: Predictions, proposals: list[Instances]) -> Any:
        boxes = pad_tensors(self.predict_boxes(predictions, proposals))
        scores, is_valid = pad_with_flags(self.predict_probs(predictions, proposals))
        sizes = [rois.image_size for rois in proposals]
        image_sizes = torch.tensor(sizes, device=boxes.device)
        detections, indices = self.select_detections(boxes, scores, is_valid, image_sizes)
        results = detections.to_instances(sizes)
        return results, [rois[: len(result)] for rois, result in zip(indices, results)]

    def predict_boxes(self, predictions: Predictions, proposals: list[Instances]) -> Any:
        return super().predict_boxes(predictions[:2], proposals)

    def predict_boxes_for_gt_classes(
        self, predictions: Predictions, proposals: list[Instances]
    ) -> Any:
        return super().predict_boxes_for_gt_classes(predictions[:2], proposals)

    def predict_probs(self, predictions: Predictions, proposals: list[Instances]) -> Any:
        probabilities = torch.cat(super().predict_probs(predictions[:2], proposals))
        return self.weight_by_quality(probabilities, predictions).split(list(map(len, proposals)))
