"""Curves as inline SVG. They contain no class names, which the page shows as HTML text."""

import io
import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..evaluation.scoring import Evaluation

COLOURS = [matplotlib.colors.to_hex(colour) for colour in matplotlib.colormaps["tab10"](range(10))]
_MAX_POINTS = 400

Curves = dict[str, dict[int, float]]


def read_metrics(path: Path | None) -> Curves:
    """Return each scalar in `path` by name and step. A repeated step keeps its last value."""
    curves: Curves = defaultdict(dict)
    for line in path.read_bytes().splitlines() if path and path.is_file() else []:
        # A killed process can leave an incomplete line.
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            row = json.loads(line)
            for name, value in row.items():
                curves[name][row["iteration"] + 1] = float(value)
    return dict(curves)


def plot_training(curves: Curves) -> dict[str, Markup]:
    """Return the SVG plots of the losses and the validation AP in `curves`, by title."""
    losses = {"training": "total_loss", "validation": "validation_loss"}
    scores = {
        name.replace("bbox/", "box ").replace("segm/", "mask ")[-40:]: name
        for name in curves
        if name.endswith(("bbox/AP", "bbox/AP50", "segm/AP"))
    }
    plots = {}
    for title, unit, lines in (("Loss", "loss", losses), ("Validation AP", "percent", scores)):
        if lines := {label: name for label, name in lines.items() if name in curves}:
            axes = _create_axes("step", unit)
            for label, name in lines.items():
                steps, values = _subsample_columns(*np.array(sorted(curves[name].items())).T)
                style = "-o" if len(steps) < 30 else "-"
                axes.plot(steps, values, style, markersize=4, label=label.replace("$", r"\$"))
            axes.set_ylim(bottom=0)
            axes.legend(frameon=False)
            plots[title] = _render_svg(axes)
    return plots


def plot_precision_recall(evaluation: Evaluation, labels: list[int]) -> Markup:
    """Return an SVG plot with a curve for each of `labels`, and one for all classes."""
    axes = _create_axes("recall", "precision")
    for label, colour in [*zip(labels, COLOURS), (None, "black")]:
        recall, precision = _subsample_columns(*evaluation.ranking.compute_curve(label))
        width = 2 if label is None else 1.2
        axes.plot(100 * recall, 100 * precision, color=colour, linewidth=width)
    point = [evaluation.scores["operating_point"][key] for key in ("recall", "precision")]
    axes.plot(*point, "o", color="black", markerfacecolor="white", markersize=8)
    axes.set(xlim=(0, 102), ylim=(0, 102))
    return _render_svg(axes)


def plot_threshold_curves(evaluation: Evaluation) -> Markup:
    """Return an SVG plot of precision, recall and F1 against the score threshold."""
    axes = _create_axes("score threshold", "percent")
    ranking = evaluation.ranking
    scores, recall, precision = _subsample_columns(ranking.scores, *ranking.compute_curve())
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-9)
    for label, values in (("precision", precision), ("recall", recall), ("F1", f1)):
        axes.plot(scores, 100 * values, label=label)
    axes.axvline(evaluation.threshold, color="black", linestyle=":")
    axes.set_ylim(0, 102)
    axes.legend(frameon=False)
    return _render_svg(axes)


def _subsample_columns(*columns: np.ndarray) -> list[np.ndarray]:
    count = len(columns[0])
    indices = np.linspace(0, count - 1, min(count, _MAX_POINTS)).round().astype(int)
    return [column[indices] for column in columns]


def _create_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(5.2, 3.2)).add_axes((0.12, 0.15, 0.85, 0.82))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _render_svg(axes: Axes) -> Markup:
    text, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=no_metadata)
    return Markup("<svg" + text.getvalue().partition("<svg")[2])
