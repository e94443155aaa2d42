"""Selection of the images that `evaluate` scores."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import UserError
from .checks import describe_problems
from .holdout import NO_HISTORY, History, hold_out
from .merging import join_paths, merge_datasets
from .paths import infer_split, parse_split_name
from .problem_types import ProblemType
from .reading import read_dataset
from .records import Dataset


def read_test_data(
    paths: Sequence[Path],
    split: str | None,
    history: History = NO_HISTORY,
    open_images: bool = True,
) -> tuple[Dataset, str]:
    """Read and merge data sets for evaluation, and print their problems.

    Args:
        paths: the values of `--data`.
        split: the value of `--split`. None selects "val" if there is one, else "all".
        history: the checkpoint's images, which determine "val" for data without that split.
        open_images: as in `read_dataset`.

    Returns:
        The merged data set, and the name of the split to score.

    Raises:
        UserError: if `split` is None and there is no default among the splits.
    """
    lists = [split] if split and split != "all" and not parse_split_name(split) else []
    datasets = []
    for path in paths:
        dataset = read_dataset(join_paths([path]), open_images, lists)
        # Unlabelled images are irrelevant if no image is opened.
        problems = [
            problem
            for problem in dataset.problems
            if open_images or problem.kind != ProblemType.UNLABELLED_IMAGE
        ]
        if problems:
            print(
                "\n".join(
                    describe_problems(
                        [problem._asdict() for problem in problems], max_problems_per_type=3
                    )
                )
            )
        if "val" not in dataset.splits:
            needs_holdout = (
                parse_split_name(split or "") == "val" and infer_split(dataset.path.name) != "val"
            )
            if needs_holdout:
                dataset = hold_out(dataset if open_images else read_dataset(dataset.path), history)
            else:
                dataset = _select_unseen_images(dataset, history, is_default=split is None)
        datasets.append(dataset)
    if split or any("val" in dataset.splits for dataset in datasets):
        if not split:
            datasets = [
                dataset
                if dataset.has_named_splits or dataset.held_out
                else _convert_to_validation(dataset)
                for dataset in datasets
            ]
        return merge_datasets(join_paths(paths), datasets), split or "val"
    merged = merge_datasets(join_paths(paths), datasets)
    if len(merged.splits) > 1 or "test" in merged.splits:
        raise UserError(
            f"{merged.path} has no validation split. Choose one with --split: "
            f"{', '.join(merged.splits)}."
        )
    return merged, "all"


def read_held_out(paths: Sequence[Path]) -> Dataset:
    """Return the merged data sets at `paths`, with the "val" that a new run would hold out."""
    datasets = [hold_out(read_dataset(join_paths([path]))) for path in paths]
    return merge_datasets(join_paths(paths), datasets)


def _select_unseen_images(dataset: Dataset, history: History, is_default: bool) -> Dataset:
    """Set "val" to the images in `history.held_out`, else to those not trained on."""
    records = dataset.splits.get("train", [])
    if not {record.get("digest") for record in records}.isdisjoint(history.held_out):
        if is_default:
            print("Scoring the images that were held out of this model's training.")
        return hold_out(dataset, history)
    is_trained = history.find_trained(records)
    if not is_default or is_trained.all() or not is_trained.any():
        return dataset
    print(f"{is_trained.sum():,} images are left out, since the model was trained on them.")
    unseen_records = [record for record, is_seen in zip(records, is_trained) if not is_seen]
    return _convert_to_validation(replace(dataset, splits={"train": unseen_records}, held_out=True))


def _convert_to_validation(dataset: Dataset) -> Dataset:
    categories = {"val": dataset.categories.get("train", {})}
    return replace(dataset, splits={"val": dataset.splits["train"]}, categories=categories)
