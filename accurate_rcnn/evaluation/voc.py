"""Average precision by PASCAL VOC's rules."""

import numpy as np

from ..data.records import Record
from .detections import Detections, GroundTruthArrays, compute_overlaps
from .matching import IOU_THRESHOLD, Ranking, rank_detections


def compute_voc_scores(
    records: list[Record], detections: list[Detections], classes: list[str], year: int
) -> dict[str, float]:
    """Compute the AP at IoU 0.5 by the rules of VOC2007 and VOC2012.

    Args:
        records: the ground truth of each image.
        detections: the detections of each record.
        classes: the class names, by label.
        year: 2007 or 2012, the rule for "mAP" and "AP-<class>".

    Returns:
        "mAP", "mAP07", "mAP12" and each "AP-<class>" in percent, and `year` as "rule".
    """
    ground_truths = [GroundTruthArrays.from_record(record) for record in records]
    outcomes = list(map(_compute_outcomes, detections, ground_truths))
    ranking = rank_detections(ground_truths, detections, outcomes, len(classes))
    by_rule = {
        rule: [_compute_average_precision(ranking, label, rule) for label in range(len(classes))]
        for rule in (2007, 2012)
    }
    means = {rule: float(np.nanmean(values)) for rule, values in by_rule.items()}
    scores = {"mAP": means[year], "mAP07": means[2007], "mAP12": means[2012], "rule": year}
    return scores | {f"AP-{name}": value for name, value in zip(classes, by_rule[year])}


def _compute_outcomes(detections: Detections, ground_truth: GroundTruthArrays) -> np.ndarray:
    """Unlike in COCO, a detection can match only its object of highest IoU, even a matched one."""
    outcomes = np.zeros(len(detections), int)
    is_same_class = detections.labels[:, None] == ground_truth.labels
    ious = compute_overlaps(detections, ground_truth) * is_same_class
    if (candidates := np.flatnonzero((ious >= IOU_THRESHOLD).any(1))).size:
        gt_indices = ious[candidates].argmax(1)
        outcomes[candidates[np.unique(gt_indices, return_index=True)[1]]] = 1
        outcomes[candidates[ground_truth.ignored[gt_indices]]] = -1
    return outcomes


def _compute_average_precision(ranking: Ranking, label: int, rule: int) -> float:
    if not ranking.object_counts[label]:
        return float("nan")
    recall, precision = ranking.compute_curve(label)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    if rule == 2007:
        recall_indices = np.searchsorted(recall, np.arange(0.0, 1.1, 0.1))
        return float(np.append(envelope, 0)[recall_indices].mean() * 100)
    return float((np.diff(recall, prepend=0) * envelope).sum() * 100)
