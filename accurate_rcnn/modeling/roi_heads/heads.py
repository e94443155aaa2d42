"""The RoI heads on padded tensors, with one box stage or a cascade of them.

Glossary:
    N: images in the batch
    R: RoI slots of an image
    K: foreground classes
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.roi_heads import CascadeROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import _ScaleGradient
from fvcore.nn.precise_bn import get_bn_modules
from torch import Tensor

from ...backends import get_backend
from ...backends.base import RowFunction, map_valid_rows
from ...layers.canvas import FeaturePyramid
from ...ops.boxes import gather_boxes
from ...ops.jitter import sample_jittered_boxes
from ...ops.labels import sample_labels
from ...runtime.capabilities import can_capture_children, can_run_padded
from ...structures.limits import MODEL_LIMITS, DetectionLimits
from ...structures.padded import (
    GroundTruth,
    PaddedBatch,
    PaddedDetections,
    PaddedProposals,
    TrainingOutputs,
)
from ..backbone.frozen_vit import VIT_FEATURE
from ..matcher import EIoUMatcher
from .base import BaseFRMROIHeads, BoxStage
from .direct_classifier import combine_scores, compute_direct_loss
from .mask_head import compute_mask_loss, predict_mask_logits, resample_masks
from .poolers import PoolFunction, bind_pooler


class LabelledRoIs(NamedTuple):
    boxes: Tensor  # [N, R, 4]
    classes: Tensor  # [N, R], K for the background and -1 in the padding
    gt_indices: Tensor  # [N, R] each RoI's object


@ROI_HEADS_REGISTRY.register()
class FRMROIHeads(BaseFRMROIHeads):
    """The standard heads with `FRMPooler`s and the IoU family of box losses.

    `AccurateRCNN` calls `compute_losses` and `detect`, on padded tensors. `forward` is stock's, and
    `ROIHeadsAdapter` has its steps.
    """

    supports_capture = can_capture_children

    def supports_padding(self) -> bool:
        components: list[Any] = [self.eiou_matcher] if self.eiou_matcher else []
        for stage in self.get_box_stages():
            components += stage.predictor, stage.matcher
        if self.keypoint_on or (self.mask_on and self.mask_pooler is None):
            return False
        return all(map(can_run_padded, components + ([self.mask_head] if self.mask_on else [])))

    def compute_losses(
        self, pyramid: FeaturePyramid, proposals: PaddedProposals, batch: PaddedBatch
    ) -> TrainingOutputs:
        """Sample RoIs from `proposals`, and run the box and mask heads on them.

        Args:
            pyramid: the features of `batch`.
            batch: has the ground truth.

        Returns:
            The heads' scalar losses and statistics, under stock's names.
        """
        ground_truth, stages = batch.get_ground_truth(), self.get_box_stages()
        pool = bind_pooler(self.box_pooler, pyramid, self.box_in_features)
        rois = mask_rois = self._sample_rois(proposals, ground_truth)
        outputs = TrainingOutputs(self._compute_direct_loss(pyramid, rois.boxes, rois.classes), {})
        for index, stage in enumerate(stages):
            boxes, classes, gt_indices = rois
            predictions = self._run_box_stage(stage, pool, boxes, classes >= 0)
            predictions = [prediction.flatten(0, 1) for prediction in predictions]
            targets = gather_boxes(ground_truth.boxes, gt_indices).flatten(0, 1)
            losses, statistics = stage.predictor.compute_losses(
                predictions, boxes.flatten(0, 1), targets, classes.flatten()
            )
            # Stock's names, in which only the first stage's counts have no prefix.
            prefix, suffix = (f"{stage.name}/", f"_{stage.name}") if stage.name else ("", "")
            outputs.losses.update({name + suffix: loss for name, loss in losses.items()})
            outputs.statistics.update({prefix + name: value for name, value in statistics.items()})
            outputs.statistics.update(self._count_samples(classes, prefix if index else ""))

            has_next_stage = index + 1 < len(stages)
            if has_next_stage or (self.train_on_pred_boxes and not stage.name):
                boxes = stage.predictor.refine_boxes(
                    predictions, boxes.flatten(0, 1), classes.flatten()
                ).view_as(boxes)
            if has_next_stage:
                boxes = self.geometry.clip(boxes, batch.image_sizes)
                matcher = EIoUMatcher.convert(stages[index + 1].matcher)
                labels = matcher.label_boxes(ground_truth.boxes, ground_truth.counts, boxes)
                labels = torch.where((classes >= 0) & self.geometry.is_nonempty(boxes), labels, -1)
                rois = self._assign_classes(boxes, labels, ground_truth)
            elif not stage.name:
                mask_rois = rois._replace(boxes=boxes)
        if self.mask_on:
            outputs = outputs.merge(self._compute_mask_loss(pyramid, mask_rois, ground_truth))
        return outputs

    @torch.no_grad()
    def _sample_rois(self, proposals: PaddedProposals, ground_truth: GroundTruth) -> LabelledRoIs:
        """The padded form of `label_and_sample_proposals`. The foreground comes first."""
        objects = ground_truth.boxes, ground_truth.counts
        boxes, is_valid = self._select_candidates(proposals.boxes, proposals.is_valid, objects)
        if self.proposal_append_gt:
            boxes = torch.cat([boxes, ground_truth.boxes], 1)
            is_valid = torch.cat([is_valid, ground_truth.classes >= 0], 1)
        labels = EIoUMatcher.convert(self.proposal_matcher).label_boxes(*objects, boxes)
        indices, labels = sample_labels(
            torch.where(is_valid, labels, -1), self.batch_size_per_image, self.positive_fraction
        )
        return self._assign_classes(gather_boxes(boxes, indices), labels, ground_truth)

    def _select_candidates(
        self,
        boxes: Tensor,
        is_valid: Tensor,
        objects: tuple[Tensor, Tensor],
        label_by_eiou: Callable[..., Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Append the jittered objects to `boxes`, and invalidate the boxes that EIoU ignores.

        Args:
            objects: `gt_boxes` and `gt_counts`.
            label_by_eiou: replaces `eiou_matcher.label_boxes`.
        """
        if self.jittered_gt_count:
            jittered = sample_jittered_boxes(*objects, self.jittered_gt_count)
            boxes = torch.cat([boxes, jittered], 1)
            is_valid = torch.cat([is_valid, self.geometry.is_nonempty(jittered)], 1)
        if self.eiou_matcher is not None:
            labels = (label_by_eiou or self.eiou_matcher.label_boxes)(*objects, boxes)
            is_valid = is_valid & (labels >= 0)
        return boxes, is_valid

    def _assign_classes(
        self, boxes: Tensor, labels: Tensor, ground_truth: GroundTruth
    ) -> LabelledRoIs:
        backend = get_backend(boxes.device)
        gt_indices = backend.assign_objects(ground_truth.boxes, ground_truth.counts, boxes)
        gt_classes = ground_truth.classes.gather(1, gt_indices)
        other_classes = torch.where(labels == 0, self.num_classes, -1)
        classes = torch.where(labels == 1, gt_classes, other_classes)
        return LabelledRoIs(boxes, classes, gt_indices)

    def _count_samples(self, classes: Tensor, prefix: str) -> dict[str, Tensor]:
        total, background = (classes >= 0).sum(), (classes == self.num_classes).sum()
        return {
            f"{prefix}roi_head/num_fg_samples": (total - background) / len(classes),
            f"{prefix}roi_head/num_bg_samples": background / len(classes),
        }

    def _compute_direct_loss(
        self, pyramid: FeaturePyramid, boxes: Tensor, classes: Tensor
    ) -> dict[str, Tensor]:
        if not self.direct_classifier:
            return {}
        logits = self._classify_directly(pyramid, boxes, classes >= 0)
        return compute_direct_loss(logits.flatten(0, 1), classes.flatten())

    def _compute_mask_loss(
        self, pyramid: FeaturePyramid, rois: LabelledRoIs, ground_truth: GroundTruth
    ) -> TrainingOutputs:
        slot_count = max(int(self.batch_size_per_image * self.positive_fraction), 1)
        boxes, classes, gt_indices = (field[:, :slot_count] for field in rois)
        objects = _get_image_indices(classes), gt_indices
        # An object that is labelled with only a box has no mask target.
        is_valid = (classes >= 0) & (classes < self.num_classes) & ground_truth.has_mask[objects]
        logits = self._run_mask_head(pyramid, boxes, classes, is_valid)

        def build_targets(image: Tensor, gt_index: Tensor, boxes: Tensor) -> list[Tensor]:
            masks = ground_truth.masks[image, gt_index]
            gt_boxes = ground_truth.boxes[image, gt_index]
            return [resample_masks(masks, gt_boxes, boxes, logits.shape[2])]

        (targets,) = get_backend(boxes.device).map_rows(build_targets, is_valid, *objects, boxes)
        outputs = compute_mask_loss(logits.flatten(0, 1), targets.flatten(0, 1), is_valid.flatten())
        outputs.losses["loss_mask"] = outputs.losses["loss_mask"] * self.mask_head.loss_weight
        return outputs

    def detect(
        self,
        pyramid: FeaturePyramid,
        proposals: PaddedProposals,
        image_sizes: Tensor,
        limits: DetectionLimits = MODEL_LIMITS,
    ) -> PaddedDetections:
        """Run the box and mask heads on `proposals`. A score is the mean over the passes.

        Args:
            image_sizes: Tensor[N, 2], as (height, width).
            limits: replace the predictor's score threshold and number of detections.

        Returns:
            `TEST.DETECTIONS_PER_IMAGE` slots for each image, with mask probabilities if `mask_on`.
        """
        pool = bind_pooler(self.box_pooler, pyramid, self.box_in_features)
        boxes, _, is_valid = proposals

        def run_pass(stage: BoxStage, rois: Tensor) -> tuple[Tensor, Tensor]:
            predictions = self._run_box_stage(stage, pool, rois, is_valid)
            (logits, deltas), predictor = predictions[:2], stage.predictor
            scores = predictor.weight_by_quality(logits.softmax(2), predictions)
            return scores, self.geometry.decode(deltas, rois, predictor.box2box_transform)

        detections = self._detect_boxes(run_pass, pyramid, boxes, is_valid, image_sizes, limits)
        if not self.mask_on:
            return detections
        boxes, _, classes, is_detected, _ = detections
        logits = self._run_mask_head(pyramid, boxes, classes, is_detected)
        return detections._replace(masks=logits.sigmoid())

    def _detect_boxes(
        self,
        run_pass: Callable[[BoxStage, Tensor], tuple[Tensor, Tensor]],
        pyramid: FeaturePyramid,
        rois: Tensor,
        is_valid: Tensor,
        image_sizes: Tensor,
        limits: DetectionLimits = MODEL_LIMITS,
    ) -> PaddedDetections:
        """Run each stage on the previous one's boxes. Further passes repeat the last stage.

        Args:
            run_pass: maps a stage and its Tensor[N, R, 4] RoIs to their scores and refined boxes.
        """
        stages, boxes, scores = self.get_box_stages(), rois, list[Tensor]()
        for stage in stages + stages[-1:] * (self.test_pass_count - 1):
            boxes = self.geometry.clip(boxes, image_sizes) if scores else boxes
            pass_scores, boxes = run_pass(stage, boxes)
            scores.append(pass_scores)
        means = sum(scores[1:], scores[0]) / len(scores)
        if self.direct_classifier:
            means = combine_scores(means, self._classify_directly(pyramid, rois, is_valid))
        return stage.predictor.select_detections(boxes, means, is_valid, image_sizes, limits)[0]

    def _run_box_stage(
        self, stage: BoxStage, pool: PoolFunction, boxes: Tensor, is_valid: Tensor
    ) -> list[Tensor]:
        def predict(boxes: Tensor, image: Tensor) -> Sequence[Tensor]:
            features = pool(boxes, image)
            if self.training and stage.name:
                features = _ScaleGradient.apply(features, 1 / self.num_cascade_stages)
            return stage.predictor(stage.head(features))

        return self._map_rois(predict, is_valid, boxes)

    def _classify_directly(
        self, pyramid: FeaturePyramid, boxes: Tensor, is_valid: Tensor
    ) -> Tensor:
        sampler, classifier = pyramid.get_sampler([VIT_FEATURE]), self.direct_classifier
        assert classifier is not None
        return self._map_rois(lambda *rois: [classifier(sampler, *rois)], is_valid, boxes)[0]

    def _run_mask_head(
        self, pyramid: FeaturePyramid, boxes: Tensor, classes: Tensor, is_valid: Tensor
    ) -> Tensor:
        pool = bind_pooler(self.mask_pooler, pyramid, self.mask_in_features)

        def predict(boxes: Tensor, image: Tensor, classes: Tensor) -> list[Tensor]:
            return [predict_mask_logits(self.mask_head, pool(boxes, image), classes)]

        return self._map_rois(predict, is_valid, boxes, classes)[0]

    def _map_rois(
        self, function: RowFunction, is_valid: Tensor, boxes: Tensor, *others: Tensor
    ) -> list[Tensor]:
        """`Backend.map_rows` for a `function` of boxes, their image indices and `others`."""
        inputs = boxes, _get_image_indices(is_valid), *others
        if self.training and get_bn_modules(self):  # padding would enter the batch statistics
            return map_valid_rows(function, is_valid, *inputs)
        return get_backend(is_valid.device).map_rows(function, is_valid, *inputs)


@ROI_HEADS_REGISTRY.register()
class FRMCascadeROIHeads(FRMROIHeads, CascadeROIHeads):
    """Cascade R-CNN's heads, whose stages share one `FRMPooler`."""

    supports_capture = can_capture_children
    supports_padding = FRMROIHeads.supports_padding  # declared again, for the cascade's steps

    def get_box_stages(self) -> list[BoxStage]:
        stages = zip(self.box_head, self.box_predictor, self.proposal_matchers)
        return [BoxStage(*components, f"stage{index}") for index, components in enumerate(stages)]


def _get_image_indices(slots: Tensor) -> Tensor:
    """Return the index of the image for each of Tensor[N, R] `slots`."""
    return torch.arange(slots.shape[0], device=slots.device)[:, None].expand_as(slots)
