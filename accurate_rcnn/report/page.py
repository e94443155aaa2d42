from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..evaluation.operating_point import NO_LABEL
from ..evaluation.scoring import Evaluation
from ..utils.files import write_json
from ..utils.log import logger
from . import plots
from .advice import build_advice
from .images import select_worst_images
from .rendering import write_page
from .training_facts import read_training_facts

_MAX_MATRIX_CLASSES = 24


def write_evaluation(
    output_directory: Path,
    evaluation: Evaluation,
    metrics: Path | None = None,
    sampling: Sequence[Any] = (),
) -> None:
    """Write `evaluation.json` and `report.html` into `output_directory`.

    Args:
        metrics: the run's `metrics.json`, for the training curves. The advice also reads the
            `config.yaml` and `check.json` beside it.
        sampling: the result of `build_sampling_examples`, for the figures of FRM's points.
    """
    scores = evaluation.to_json()
    write_json(output_directory / "evaluation.json", scores)
    names, object_counts = evaluation.split.classes, evaluation.ranking.object_counts
    labels_by_frequency = np.argsort(-object_counts, kind="stable").tolist()
    plotted_labels = [x for x in labels_by_frequency if object_counts[x]][: len(plots.COLOURS)]
    curves = plots.read_metrics(metrics)
    facts = read_training_facts(metrics.parent) if metrics else None
    write_page(
        output_directory / "report.html",
        advice=build_advice(evaluation, curves, facts),
        scores=scores,
        has_fixed_threshold=evaluation.has_fixed_threshold,
        classes=list(zip(names, object_counts.tolist())),
        training=plots.plot_training(curves),
        precision_recall=plots.plot_precision_recall(evaluation, plotted_labels),
        legend=[(names[label], colour) for label, colour in zip(plotted_labels, plots.COLOURS)],
        threshold_plot=plots.plot_threshold_curves(evaluation),
        confusion=_build_confusion_matrix(evaluation),
        worst=select_worst_images(evaluation),
        sampling=sampling,
    )
    logger.info(f"The report is {output_directory / 'report.html'}")


def _build_confusion_matrix(evaluation: Evaluation) -> dict[str, Any]:
    """Return the matrix of the most frequent classes. The others share a row and a column."""
    pairs: Counter[tuple[int, int]] = Counter()
    for diagnosis in evaluation.diagnoses:
        pairs.update(diagnosis.confusions)
    label_counts: Counter[int] = Counter()
    for pair, count in pairs.items():
        label_counts.update({label: count for label in pair if label != NO_LABEL})
    shown_labels = sorted(label for label, _ in label_counts.most_common(_MAX_MATRIX_CLASSES))
    names = [evaluation.split.classes[label] for label in shown_labels]
    if len(label_counts) > len(shown_labels):
        names.append(f"{len(label_counts) - len(shown_labels)} others")
    indices = {label: index for index, label in enumerate(shown_labels)} | {NO_LABEL: len(names)}
    counts = np.zeros((len(names) + 1, len(names) + 1), int)
    for pair, count in pairs.items():
        counts[tuple(indices.get(label, len(shown_labels)) for label in pair)] += count
    return {"names": names, "counts": counts.tolist()}
