"""Data set checks and summaries, as printed by `accurate-rcnn check`."""

import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from tabulate import tabulate

from ..errors import UserError, escape_control_characters, format_names
from .grouping import find_clips
from .paths import normalize_name, parse_split_name
from .problem_types import SKIPPED_DATA_TYPES, ProblemType
from .records import (
    Dataset,
    Problem,
    Record,
    Split,
    assign_category_ids,
    get_pixel_range,
    get_training_annotations,
    has_masks,
)
from .splits import describe_missing_training_split, select_split


def find_problems(dataset: Dataset) -> list[Problem]:
    """Return `dataset.problems`, followed by the problems of its classes and splits."""
    problems = dataset.problems + _find_missing_classes(dataset) + _find_shared_images(dataset)
    problems += _find_shared_clips(dataset) + _find_instance_suffixes(dataset)
    spellings = defaultdict(list)
    for name in dataset.classes:
        spellings[normalize_name(name)].append(name)
    for names in spellings.values():
        if len(names) > 1:
            message = (
                f"{format_names(map(repr, names))} are separate classes that differ only in case."
            )
            problems.append(Problem(ProblemType.SIMILAR_CLASS_NAMES, ".", message))
    if "train" not in dataset.splits:
        problems.append(
            Problem(ProblemType.NO_TRAINING_SPLIT, ".", describe_missing_training_split(dataset))
        )
    return problems


def _count_objects_per_class(records: list[Record]) -> Counter[int]:
    return Counter(
        annotation["category_id"]
        for record in records
        for annotation in get_training_annotations(record)
    )


def _find_missing_classes(dataset: Dataset) -> list[Problem]:
    problems = []
    for split, records in dataset.splits.items():
        counts = _count_objects_per_class(records)
        if missing_classes := [
            name for label, name in enumerate(dataset.classes) if not counts[label]
        ]:
            effect = "learned" if split == "train" else "scored"
            names = format_names(map(repr, missing_classes), 30)
            message = f"{split} has no {names}, which cannot be {effect} there."
            problems.append(Problem(ProblemType.CLASS_MISSING_FROM_SPLIT, ".", message))
    return problems


def _find_shared_images(dataset: Dataset) -> list[Problem]:
    problems = []
    first_occurrences: dict[str, tuple[str, Record]] = {}
    for split in filter(parse_split_name, dataset.splits):
        for record in dataset.splits[split]:
            key = record.get("digest", record["file_name"])
            other_split, other = first_occurrences.setdefault(key, (split, record))
            if other_split != split:
                message = (
                    f"This {split} image is also in {other_split}, as "
                    f"{dataset.get_relative_path(other)}, which makes scores too high."
                )
                path = dataset.get_relative_path(record)
                problems.append(Problem(ProblemType.IMAGE_IN_TWO_SPLITS, path, message))
    return problems


def _find_shared_clips(dataset: Dataset) -> list[Problem]:
    clips = find_clips(select_split(dataset, "all"))
    clip_names = {
        split: set(filter(None, (clips.get(record["file_name"]) for record in records)))
        for split, records in dataset.splits.items()
    }
    return [
        Problem(
            ProblemType.CLIP_IN_TWO_SPLITS,
            ".",
            f"train and {split} both have frames of {format_names(sorted(shared_clips))}, "
            "which makes scores too high. Keep each clip in one split.",
        )
        for split in ("val", "test")
        if (shared_clips := clip_names.get(split, set()) & clip_names.get("train", set()))
    ]


def _find_instance_suffixes(dataset: Dataset) -> list[Problem]:
    """Report classes such as `car-1` and `car-2` that never occur twice in one image."""
    labels_by_base = defaultdict(set)
    for label, name in enumerate(dataset.classes):
        if match := re.fullmatch(r"(.*[^\W\d_])[-_ ]?\d{1,3}", name):
            labels_by_base[match[1]].add(label)
    records = (
        [record for split in dataset.splits.values() for record in split] if labels_by_base else []
    )
    repeated_labels, cooccurring_bases = set(), set()
    for record in records:
        counts = _count_objects_per_class([record])
        repeated_labels |= {label for label in counts if counts[label] > 1}
        cooccurring_bases |= {
            base for base, labels in labels_by_base.items() if len(labels & counts.keys()) > 1
        }
    return [
        Problem(
            ProblemType.NUMBERED_CLASS_NAMES,
            ".",
            f"{format_names(repr(dataset.classes[label]) for label in sorted(labels))} are "
            f"separate classes. If the suffixes only count the instances, rename them to '{base}'.",
        )
        for base, labels in labels_by_base.items()
        if base in cooccurring_bases and labels.isdisjoint(repeated_labels)
    ]


def require_usable(dataset: Dataset, split: str) -> list[Record]:
    """Return the records of `split`, unless it is empty or most of its images were skipped.

    Args:
        dataset: the data set.
        split: a name that `select_split` accepts.

    Returns:
        The split's records.

    Raises:
        UserError: with the four most frequent types of problem that caused the skipping.
    """
    records = select_split(dataset, split)
    key = parse_split_name(split) or split
    skipped_count = (
        dataset.skipped_counts.get(key, 0)
        if key in dataset.splits
        else sum(dataset.skipped_counts.values())
    )
    if records and skipped_count <= len(records):
        return records
    causes = [
        problem
        for problem in dataset.problems
        if problem.kind in SKIPPED_DATA_TYPES or not skipped_count
    ]
    type_counts = Counter(problem.kind for problem in causes)
    examples = {problem.kind: problem for problem in reversed(causes)}
    lines = [
        f"  {problem_type} ({count:,}): "
        f"{examples[problem_type].file}: {examples[problem_type].message}"
        for problem_type, count in type_counts.most_common(4)
    ]
    summary = (
        f"Only {len(records):,} of the {len(records) + skipped_count:,} {split} images in "
        f"{dataset.path} can be used."
    )
    raise UserError("\n".join([summary, *lines]))


def build_split(dataset: Dataset, split: str, is_scored: bool = True) -> Split:
    """Return `split` of `dataset` as a `Split`, after the checks of `require_usable`.

    Args:
        is_scored: whether it serves as ground truth, which excludes model-labelled images.
    """
    records = require_usable(dataset, split)
    if is_scored and not (records := [x for x in records if not x.get("is_draft")]):
        raise UserError(
            f"Every {split} image of {dataset.path} is model-labelled, so none can be scored. "
            "Correct their labels first."
        )
    split_categories = dataset.categories.get(parse_split_name(split) or split)
    categories = split_categories or next(filter(None, dataset.categories.values()), None)
    is_2007 = "voc2007" in records[0]["file_name"].lower()
    year = (2007 if is_2007 else 2012) if dataset.format == "VOC" else None
    name = f"{dataset.path}:{split}"
    is_held_out = dataset.held_out and parse_split_name(split) == "val"
    return Split(
        name,
        records,
        dataset.classes,
        categories or assign_category_ids(dataset.classes),
        year,
        dataset.keypoint_names,
        is_held_out,
        dataset.class_map,
    )


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the counts and problems of `dataset`, as `check --json` prints them."""
    return {
        "format": dataset.format,
        "classes": dataset.classes,
        "splits": {
            name: _summarize_split(dataset, records) for name, records in dataset.splits.items()
        },
        "validation_held_out": dataset.held_out,
        "pixel_range": get_pixel_range(
            record for split in dataset.splits.values() for record in split
        ),
        "problems": [problem._asdict() for problem in find_problems(dataset)],
    }


def _summarize_split(dataset: Dataset, records: list[Record]) -> dict[str, Any]:
    counts = _count_objects_per_class(records)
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
    boxes = (
        annotation["bbox"] for record in records for annotation in get_training_annotations(record)
    )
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
        rows.append(
            [
                f"  {escape_control_characters(name)}",
                *(split["objects_per_class"][name] for split in splits.values()),
            ]
        )
    if len(classes) > max_class_count:
        rows.append([f"  and {len(classes) - max_class_count:,} more classes"])
    if any(split["crowds"] for split in splits.values()):
        rows.append(["crowds (not trained on)", *(split["crowds"] for split in splits.values())])
    sizes = [" / ".join(f"{size:.0f}" for size in split["box_sizes"]) for split in splits.values()]
    rows.append(["box size, px: min / median / max", *sizes])

    mask_status = "with masks" if any(split["masks"] for split in splits.values()) else "boxes only"
    lines = [f"{summary['format']} data, {len(classes):,} classes, {mask_status}"]
    alignment = ["left"] + ["right"] * len(splits)
    lines.append(
        tabulate(
            rows, ["", *splits], colalign=alignment, disable_numparse=True, preserve_whitespace=True
        )
    )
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
        if len(group) > max_problems_per_type:
            lines.append(
                f"  and {len(group) - max_problems_per_type:,} more; `accurate-rcnn check "
                f"--json` lists all"
            )
    return lines
