"""The difference in AP between an approximate form of a model and the exact one."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..data.images.decoding import read_record_image
from ..data.records import Record, Split
from .detections import Detections
from .scoring import Evaluation

# From a uint8 [H, W, 3] RGB image to its `Instances`.
DetectFunction = Callable[[np.ndarray], Any]


class ApComparison(NamedTuple):
    exact: dict[str, float]  # AP by task: "bbox", and "segm" if there are masks
    approximate: dict[str, float]
    image_count: int

    @property
    def loss(self) -> float:
        """The larger of the losses in box AP and in mask AP."""
        return max(self.exact[task] - self.approximate[task] for task in self.exact)


def sample_records(records: list[Record], count: int) -> list[Record]:
    """Return at most `count` of `records`, in a random order that is the same on every call."""
    return random.Random(0).sample(records, min(count, len(records)))


def compare_ap(
    detect_exactly: DetectFunction,
    detect_approximately: DetectFunction,
    split: Split,
    pixel_range: Sequence[float],
    timeout: float = math.inf,
) -> ApComparison:
    """Score both functions on `split`, or on as many of its images as fit in `timeout` seconds."""
    pairs, deadline = [], time.monotonic() + timeout
    for record in split.records:
        image = read_record_image(record, pixel_range)
        results = detect_exactly(image), detect_approximately(image)
        pairs.append([Detections.from_instances(x).encode_masks(x.image_size) for x in results])
        if time.monotonic() > deadline:
            break
    compared = replace(split, records=split.records[: len(pairs)])
    before, after = (Evaluation(compared, list(detections)).scores for detections in zip(*pairs))
    tasks: list[str] = [task for task in ("bbox", "segm") if task in before]
    exact, approximate = ({task: x[task]["AP"] for task in tasks} for x in (before, after))
    return ApComparison(exact, approximate, len(pairs))
