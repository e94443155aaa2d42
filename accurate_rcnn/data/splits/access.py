"""Selection of a split's records by its name."""

from collections import Counter
from pathlib import Path
from shlex import quote

from ...errors import UserError
from ..paths import get_suffix, infer_split, parse_split_name
from ..problem_types import SKIPPED_DATA_TYPES
from ..reading.file_index import walk_files
from ..records import Dataset, Record, Split, assign_category_ids


def select_split(dataset: Dataset, name: str) -> list[Record]:
    """Return the records of a split.

    Args:
        dataset: the data set.
        name: a key of `dataset.splits`, a synonym such as "valid", "trainval", or "all".

    Returns:
        The records. Unions have each image once.

    Raises:
        UserError: if there is no such split.
    """
    split_name, splits = parse_split_name(name) or name, dataset.splits
    if split_name in splits:
        return splits[split_name]
    # `roboflow/test:test` names the directory itself.
    is_entire_dataset = not dataset.has_named_splits and split_name == infer_split(
        dataset.path.name
    )
    if split_name == "all" or is_entire_dataset or (split_name == "trainval" and "train" in splits):
        selected_splits = [
            records
            for key, records in splits.items()
            if split_name != "trainval" or key in ("train", "val")
        ]
        return list(
            {
                record["file_name"]: record for records in selected_splits for record in records
            }.values()
        )
    if split_name == "train":
        raise UserError(describe_missing_training_split(dataset))
    raise UserError(f"{dataset.path} has no split '{name}'. It has: {', '.join(splits)}, all.")


def describe_missing_training_split(dataset: Dataset) -> str:
    """Return a message that `dataset` has no "train", with an option that would select one."""
    # Suggest a directory or COCO file that is named after a split and contains its labels.
    if dataset.format == "COCO" and dataset.path.is_dir():
        files = [Path(path) for path in walk_files(dataset.path) if get_suffix(path) == ".json"]
        candidates = [file.parent if infer_split(file.parent.name) else file for file in files]
    else:
        candidates = [Path(path.name) for path in sorted(dataset.path.glob("*/"))]
    split_paths = [candidate.as_posix() for candidate in candidates if infer_split(candidate.name)]
    example = (
        f"train_net.py ... DATASETS.TRAIN {quote(f'{dataset.path}:{next(iter(dataset.splits))}')}"
    )
    if split_paths:
        suggested_path = min(split_paths, key=lambda candidate: infer_split(candidate) != "val")
        example = f"--data {quote(str(dataset.path / suggested_path))}"
    return (
        f"{dataset.path} has no training split, only {' and '.join(dataset.splits)}. "
        f"Name the images to train on, as in: {example}"
    )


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
