"""A study's finished runs as Markdown tables and a plot."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from accurate_rcnn.evaluation.bootstrap import Matches, draw_resample_weights
from accurate_rcnn.utils.files import atomic_write, read_json, write_text

from .study import Run, Study

_RESAMPLES = 1000
_COLUMNS = {
    "AP": ("bbox", "AP"),
    "AP50": ("bbox", "AP50"),
    "AP75": ("bbox", "AP75"),
    "APm": ("bbox", "APm"),
    "VOC mAP": ("voc", "mAP"),
}


class Comparison(NamedTuple):
    row: str
    scores: list[dict[str, Any]]  # one for each seed
    gains: np.ndarray  # in AP over the table's first row, for each seed
    interval: np.ndarray  # of the mean gain


def write_tables(study: Study, split: str) -> str:
    """Write `SPLIT.md` and `SPLIT.png`, and return the text."""
    compared = {title: compare_rows(study, rows, split) for title, rows in study.tables.items()}
    tables = {title: rows for title, rows in compared.items() if rows}
    text = "\n\n".join(f"### {title}\n\n{_format_table(rows)}" for title, rows in tables.items())
    if tables:
        write_text(study.output / f"{split}.md", text + "\n")
        with atomic_write(study.output / f"{split}.png", "wb") as file:
            _plot_gains(tables).savefig(file, format="png", dpi=110)
    return text


def compare_rows(study: Study, rows: list[str], split: str) -> list[Comparison]:
    """Compare each of `rows` with the first, on the seeds for which both have scores on `split`."""
    comparisons = []
    for row in rows:
        pairs = [
            [study.get_directory(Run(name, seed)) / f"{split}.json" for name in (row, rows[0])]
            for seed in study.seeds
        ]
        if pairs := [pair for pair in pairs if all(path.exists() for path in pair)]:
            scores = [[read_json(path) for path in pair] for pair in pairs]
            gains = np.array(
                [candidate["bbox"]["AP"] - baseline["bbox"]["AP"] for candidate, baseline in scores]
            )
            means = np.mean(
                [
                    _compute_resampled_ap(candidate) - _compute_resampled_ap(baseline)
                    for candidate, baseline in pairs
                ],
                0,
            )
            interval = np.percentile(means, [2.5, 97.5])
            comparisons.append(
                Comparison(row, [candidate for candidate, _ in scores], gains, interval)
            )
    return comparisons


@cache
def _compute_resampled_ap(scores_path: Path) -> np.ndarray:
    matches = Matches(**np.load(scores_path.with_suffix(".npz")))
    return matches.compute_average_precision(
        draw_resample_weights(len(matches.objects), _RESAMPLES)
    )


def _format_table(rows: list[Comparison]) -> str:
    header = ["", *_COLUMNS, "Recall", "Gain in AP", "95% interval", "By seed", "Minutes"]
    lines = [header, ["---"] * len(header)]
    for row, scores, gains, (low, high) in rows:
        means = [
            _format_mean([seed_scores.get(task, {}).get(key) for seed_scores in scores])
            for task, key in _COLUMNS.values()
        ]
        by_seed = " ".join(f"{gain:+.1f}" for gain in gains)
        gain = [f"{gains.mean():+.2f}", f"{low:+.2f} to {high:+.2f}", by_seed]
        lines.append(
            [
                row,
                *means,
                _format_mean([seed_scores["proposal_recall"] for seed_scores in scores]),
                *(gain if row != rows[0].row else [""] * 3),
                _format_mean([seed_scores["seconds"] / 60 for seed_scores in scores]),
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_mean(values: list[Any]) -> str:
    return "" if None in values else f"{np.mean(values):.1f}"


def _plot_gains(tables: dict[str, list[Comparison]]) -> Figure:
    heights = [len(rows) + 1 for rows in tables.values()]
    figure = Figure((7, 0.3 * sum(heights) + 0.6), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, (baseline, *rows)) in zip(panels, tables.items()):
        for height, (_, _, gains, interval) in enumerate(rows):
            axes.plot(interval, [height] * 2, color="C0", linewidth=2)
            axes.plot(gains, [height] * len(gains), "|", color="C1", markersize=9)
            axes.plot(gains.mean(), height, "o", color="C0")
        axes.axvline(0, color="grey", linewidth=1)
        axes.set_yticks(range(len(rows)), [comparison.row for comparison in rows], parse_math=False)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.set_title(f"{title}, against: {baseline.row}", loc="left", size=10, parse_math=False)
    panels[-1].set_xlabel(
        "Gain in box AP: mean, 95% interval over images, and a tick for each seed"
    )
    return figure
