"""The observations of a split's labels and detected objects, beside those of simulated errors."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ..data.records import Split
from ..evaluation.detections import Detections, GroundTruthArrays
from .evidence import ImageEvidence, Observations
from .simulation import simulate_errors, simulate_omissions

_SIMULATION_COUNT, _MAX_REPEAT_COUNT = 2000, 4  # for each type, and for each label

# From [N, 4] boxes in one image to [N, 4, C], as `CropEncoder` returns them.
BoxEncoder = Callable[[np.ndarray], np.ndarray]


class Samples(NamedTuple):
    observations: Observations
    appearances: np.ndarray  # [N, 4, C]
    targets: np.ndarray  # [N], 0 for the data's own, and else the type of the simulated error
    image_indices: np.ndarray  # [N]
    sampling_rate: float  # simulated errors of each type, for each label


class SplitEvidence(NamedTuple):
    labels: Samples
    objects: Samples  # detected ones, with target 1 for those that have a label
    corrections: list[tuple[np.ndarray, np.ndarray]]  # each image's `suggest_corrections`


class _SampleList:
    def __init__(self, sampling_rate: float) -> None:
        self.sampling_rate = sampling_rate
        self._observations: list[Observations] = []
        self._columns: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add(self, batches: list[tuple[Observations, int]], encode: BoxEncoder, index: int) -> None:
        """Add the observations of the image `index`, each batch with its target."""
        observations = Observations.concatenate([batch for batch, _ in batches])
        targets = np.concatenate([np.full(len(batch.labels), x) for batch, x in batches])
        boxes, box_indices = np.unique(observations.boxes, axis=0, return_inverse=True)
        self._observations.append(observations)
        self._columns.append((encode(boxes)[box_indices], targets, np.full(len(targets), index)))

    def merge(self) -> Samples:
        appearances, targets, image_indices = map(np.concatenate, zip(*self._columns))
        observations = Observations.concatenate(self._observations)
        return Samples(observations, appearances, targets, image_indices, self.sampling_rate)


def collect_evidence(
    split: Split, images: Iterable[tuple[Detections, BoxEncoder]]
) -> SplitEvidence:
    """`images` has each record's detections, down to very low scores, and its encoder."""
    ground_truths = list(map(GroundTruthArrays.from_record, split.records))
    all_labels = np.concatenate([x.labels[~x.crowd] for x in ground_truths])
    class_labels = np.unique(all_labels)
    rate = min(_SIMULATION_COUNT / len(all_labels), _MAX_REPEAT_COUNT)
    labels, objects, corrections = _SampleList(rate), _SampleList(min(rate, 1)), []
    for index, (record, (detections, encode)) in enumerate(zip(split.records, images, strict=True)):
        generator = np.random.default_rng(index)
        image = ImageEvidence(ground_truths[index], detections, (record["width"], record["height"]))
        corrections.append(image.suggest_corrections())
        indices, repeat_count = np.arange(len(image.labels)), math.ceil(rate)
        originals = image.observe_boxes(image.boxes, image.labels, indices)
        batches = [(originals, 0)]
        for is_drawn in generator.random((repeat_count, len(indices))) < rate / repeat_count:
            errors = simulate_errors(image, originals, indices[is_drawn], class_labels, generator)
            batches += [(observations, target) for target, observations in enumerate(errors, 1)]
        labels.add(batches, encode, index)
        # A detected object with a label shows what the omission of that label would look like.
        detected, is_labelled = image.observe_objects()
        omitted = detected.select(is_labelled & (generator.random(len(is_labelled)) < rate))
        omissions = simulate_omissions(omitted, generator)
        objects.add([(detected.select(~is_labelled), 0), (omissions, 1)], encode, index)
    return SplitEvidence(labels.merge(), objects.merge(), corrections)
