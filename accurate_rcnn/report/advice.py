"""The report's advice. Each rule tests a measurement, and quotes it as evidence."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..errors import format_names
from ..evaluation.scoring import Evaluation
from .plots import Curves
from .training_facts import TrainingFacts

_MIN_CLASS_OBJECTS, _GOOD_AP50 = 100, 80
# Sides in the model's input, in pixels.
_SMALL_SIDE, _TARGET_SIDE = 16, 24
_MIN_SMALL_FRACTION = 0.1
_MIN_OBJECT_COUNT = 10  # fewer are no evidence
_GOOD_RECALL, _MIN_RECALL_GAP = 80, 15
_MIN_LATE_GAIN, _MIN_DECLINE, _AP_TOLERANCE = 1.0, 2.0, 0.2  # AP
_MIN_BACKGROUND_FRACTION = 0.1
_MIN_SCORED_IMAGES = 30
_AUDIT_COMMAND = "accurate-rcnn audit MODEL --data DATA --output DIR"


class Advice(NamedTuple):
    topic: str
    evidence: str
    action: str
    command: str = ""


def build_advice(
    evaluation: Evaluation, curves: Curves, facts: TrainingFacts | None
) -> list[Advice]:
    """Return at least one piece of advice, with the cheapest remedies first.

    Args:
        curves: the run's metrics, from `read_metrics`.
        facts: None skips the rules that need the training data or its config.
    """
    advice = [
        *(_check_object_sizes(evaluation, facts) if facts else ()),
        *_check_learning_curve(curves, facts),
        *_check_unlabelled_objects(evaluation),
        *(_check_class_counts(evaluation, facts) if facts else ()),
        *_check_image_count(evaluation),
    ]
    fallback = "No common cause of low scores shows here.", "Look for errors in the labels:"
    return advice or [Advice("none", *fallback, _AUDIT_COMMAND)]


def _check_object_sizes(evaluation: Evaluation, facts: TrainingFacts) -> Iterator[Advice]:
    short_limit, long_limit = (facts.config[f"INPUT.{x}_SIZE_TEST"] for x in ("MIN", "MAX"))
    tile_size = facts.config.get("INPUT.TILE_SIZE") or math.inf
    rows = []
    images = evaluation.ground_truths, evaluation.detections, evaluation.matches
    for record, ground_truth, detections, match in zip(evaluation.split.records, *images):
        short, long = sorted(min(record[key], tile_size) for key in ("width", "height"))
        scale = min(short_limit / short, long_limit / long) if short_limit else 1
        sides = np.sqrt((ground_truth.boxes[:, 2:] - ground_truth.boxes[:, :2]).prod(1))
        is_found = np.append(detections.scores, -1)[match.detection_indices] >= evaluation.threshold
        rows.append(np.stack([sides, sides * scale, is_found], 1)[~ground_truth.ignored])
    sides, input_sides, is_found = np.concatenate(rows).T
    is_small = input_sides < _SMALL_SIDE
    if is_small.sum() < max(_MIN_OBJECT_COUNT, _MIN_SMALL_FRACTION * len(sides)):
        return
    recall = 100 * is_found[is_small].mean()
    evidence = (
        f"{is_small.mean():.0%} of the objects are under {_SMALL_SIDE} pixels a side at the image "
        f"size of training, and the model finds {recall:.0f}% of those"
    )
    if (~is_small).sum() >= _MIN_OBJECT_COUNT:
        other_recall = 100 * is_found[~is_small].mean()
        if recall > other_recall - _MIN_RECALL_GAP:
            return
        evidence += f", against {other_recall:.0f}% of the others"
    if recall >= _GOOD_RECALL:
        return
    side, input_side = np.median(sides[is_small]), np.median(input_sides[is_small])
    if short_limit and side > 1.5 * input_side:  # resizing discards detail
        size = max(round(short_limit * max(side / _TARGET_SIDE, 1) / 32), 1) * 32
        yield Advice("small_objects", f"{evidence}.", "Train on tiles:", f"--tile {size}")
    else:
        size = round(min(_TARGET_SIDE / input_side, 2) * (short_limit or short) / 32) * 32
        command = f"INPUT.MIN_SIZE_TEST {size}"  # from which `train` derives the other sizes
        yield Advice("small_objects", f"{evidence}.", "Train on enlarged images:", command)


def _check_learning_curve(curves: Curves, facts: TrainingFacts | None) -> Iterator[Advice]:
    name = next((name for name in curves if name.endswith("bbox/AP")), "")
    scores = dict(sorted(x for x in curves.get(name, {}).items() if math.isfinite(x[1])))
    if len(scores) < 2:
        return
    *earlier_steps, last_step = scores
    best_step = max(scores, key=scores.__getitem__)
    # A decaying rate flattens the very end of every curve, so this looks at the last third.
    late_step = min(earlier_steps, key=lambda step: abs(step - 2 / 3 * last_step))
    prior_best = max(score for step, score in scores.items() if step <= late_step)
    if scores[best_step] - scores[last_step] >= _MIN_DECLINE:
        yield Advice(
            "overfitting",
            f"Validation AP peaked at {scores[best_step]:.1f} at step {best_step:,}, and ended at "
            f"{scores[last_step]:.1f}, so a longer run will not help.",
            "Label more images.",
        )
    elif scores[last_step] >= max(prior_best + _MIN_LATE_GAIN, scores[best_step] - _AP_TOLERANCE):
        command = f"SOLVER.MAX_ITER {2 * last_step}"
        if facts and (minutes := facts.config.get("SOLVER.MAX_MINUTES")):
            command = f"--minutes {2 * minutes:g}"
        elif facts and not facts.config.get("INPUT.TILE_SIZE"):  # an epoch of tiles is longer
            epoch_steps = math.ceil(facts.image_count / facts.config["SOLVER.IMS_PER_BATCH"])
            command = f"--epochs {math.ceil(2 * last_step / epoch_steps)}"
        yield Advice(
            "still_improving",
            f"The run was still improving: validation AP rose from {scores[late_step]:.1f} at step "
            f"{late_step:,} to {scores[last_step]:.1f} at step {last_step:,}.",
            "Train twice as long:",
            command,
        )


def _check_unlabelled_objects(evaluation: Evaluation) -> Iterator[Advice]:
    """If the recall is high, many detections on the background suggest missing labels."""
    count, object_count = evaluation.errors["background"], evaluation.ranking.object_counts.sum()
    is_reliable = evaluation.scores["operating_point"]["recall"] >= 50
    if is_reliable and count >= max(_MIN_BACKGROUND_FRACTION * object_count, _MIN_OBJECT_COUNT):
        yield Advice(
            "unlabelled_objects",
            f"{count:,} detections at the threshold are on no labelled object, and there are "
            f"{object_count:,} labels.",
            "Check whether labels are missing:",
            _AUDIT_COMMAND,
        )


def _check_class_counts(evaluation: Evaluation, facts: TrainingFacts) -> Iterator[Advice]:
    descriptions = []
    for name, count in sorted(facts.object_counts.items(), key=lambda pair: pair[1]):
        score = evaluation.scores["bbox"].get(f"AP50-{name}", math.nan)
        is_scored = not math.isnan(score)
        if count < _MIN_CLASS_OBJECTS and (score < _GOOD_AP50 if is_scored else count):
            result = f"AP50 {score:.0f}" if is_scored else "none to score"
            descriptions.append(f"{name} ({count} in training, {result})")
    if descriptions:
        yield Advice(
            "few_examples",
            f"Classes with few objects: {format_names(descriptions)}.",
            f"Label at least {_MIN_CLASS_OBJECTS} of each, in new images.",
        )


def _check_image_count(evaluation: Evaluation) -> Iterator[Advice]:
    if (count := len(evaluation.split.records)) < _MIN_SCORED_IMAGES:
        yield Advice(
            "few_images",
            f"These scores come from only {count} image{'s' * (count > 1)}, so they are imprecise.",
            f"Score at least {_MIN_SCORED_IMAGES} before you choose between runs.",
        )
