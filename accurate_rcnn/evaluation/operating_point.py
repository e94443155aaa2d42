"""The score threshold with the best F1, and the classification of the errors at a threshold."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ..errors import UserError
from .detections import Detections, GroundTruthArrays, compute_overlaps
from .matching import IOU_THRESHOLD, Match, Ranking

DEFAULT_THRESHOLD = 0.5
ERROR_TYPES = ("class", "location", "duplicate", "background", "missed")
# In a confusion pair: no object, or no detection.
NO_LABEL = -1
_MIN_LOCATION_IOU = 0.1


def find_best_threshold(ranking: Ranking) -> dict[str, float]:
    """Find the score threshold that maximises the F1 of `ranking` over all classes.

    Returns:
        "threshold", and its "precision", "recall" and "F1" in percent.
    """
    candidates = np.arange(5, 100) / 100
    if len(ranking.scores) and (ranking.scores[0] > 1 or ranking.scores[0] < candidates[0]):
        candidates = np.unique(ranking.scores)  # another detector's scale
    if not ranking.is_true_positive.any():
        candidates = np.array([DEFAULT_THRESHOLD])
    return select_threshold(ranking, candidates)


def select_threshold(ranking: Ranking, candidates: np.ndarray) -> dict[str, float]:
    """`find_best_threshold` among the ascending thresholds `candidates`."""
    detection_counts = np.searchsorted(-ranking.scores, -candidates, side="right")
    true_positives = np.append(0, ranking.is_true_positive.cumsum())[detection_counts]
    object_count = max(ranking.object_counts.sum(), 1)
    f1 = 2 * true_positives / (detection_counts + object_count)
    # The middle of a plateau is least sensitive to a shift of the scores.
    plateau = np.flatnonzero(f1 == f1.max())
    best = plateau[len(plateau) // 2]
    return {
        "threshold": float(candidates[best]),
        "precision": float(100 * true_positives[best] / max(detection_counts[best], 1)),
        "recall": float(100 * true_positives[best] / object_count),
        "F1": float(100 * f1[best]),
    }


def require_scores_down_to(threshold: float | None, lowest_score: float) -> None:
    """Raise a UserError unless a model with scores from `lowest_score` has all for `threshold`."""
    if threshold is not None and not lowest_score <= threshold <= 1:
        raise UserError(
            f"The threshold is {threshold}; the model's scores are from {lowest_score:g} to 1."
        )


@dataclass
class Diagnosis:
    """One image's errors at a score threshold."""

    verdicts: list[str]  # of each retained detection: "right", "ignored" or an error type
    missed: np.ndarray  # [objects] unmatched, and not the target of a class or location error
    confusions: Counter[tuple[int, int]]  # (true label, detected label)

    @property
    def errors(self) -> Counter[str]:
        counts = Counter(verdict for verdict in self.verdicts if verdict in ERROR_TYPES)
        return counts + Counter(missed=int(self.missed.sum()))


def diagnose_errors(
    detections: Detections, ground_truth: GroundTruthArrays, matches: Match, threshold: float
) -> Diagnosis:
    """Classify the errors in one image.

    Args:
        matches: the result of `match_detections(detections, ground_truth)`.
        threshold: detections with a lower score are discarded.

    Returns:
        A verdict for each retained detection, the missed objects and the confusion counts.
    """
    retained = detections[detections.scores >= threshold]
    ious = compute_overlaps(retained, ground_truth) * ~ground_truth.ignored
    indices = matches.detection_indices
    unmatched = ~ground_truth.ignored & ((indices < 0) | (indices >= len(retained)))
    missed, verdicts = unmatched.copy(), []
    confusions: Counter[tuple[int, int]] = Counter()
    for row, label, outcome in zip(ious, retained.labels.tolist(), matches.outcomes):
        if outcome:
            verdicts.append("right" if outcome > 0 else "ignored")
            confusions[label, label] += int(outcome > 0)
            continue
        same_class_ious = row * (ground_truth.labels == label)
        other_class_ious = row * (ground_truth.labels != label)
        true_label = NO_LABEL
        if same_class_ious.max(initial=0) >= IOU_THRESHOLD:
            verdicts.append("duplicate")
        elif other_class_ious.max(initial=0) >= IOU_THRESHOLD:
            verdicts.append("class")
            if unmatched[target := other_class_ious.argmax()]:
                true_label = int(ground_truth.labels[target])
                unmatched[target] = missed[target] = False
        elif same_class_ious.max(initial=0) >= _MIN_LOCATION_IOU:
            verdicts.append("location")
            missed[same_class_ious.argmax()] = False
        else:
            verdicts.append("background")
        confusions[true_label, label] += 1
    confusions.update((label, NO_LABEL) for label in ground_truth.labels[unmatched].tolist())
    return Diagnosis(verdicts, missed, +confusions)
