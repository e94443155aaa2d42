"""Ranks label errors of four types on one scale.

A classifier learns to tell the data's own labels from simulated errors, by their evidence. Its odds
estimate the ratio of the errors' density to the data's, which is proportional to the probability of
an error. So what is usual in the data ranks low: a small object that the model never detects, or a
class that is often left unlabelled.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from ..data.records import Split
from ..evaluation.detections import Detections, compute_ious
from .classifier import estimate_log_odds
from .evidence import Observations
from .features import FeatureBuilder
from .samples import BoxEncoder, Samples, SplitEvidence, collect_evidence

_PRIOR_ERROR_RATE = 0.01  # it scales the scores, and does not change their order
_SAME_OBJECT_IOU = 0.7


class SuspectType(StrEnum):
    MISSING = "missing"
    WRONG_CLASS = "wrong_class"
    LOOSE_BOX = "loose_box"
    SPURIOUS = "spurious"


_LABEL_TYPES = list(SuspectType)[1:]  # in the order of `simulate_errors`


class Suspect(NamedTuple):
    image_index: int
    type: SuspectType
    score: float  # from 0 to 1
    box: np.ndarray  # the label's, or for a missing object the detection's
    label: int
    suggested_box: np.ndarray
    suggested_label: int


def rank_suspects(split: Split, images: Iterable[tuple[Detections, BoxEncoder]]) -> list[Suspect]:
    """Return the likely label errors of `split`, likeliest first.

    Args:
        split: has at least one label that is not a crowd.
        images: see `collect_evidence`.

    Returns:
        Each label and unlabelled object whose evidence is likelier for an error than in the data.
    """
    evidence = collect_evidence(split, images)
    builder = FeatureBuilder(evidence.labels, len(split.classes))
    suspects = [*_find_wrong_labels(evidence, builder), *_find_missing_labels(evidence, builder)]
    return _suppress_duplicates(sorted(suspects, key=lambda suspect: -suspect.score))


def _find_wrong_labels(evidence: SplitEvidence, builder: FeatureBuilder) -> Iterator[Suspect]:
    observed, image_indices, log_odds = _classify(evidence.labels, builder, len(_LABEL_TYPES))
    log_ratios = logsumexp(log_odds, 1)
    best_boxes, other_labels = map(np.concatenate, zip(*evidence.corrections))
    # A model that has memorised a wrong class may see no other there.
    similar_labels = builder.suggest_labels(evidence.labels)[evidence.labels.targets == 0]
    other_labels = np.where(other_labels == observed.labels, similar_labels, other_labels)
    for index in np.flatnonzero(log_ratios > 0):
        box, label = observed.boxes[index], observed.labels[index]
        suspect_type = _LABEL_TYPES[log_odds[index].argmax()]
        score = _convert_to_score(log_ratios[index])
        best_box = best_boxes[index] if suspect_type == SuspectType.LOOSE_BOX else box
        best_label = other_labels[index] if suspect_type == SuspectType.WRONG_CLASS else label
        yield Suspect(image_indices[index], suspect_type, score, box, label, best_box, best_label)


def _find_missing_labels(evidence: SplitEvidence, builder: FeatureBuilder) -> Iterator[Suspect]:
    observed, image_indices, log_odds = _classify(evidence.objects, builder, 1)
    for index in np.flatnonzero(log_odds[:, 0] > 0):
        detection = observed.boxes[index], observed.labels[index]
        score = _convert_to_score(log_odds[index, 0])
        yield Suspect(image_indices[index], SuspectType.MISSING, score, *detection, *detection)


def _classify(
    samples: Samples, builder: FeatureBuilder, type_count: int
) -> tuple[Observations, np.ndarray, np.ndarray]:
    """Return the observations with target 0, their image indices and [N, type_count] log ratios."""
    observations, _, targets, image_indices, sampling_rate = samples
    is_observed, log_odds = targets == 0, np.zeros((0, type_count))
    if is_observed.any():
        features = builder.build_features(samples)
        log_odds = estimate_log_odds(features, targets, image_indices, type_count + 1)
    log_ratios = log_odds - math.log(sampling_rate)
    return observations.select(is_observed), image_indices[is_observed], log_ratios


def _convert_to_score(log_ratio: float) -> float:
    return float(expit(log_ratio + math.log(_PRIOR_ERROR_RATE)))


def _suppress_duplicates(suspects: list[Suspect]) -> list[Suspect]:
    """Of a loose box and a missing object at its suggested box, keep the likelier suspect."""
    loose_indices = defaultdict(list)
    for index, suspect in enumerate(suspects):
        if suspect.type == SuspectType.LOOSE_BOX:
            loose_indices[suspect.image_index].append(index)
    merged: list[Suspect | None] = list(suspects)
    for index, suspect in enumerate(suspects):
        for other in loose_indices[suspect.image_index] * (suspect.type == SuspectType.MISSING):
            loose = suspects[other]
            if compute_ious(suspect.box[None], loose.suggested_box[None]) >= _SAME_OBJECT_IOU:
                merged[max(index, other)] = None
    return list(filter(None, merged))
