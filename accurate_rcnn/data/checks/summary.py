"""A data set's counts and problems, as `accurate-rcnn check` prints them."""

from collections import defaultdict
from itertools import chain
from typing import Any

import numpy as np
from tabulate import tabulate

from ...errors import escape_control_characters
from ..records import Dataset, Record, get_pixel_range, get_training_annotations, has_masks
from .problems import count_objects_per_class, find_problems


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the counts and problems of `dataset`, as `check --json` prints them."""
    return {
        "format": dataset.format,
        "classes": dataset.classes,
        "splits": {name: _summarize_split(dataset, x) for name, x in dataset.splits.items()},
        "validation_held_out": dataset.held_out,
        "pixel_range": get_pixel_range(chain(*dataset.splits.values())),
        "problems": [problem._asdict() for problem in find_problems(dataset)],
    }


def _summarize_split(dataset: Dataset, records: list[Record]) -> dict[str, Any]:
    counts = count_objects_per_class(records)
    sizes = compute_box_sizes(records)
    return {
        "images": len(records),
        "model_labelled_images": sum("is_draft" in record for record in records),
        "objects": counts.total(),
        "images_without_objects": sum(not get_training_annotations(record) for record in records),
        "crowds": sum(len(record["annotations"]) for record in records) - counts.total(),
        "masks": has_masks(records),
        "box_sizes": np.percentile(sizes, [0, 50, 100]).round(1).tolist() if len(sizes) else [],
        "objects_per_class": {name: counts[label] for label, name in enumerate(dataset.classes)},
    }


def compute_box_sizes(records: list[Record]) -> np.ndarray:
    """Return float [N]: the square root of each non-crowd box's area, in pixels."""
    boxes = (x["bbox"] for record in records for x in get_training_annotations(record))
    return np.sqrt(np.fromiter(((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in boxes), float))


def describe_dataset(
    summary: dict[str, Any], max_problems_per_type: int, max_class_count: int = 1000
) -> str:
    """Format a data set's summary for the console.

    Args:
        summary: the result of `summarize_dataset`.
        max_problems_per_type: the maximum number of problems to list for each problem type.
        max_class_count: the maximum number of classes to list.

    Returns:
        A table of counts by split, followed by the problems.
    """
    splits, classes = summary["splits"], summary["classes"]
    rows = [
        [key.replace("_", " "), *(split[key] for split in splits.values())]
        for key in ("images", "images_without_objects", "objects")
    ]
    if any(draft_counts := [split["model_labelled_images"] for split in splits.values()]):
        rows.insert(1, ["  model-labelled (never scored)", *draft_counts])
    for name in classes[:max_class_count]:
        counts = [split["objects_per_class"][name] for split in splits.values()]
        rows.append([f"  {escape_control_characters(name)}", *counts])
    if len(classes) > max_class_count:
        rows.append([f"  and {len(classes) - max_class_count:,} more classes"])
    if any(split["crowds"] for split in splits.values()):
        rows.append(["crowds (not trained on)", *(split["crowds"] for split in splits.values())])
    sizes = [" / ".join(f"{size:.0f}" for size in split["box_sizes"]) for split in splits.values()]
    rows.append(["box size, px: min / median / max", *sizes])

    mask_status = "with masks" if any(split["masks"] for split in splits.values()) else "boxes only"
    alignment = ["left"] + ["right"] * len(splits)
    table = tabulate(
        rows, ["", *splits], colalign=alignment, disable_numparse=True, preserve_whitespace=True
    )
    lines = [f"{summary['format']} data, {len(classes):,} classes, {mask_status}", table]
    if pixel_range := summary["pixel_range"]:
        lines.append("Pixel values from {:g} to {:g} are scaled to 8 bits.".format(*pixel_range))
    if summary["validation_held_out"]:
        lines.append("The data has no validation split, so val is held out of the training images.")
    return "\n".join(lines + describe_problems(summary["problems"], max_problems_per_type))


def describe_problems(problems: list[dict[str, str]], max_problems_per_type: int) -> list[str]:
    """Format problems for the console, grouped by problem type.

    Args:
        problems: the `_asdict()` of each `Problem`.
        max_problems_per_type: the maximum number of problems to list for each problem type.

    Returns:
        The lines, with control characters escaped.
    """
    problems_by_type = defaultdict(list)
    for problem in problems:
        problems_by_type[problem["kind"]].append(problem)
    lines = [] if problems else ["No problems."]
    for problem_type, group in problems_by_type.items():
        lines.append(f"{problem_type.capitalize()} ({len(group):,}):")
        for problem in group[:max_problems_per_type]:
            prefix = "" if problem["file"] == "." else f"{problem['file']}: "
            lines.append("  " + escape_control_characters(prefix + problem["message"]))
        if (omitted_count := len(group) - max_problems_per_type) > 0:
            lines.append(f"  and {omitted_count:,} more; `accurate-rcnn check --json` lists all")
    return lines
