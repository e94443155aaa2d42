"""The problems of a data set's classes and splits as a whole."""

import re
from collections import Counter, defaultdict
from itertools import chain

from ...errors import format_names
from ..paths import normalize_name, parse_split_name
from ..problem_types import ProblemType
from ..records import Dataset, Problem, Record, get_training_annotations
from ..splits.access import describe_missing_training_split, select_split
from ..splits.grouping import find_clips


def find_problems(dataset: Dataset) -> list[Problem]:
    """Return `dataset.problems`, followed by the problems of its classes and splits."""
    problems = dataset.problems + _find_missing_classes(dataset) + _find_shared_images(dataset)
    problems += _find_shared_clips(dataset) + _find_instance_suffixes(dataset)
    spellings = defaultdict(list)
    for name in dataset.classes:
        spellings[normalize_name(name)].append(name)
    for names in spellings.values():
        if len(names) > 1:
            listing = format_names(map(repr, names))
            message = f"{listing} are separate classes that differ only in case."
            problems.append(Problem(ProblemType.SIMILAR_CLASS_NAMES, ".", message))
    if "train" not in dataset.splits:
        message = describe_missing_training_split(dataset)
        problems.append(Problem(ProblemType.NO_TRAINING_SPLIT, ".", message))
    return problems


def count_objects_per_class(records: list[Record]) -> Counter[int]:
    return Counter(x["category_id"] for record in records for x in get_training_annotations(record))


def _find_missing_classes(dataset: Dataset) -> list[Problem]:
    problems = []
    for split, records in dataset.splits.items():
        counts = count_objects_per_class(records)
        if missing_classes := [x for label, x in enumerate(dataset.classes) if not counts[label]]:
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
    repeated_labels, cooccurring_bases = set(), set()
    for record in chain(*dataset.splits.values()) if labels_by_base else ():
        counts = count_objects_per_class([record])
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
