"""Matching of detections to objects at IoU 0.5, and their ranking over a data set.

An outcome is 1 (true positive), 0 (false positive) or -1 (matched to an ignored object).
"""

from typing import NamedTuple

import numpy as np

from .detections import Detections, GroundTruthArrays, compute_overlaps

IOU_THRESHOLD = 0.5


class Match(NamedTuple):
    outcomes: np.ndarray  # [detections]
    detection_indices: np.ndarray  # [objects] the index of the matched detection, or -1


def match_detections(detections: Detections, ground_truth: GroundTruthArrays) -> Match:
    """Match one image's `detections` to its `ground_truth` greedily, as COCO does.

    Removing the lowest-scoring detections does not change the outcomes of the others.
    """
    outcomes = np.zeros(len(detections), int)
    detection_indices = np.full(len(ground_truth.labels), -1)
    is_same_class = detections.labels[:, None] == ground_truth.labels
    ious = compute_overlaps(detections, ground_truth) * is_same_class
    is_overlapping = ious >= IOU_THRESHOLD
    for index in np.flatnonzero(is_overlapping.any(1)):
        is_available = is_overlapping[index] & ~ground_truth.ignored & (detection_indices < 0)
        if is_available.any():
            outcomes[index], detection_indices[(ious[index] * is_available).argmax()] = 1, index
        elif (is_overlapping[index] & ground_truth.ignored).any():
            outcomes[index] = -1
    return Match(outcomes, detection_indices)


class Ranking(NamedTuple):
    """A data set's detections whose outcome is not -1, by descending score."""

    scores: np.ndarray
    labels: np.ndarray
    is_true_positive: np.ndarray
    object_counts: np.ndarray  # [classes] the number of objects that are not ignored

    def compute_curve(self, label: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the recall and precision after each detection of `label`, or of all classes."""
        selection = slice(None) if label is None else self.labels == label
        object_count = self.object_counts.sum() if label is None else self.object_counts[label]
        true_positive_counts = self.is_true_positive[selection].cumsum()
        detection_counts = np.arange(1, len(true_positive_counts) + 1)
        return true_positive_counts / max(object_count, 1), true_positive_counts / detection_counts


def rank_detections(
    ground_truths: list[GroundTruthArrays],
    detections: list[Detections],
    outcomes: list[np.ndarray],
    class_count: int,
) -> Ranking:
    """Merge the detections of all images into one ranking.

    Args:
        ground_truths, detections: one element for each image.
        outcomes: for each image, the [detections] outcomes of its matching.
        class_count: the length of the ranking's `object_counts`.

    Returns:
        The detections whose outcome is not -1, by descending score.
    """
    scores = np.concatenate([image_detections.scores for image_detections in detections])
    labels = np.concatenate([image_detections.labels for image_detections in detections])
    all_outcomes = np.concatenate(outcomes)
    order = np.argsort(-scores, kind="stable")
    order = order[all_outcomes[order] >= 0]
    gt_labels = np.concatenate([x.labels[~x.ignored] for x in ground_truths])
    object_counts = np.bincount(gt_labels, minlength=class_count)
    return Ranking(scores[order], labels[order], all_outcomes[order] == 1, object_counts)
