"""Feature vectors for the audit's classifier of label errors.

A box's features are its support from detections, its context, the mean statistics of its class,
and the logits of two linear discriminants on its ViT embedding.
"""

import math

import numpy as np

from .discriminant import Discriminant
from .evidence import Observations
from .samples import Samples

_SUPPORT_FLOOR = 1e-3
_MAX_LOGIT = 1000  # with one class, the best other class has the logit -inf


class FeatureBuilder:
    """Fits the class statistics and the discriminants that the features need.

    Args:
        labels: the data's own labels, with target 0, and the simulated errors: 1 for a wrong
            class, 2 for a loose box and 3 for a spurious box.
        class_count: K, the number of classes.
    """

    def __init__(self, labels: Samples, class_count: int) -> None:
        observations, appearances, targets, image_indices, _ = labels
        is_original = targets == 0
        self.class_means = _compute_class_means(observations.select(is_original), class_count)
        # Predicts the class from the crop's class token and its central tokens.
        self.class_discriminant = Discriminant(
            _flatten(appearances[is_original, :2]),
            observations.labels[is_original],
            image_indices[is_original],
            class_count,
        )
        # Predicts whether a box is original, loose or spurious. Wrong-class samples are excluded:
        # their boxes are unchanged.
        is_used = targets != 1
        box_targets = (targets[is_used] - 1).clip(min=0)
        self.box_discriminant = Discriminant(
            _flatten(appearances[is_used]), box_targets, image_indices[is_used], 3
        )

    def suggest_labels(self, samples: Samples) -> np.ndarray:
        """Return [N]: each sample's class with the highest logit, apart from its labelled class."""
        return self._compute_class_logits(samples)[1].argmax(1)

    def _compute_class_logits(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """Return the labelled classes' logits [N, 1], and all logits [N, K] with those at -inf."""
        appearances = _flatten(samples.appearances[:, :2])
        logits = self.class_discriminant.compute_logits(appearances, samples.image_indices)
        is_own = samples.observations.labels[:, None] == np.arange(logits.shape[1])
        return logits[is_own][:, None], np.where(is_own, -np.inf, logits)

    def build_features(self, samples: Samples) -> np.ndarray:
        """Return the feature vectors [N, F] of the N `samples`."""
        (_, labels, supports, context), appearances, _, image_indices, _ = samples
        own_logits, other_logits = self._compute_class_logits(samples)
        margins = (other_logits.max(1, keepdims=True) - own_logits).clip(min=-_MAX_LOGIT)
        box_logits = self.box_discriminant.compute_logits(_flatten(appearances), image_indices)
        logits = np.hstack([margins, own_logits, box_logits[:, 1:] - box_logits[:, :1]])
        class_means = self.class_means[labels]
        return np.hstack(
            [
                supports,
                np.log(supports + _SUPPORT_FLOOR),
                context,
                class_means,
                np.abs(context[:, :1] - class_means[:, :1]),  # the log area's deviation
                logits,
                np.arcsinh(logits),
            ]
        )


def _flatten(appearances: np.ndarray) -> np.ndarray:
    return appearances.reshape(len(appearances), math.prod(appearances.shape[1:]))


def _compute_class_means(labels: Observations, class_count: int) -> np.ndarray:
    """Return [class_count, 4]: each class's mean log area, mean supports and log frequency."""
    values = np.column_stack([labels.context[:, 0], labels.supports[:, [0, 3]]])
    counts = np.bincount(labels.labels, minlength=class_count)[:, None] + 1
    sums = np.tile(values.mean(0), (class_count, 1))  # smoothing: each class has one average label
    np.add.at(sums, labels.labels, values)
    return np.hstack([sums / counts, np.log(counts)])
