"""Simulated label errors, which are the positive samples of the audit's classifier."""

import numpy as np

from ..evaluation.detections import compute_ious
from .evidence import ImageEvidence, Observations

_LOOSE_IOU_RANGE = 0.25, 0.7
_MAX_SPURIOUS_IOU = 0.3
_ATTEMPT_COUNT = 8
# The degree to which a model has memorised an error is uniform in this range, and then clipped to
# 0 to 1. A model learns a wrong label far more readily than that one object is background.
_LABEL_MEMORISATION_RANGE, _OMISSION_MEMORISATION_RANGE = (-0.3, 1.3), (-0.6, 0.6)


def simulate_errors(
    evidence: ImageEvidence,
    originals: Observations,
    indices: np.ndarray,
    class_labels: np.ndarray,
    generator: np.random.Generator,
) -> list[Observations]:
    """Corrupt labels, each on its own, and describe them as `observe_boxes` does.

    Args:
        originals: the observations of all the image's labels.
        indices: the labels to corrupt.
        class_labels: the sorted labels of the classes that occur in the data.

    Returns:
        The observations of wrong classes, of loose boxes and of spurious labels.
    """
    originals = originals.select(indices)
    boxes, labels = originals.boxes, originals.labels
    shifts = generator.integers(1, max(len(class_labels), 2), len(labels))
    other_labels = class_labels[(class_labels.searchsorted(labels) + shifts) % len(class_labels)]
    loose_boxes, is_loose = _draw_loose_boxes(boxes, evidence.size, generator)
    spurious_boxes, is_spurious = _draw_spurious_boxes(boxes, evidence, generator)
    errors = [
        (evidence.observe_boxes(boxes, other_labels, indices), other_labels != labels),
        (evidence.observe_boxes(loose_boxes, labels, indices), is_loose),
        (evidence.observe_boxes(spurious_boxes, labels, np.full(len(labels), -1)), is_spurious),
    ]
    return [
        _blend_supports(
            observations, originals.supports, _LABEL_MEMORISATION_RANGE, generator
        ).select(is_valid)
        for observations, is_valid in errors
    ]


def simulate_omissions(objects: Observations, generator: np.random.Generator) -> Observations:
    """Describe detected `objects` as if the model had been trained without their labels."""
    return _blend_supports(objects, 0.0, _OMISSION_MEMORISATION_RANGE, generator)


def _blend_supports(
    errors: Observations,
    memorised_supports: np.ndarray | float,
    degree_range: tuple[float, float],
    generator: np.random.Generator,
) -> Observations:
    """Move the supports of `errors` towards those of a model that was trained on them."""
    degrees = generator.uniform(*degree_range, (len(errors.labels), 1)).clip(0, 1)
    return errors._replace(supports=(1 - degrees) * errors.supports + degrees * memorised_supports)


def _draw_loose_boxes(
    boxes: np.ndarray, image_size: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Shift and scale `boxes`, more often outwards. Return them, and which are valid errors."""
    centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    shape = _ATTEMPT_COUNT, *sizes.shape
    centres = centres + sizes * generator.normal(0, 0.13, shape)
    log_scales = generator.normal(0.15, 0.25, (*shape[:2], 1)) + generator.normal(0, 0.15, shape)
    radii = sizes * np.exp(log_scales) / 2
    attempts = np.concatenate([centres - radii, centres + radii], 2).clip(0, np.tile(image_size, 2))
    ious = np.array([compute_ious(attempt, boxes).diagonal() for attempt in attempts])
    return _select_attempts(attempts, (ious >= _LOOSE_IOU_RANGE[0]) & (ious <= _LOOSE_IOU_RANGE[1]))


def _draw_spurious_boxes(
    boxes: np.ndarray, evidence: ImageEvidence, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Move `boxes` to random positions. Return them, and which overlap no label."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    sizes = np.minimum(sizes * np.exp(generator.normal(0, 0.3, sizes.shape)), evidence.size)
    corners = generator.random((_ATTEMPT_COUNT, *sizes.shape)) * (evidence.size - sizes)
    attempts = np.concatenate([corners, corners + sizes], 2)
    ious = np.array([compute_ious(x, evidence.boxes).max(1, initial=0) for x in attempts])
    return _select_attempts(attempts, ious <= _MAX_SPURIOUS_IOU)


def _select_attempts(attempts: np.ndarray, is_valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first valid one of [attempts, N, 4] for each N, and whether there is one."""
    return attempts[is_valid.argmax(0), np.arange(attempts.shape[1])], is_valid.any(0)
