"""The classifier's input: a box's detections and appearance, beside what is usual for its class."""

import math

import numpy as np

from .discriminant import Discriminant
from .evidence import Observations
from .samples import Samples

_SUPPORT_FLOOR = 1e-3
_MAX_LOGIT = 1000  # with one class, the best other class has the logit -inf


class FeatureBuilder:
    """Fits to `labels` what each class, a loose box and a spurious box look like."""

    def __init__(self, labels: Samples, class_count: int) -> None:
        observations, appearances, targets, image_indices, _ = labels
        is_observed = targets == 0
        self.profiles = _compute_class_profiles(observations.select(is_observed), class_count)
        self.classes = Discriminant(
            _flatten(appearances[is_observed, :2]),
            observations.labels[is_observed],
            image_indices[is_observed],
            class_count,
        )
        # A wrong class has the pixels of a right one.
        has_own_box = targets != 1
        box_targets = (targets[has_own_box] - 1).clip(min=0)
        self.boxes = Discriminant(
            _flatten(appearances[has_own_box]), box_targets, image_indices[has_own_box], 3
        )

    def suggest_labels(self, samples: Samples) -> np.ndarray:
        """Return the class, other than its own, that each sample looks most like."""
        return self._compute_class_logits(samples)[1].argmax(1)

    def _compute_class_logits(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """Return [N, 1] for the samples' own classes, and [N, K] with -inf for those."""
        appearances = _flatten(samples.appearances[:, :2])
        logits = self.classes.compute_logits(appearances, samples.image_indices)
        is_own = samples.observations.labels[:, None] == np.arange(logits.shape[1])
        return logits[is_own][:, None], np.where(is_own, -np.inf, logits)

    def build_features(self, samples: Samples) -> np.ndarray:
        """Return [N, F] for the N `samples`."""
        (_, labels, supports, context), appearances, _, image_indices, _ = samples
        own_logits, other_logits = self._compute_class_logits(samples)
        margins = (other_logits.max(1, keepdims=True) - own_logits).clip(min=-_MAX_LOGIT)
        box_logits = self.boxes.compute_logits(_flatten(appearances), image_indices)
        logits = np.hstack([margins, own_logits, box_logits[:, 1:] - box_logits[:, :1]])
        profiles = self.profiles[labels]
        return np.hstack(
            [
                supports,
                np.log(supports + _SUPPORT_FLOOR),
                context,
                profiles,
                np.abs(context[:, :1] - profiles[:, :1]),
                logits,
                np.arcsinh(logits),
            ]
        )


def _flatten(appearances: np.ndarray) -> np.ndarray:
    return appearances.reshape(len(appearances), math.prod(appearances.shape[1:]))


def _compute_class_profiles(labels: Observations, class_count: int) -> np.ndarray:
    """Return [class_count, P]: each class's mean log area, mean supports and log frequency."""
    values = np.column_stack([labels.context[:, 0], labels.supports[:, [0, 3]]])
    counts = np.bincount(labels.labels, minlength=class_count)[:, None] + 1
    sums = np.tile(values.mean(0), (class_count, 1))  # a prior of one average label
    np.add.at(sums, labels.labels, values)
    return np.hstack([sums / counts, np.log(counts)])
