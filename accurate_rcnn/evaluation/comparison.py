"""Differences in box AP between evaluations on the same images, with paired intervals."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import numpy as np

from .bootstrap import Matches, average_classes, draw_resample_weights
from .scoring import Evaluation

_RESAMPLE_COUNT, _CHUNK_COUNT = 1000, 10
# With fewer, even a win on every image is not significant at 5% in a sign test.
_MIN_IMAGE_COUNT = 6


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    NOISE = "noise"
    TOO_FEW_IMAGES = "too_few_images"


def compare_evaluations(evaluations: Sequence[Evaluation]) -> list[dict[str, Any]]:
    """Compare each evaluation after the first with the first.

    Args:
        evaluations: of one split, which has at least one object to score.

    Returns:
        For each, "overall" and "classes" by name. Each of those has "images" with such objects,
        "AP", "baseline_AP", their "difference", its 95% "interval" and a "verdict".
    """
    split, matches = evaluations[0].split, list(map(Matches.from_evaluation, evaluations))
    image_count = len(split.records)
    resamples = draw_resample_weights(image_count, _RESAMPLE_COUNT)
    # Row 0 is the split itself.
    chunks = np.array_split(np.vstack([np.ones(image_count, int), resamples]), _CHUNK_COUNT)
    baseline, *candidates = (
        np.vstack([x.compute_class_average_precision(chunk) for chunk in chunks]) for x in matches
    )
    has_objects = matches[0].objects > 0
    class_image_counts = has_objects.sum(0).tolist()
    return [
        {
            "overall": _describe_difference(
                average_classes(baseline), average_classes(scores), int(has_objects.any(1).sum())
            ),
            "classes": {
                split.classes[label]: _describe_difference(baseline[:, label], scores[:, label], x)
                for label, x in enumerate(class_image_counts)
                if x
            },
        }
        for scores in candidates
    ]


def _describe_difference(
    baseline: np.ndarray, scores: np.ndarray, image_count: int
) -> dict[str, Any]:
    low, high = np.nanpercentile((scores - baseline)[1:], [2.5, 97.5]).tolist()
    verdict = Verdict.BETTER if low > 0 else Verdict.WORSE if high < 0 else Verdict.NOISE
    return {
        "images": image_count,
        "AP": float(scores[0]),
        "baseline_AP": float(baseline[0]),
        "difference": float(scores[0] - baseline[0]),
        "interval": [low, high],
        "verdict": verdict if image_count >= _MIN_IMAGE_COUNT else Verdict.TOO_FEW_IMAGES,
    }
