"""Features that measure how well a model's detections support one image's labels.

Glossary:
    D: detections
    N: boxes that are described
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import nms

from ..evaluation.detections import Detections, GroundTruthArrays, compute_ious
from ..evaluation.matching import IOU_THRESHOLD

# The support of a box is the maximum of score * IoU ** power. A high power measures the fit.
_IOU_POWERS = 0.5, 2, 4, 8
_MIN_OBJECT_SCORE = 0.1
_BORDER_FRACTION = 0.01


class Observations(NamedTuple):
    """The evidence about N boxes."""

    boxes: np.ndarray  # [N, 4]
    labels: np.ndarray  # [N]
    supports: np.ndarray  # [N, S] by detections of the box's class, and then of other classes
    context: np.ndarray  # [N, C] the log of the area, and the relation to the other labels

    @classmethod
    def concatenate(cls, observations: Sequence["Observations"]) -> "Observations":
        return cls(*map(np.concatenate, zip(*observations)))

    def select(self, selection: np.ndarray) -> "Observations":
        return Observations(*(field[selection] for field in self))


class ImageEvidence:
    """One image's labels and detections. Crowds are not audited, and hide what is inside them."""

    def __init__(
        self, ground_truth: GroundTruthArrays, detections: Detections, size: tuple[int, int]
    ) -> None:
        """`size` is the image's (width, height)."""
        self.size, is_crowd = np.array(size), ground_truth.crowd
        self.boxes, self.labels = ground_truth.boxes[~is_crowd], ground_truth.labels[~is_crowd]
        self._crowd_boxes = ground_truth.boxes[is_crowd]
        self._detections = detections
        ious = np.pad(compute_ious(self._detections.boxes, self.boxes), ((0, 0), (0, 2)))
        self._nearest_indices = ious.argmax(1)
        self._second_ious, self._nearest_ious = np.sort(ious, 1)[:, -2:].T

    def observe_boxes(
        self, boxes: np.ndarray, labels: np.ndarray, replaced_indices: np.ndarray
    ) -> Observations:
        """Describe each of `boxes` as if it were a label.

        Args:
            boxes, labels: [N, 4] and [N].
            replaced_indices: [N], the index of the label that each box replaces, or -1.
        """
        ious, detections = self._compute_unclaimed_ious(boxes, replaced_indices), self._detections
        is_same_class = labels[:, None] == detections.labels
        supports = [
            (detections.scores * is_selected * ious**power).max(1, initial=0)
            for is_selected in (is_same_class, ~is_same_class)
            for power in _IOU_POWERS
        ]
        is_other = replaced_indices[:, None] != np.arange(len(self.boxes))
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1).clip(min=1)
        margins = np.hstack([boxes[:, :2], self.size - boxes[:, 2:]]) / self.size.min()
        context = [
            np.log(areas / self.size.prod()),
            (compute_ious(boxes, self.boxes) * is_other).max(1, initial=0),
            (compute_ious(boxes, self.boxes, is_crowd=True) * is_other).max(1, initial=0),
            margins.min(1) < _BORDER_FRACTION,  # truncated objects are often left unlabelled
        ]
        return Observations(boxes, labels, np.stack(supports, 1), np.stack(context, 1))

    def observe_objects(self) -> tuple[Observations, np.ndarray]:
        """Describe each distinct detected object as if it had no label.

        Returns:
            The observations, and bool [N]: whether each object has a label, of any class.
        """
        objects = self._detections[self._detections.scores >= _MIN_OBJECT_SCORE]
        tensors = map(torch.from_numpy, (objects.boxes, objects.scores))
        objects = objects[nms(*tensors, IOU_THRESHOLD).numpy()]
        objects = objects[compute_ious(objects.boxes, self._crowd_boxes, True).sum(1) < 0.5]
        label_indices, is_distinct = np.full(len(objects), -1), np.ones(len(objects), bool)
        for index, ious in enumerate(compute_ious(objects.boxes, self.boxes)):
            if ious.max(initial=0) >= IOU_THRESHOLD:
                is_distinct[index] = ious.argmax() not in label_indices
                label_indices[index] = ious.argmax()
        objects, label_indices = objects[is_distinct], label_indices[is_distinct]
        observations = self.observe_boxes(objects.boxes, objects.labels, label_indices)
        # An omission is likelier to be a mistake where the image's other objects are labelled.
        weights, is_labelled = objects.scores**2, label_indices >= 0
        labelled_weights, all_weights = (
            x.sum() - x + 0.1 for x in (weights * is_labelled, weights)
        )
        context = np.column_stack([observations.context, labelled_weights / all_weights])
        return observations._replace(context=context), is_labelled

    def suggest_corrections(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each label's best-supported box, and other class. The default is its own."""
        detections = self._detections
        if not len(detections):
            return self.boxes, self.labels
        ious = self._compute_unclaimed_ious(self.boxes, np.arange(len(self.boxes)))
        supports = detections.scores * ious
        is_same_class = self.labels[:, None] == detections.labels
        own, other = supports * is_same_class, supports * ~is_same_class
        return (
            np.where(own.any(1, keepdims=True), detections.boxes[own.argmax(1)], self.boxes),
            np.where(other.any(1), detections.labels[other.argmax(1)], self.labels),
        )

    def _compute_unclaimed_ious(
        self, boxes: np.ndarray, replaced_indices: np.ndarray
    ) -> np.ndarray:
        """Return the [N, D] IoU, with 0 for a detection that matches another label better."""
        ious = compute_ious(boxes, self._detections.boxes)
        is_nearest = replaced_indices[:, None] == self._nearest_indices
        rival_ious = np.where(is_nearest, self._second_ious, self._nearest_ious)
        return ious * (rival_ious <= np.maximum(ious, IOU_THRESHOLD))
