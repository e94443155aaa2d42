"""COCO's box AP on resampled images. Each image is matched once; a resample only reweights it."""

import contextlib
import io
from typing import NamedTuple

import numpy as np
from pycocotools.cocoeval import COCOeval

from .coco import build_coco_inputs
from .scoring import Evaluation

_RECALLS = np.linspace(0, 1, 101)


class Matches(NamedTuple):
    """The matching of all detections, by descending score."""

    images: np.ndarray
    labels: np.ndarray
    outcomes: np.ndarray  # [IoU thresholds, detections]: 1 TP, 0 FP, -1 ignored
    objects: np.ndarray  # [images, classes] the number of objects that are not ignored

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> "Matches":
        split = evaluation.split
        inputs = build_coco_inputs("bbox", split.records, evaluation.detections, split.classes)
        matcher = COCOeval(*inputs, "bbox")
        matcher.params.areaRng = matcher.params.areaRng[:1]
        matcher.params.maxDets = [evaluation.scores["bbox"]["max_detections"]]
        with contextlib.redirect_stdout(io.StringIO()):
            matcher.evaluate()

        objects = np.zeros((len(split.records), len(split.classes)), int)
        cells = []
        for cell in filter(None, matcher.evalImgs):
            image, label, scores = cell["image_id"] - 1, cell["category_id"], cell["dtScores"]
            objects[image, label] = np.sum(cell["gtIgnore"] == 0)
            outcomes = np.where(cell["dtIgnore"], -1, cell["dtMatches"] > 0).astype(np.int8)
            cells.append(([image] * len(scores), [label] * len(scores), outcomes, scores))
        images, labels, outcomes, scores = (np.concatenate(column, -1) for column in zip(*cells))
        order = np.argsort(-scores, kind="stable")
        images, labels = images[order].astype(int), labels[order].astype(int)
        return cls(images, labels, outcomes[:, order], objects)

    def compute_average_precision(self, weights: np.ndarray) -> np.ndarray:
        """Compute the box AP of each resample.

        Args:
            weights: [resamples, images], the number of times that each image is drawn.

        Returns:
            [resamples], in percent.
        """
        return average_classes(self.compute_class_average_precision(weights))

    def compute_class_average_precision(self, weights: np.ndarray) -> np.ndarray:
        """Return the [resamples, classes] box AP for `weights`, with NaN for an absent class."""
        object_counts = weights @ self.objects
        totals = np.zeros(object_counts.shape)
        for label in range(object_counts.shape[1]):
            is_class = self.labels == label
            detection_weights = weights[:, self.images[is_class]]
            cumulative_weights = detection_weights.cumsum(1)
            for outcomes in self.outcomes[:, is_class]:
                totals[:, label] += _integrate_precision(
                    detection_weights, cumulative_weights, outcomes, object_counts[:, label]
                )
        return np.where(object_counts > 0, totals / len(self.outcomes) * 100, np.nan)


def average_classes(class_scores: np.ndarray) -> np.ndarray:
    """Return the mean over the last axis without NaNs, or 0 where all are NaN."""
    return np.nansum(class_scores, -1) / np.maximum(np.isfinite(class_scores).sum(-1), 1)


def _integrate_precision(
    detection_weights: np.ndarray,
    cumulative_weights: np.ndarray,
    outcomes: np.ndarray,
    object_counts: np.ndarray,
) -> np.ndarray:
    """Return [resamples] APs. The precision envelope changes only at true positives."""
    true_positives, ignored = np.flatnonzero(outcomes == 1), np.flatnonzero(outcomes == -1)
    true_positive_counts = detection_weights[:, true_positives].cumsum(1)
    ignored_counts = np.pad(detection_weights[:, ignored].cumsum(1), ((0, 0), (1, 0)))
    ignored_counts = ignored_counts[:, ignored.searchsorted(true_positives)]
    detection_counts = cumulative_weights[:, true_positives] - ignored_counts
    precision = true_positive_counts / np.maximum(detection_counts, 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
    recall = true_positive_counts / np.maximum(object_counts, 1)[:, None]
    recall_indices = _RECALLS.searchsorted(recall, "right")
    return (np.diff(recall_indices, axis=1, prepend=0) * envelope).sum(1) / len(_RECALLS)


def draw_resample_weights(image_count: int, resample_count: int) -> np.ndarray:
    """Return [resample_count, image_count] counts. A fixed seed makes comparisons paired."""
    probabilities = np.full(image_count, 1 / image_count)
    return np.random.default_rng(0).multinomial(image_count, probabilities, resample_count)
