"""Selection of the images that `evaluate` scores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from ..errors import UserError
from .checks.summary import describe_problems
from .paths import infer_split, parse_split_name
from .problem_types import ProblemType
from .reading.dataset import read_dataset
from .reading.merging import join_paths, merge_datasets
from .records import Dataset
from .splits.history import NO_HISTORY, History
from .splits.holdout import find_held_out, move_to_validation, read_split_file
from .splits.preparation import add_validation_split, restore_validation_split, select_classes


def read_test_data(
    paths: Sequence[Path],
    split: str | None,
    history: History = NO_HISTORY,
    classes: Sequence[str] = (),
    open_images: bool = True,
) -> tuple[Dataset, str]:
    """Read and merge data sets for evaluation, and print their problems.

    Args:
        paths: the values of `--data`.
        split: the value of `--split`. None selects "val" if there is one, else "all".
        history: the checkpoint's images, which determine "val" for data without that split.
        classes: the items of `--classes`. By default, those of `history` that the data has.
        open_images: as in `read_dataset`.

    Returns:
        The merged data set, and the name of the split to score.

    Raises:
        UserError: if `split` is None and there is no default among the splits.
    """
    split_name = parse_split_name(split or "") or split
    lists = [split] if split and split != "all" and not parse_split_name(split) else []
    sources = [read_dataset(join_paths([path]), open_images, lists) for path in paths]
    for source in sources:
        # Unlabelled images are irrelevant if no image is opened.
        if problems := [
            problem._asdict()
            for problem in source.problems
            if open_images or problem.kind != ProblemType.UNLABELLED_IMAGE
        ]:
            print("\n".join(describe_problems(problems, max_problems_per_type=3)))
    # `--data export/valid --split val` means the whole directory.
    needs_holdout = split_name == "val" and not (
        "val" in sources[0].splits or infer_split(sources[0].path.name) == "val"
    )
    if needs_holdout and not open_images:
        sources = [read_dataset(source.path) for source in sources]
    sources = select_classes(sources, classes or history.classes, is_strict=bool(classes))
    if split_name == "train" and history.held_out:
        sources = restore_validation_split(sources, history.held_out)
    elif not split or (split_name == "val" and (history.held_out or not needs_holdout)):
        sources = _select_unseen_images(sources, history, is_default=not split)
    if needs_holdout and not any(source.held_out for source in sources):
        sources = add_validation_split(sources, history)
    merged = merge_datasets(join_paths(paths), sources)
    if split or "val" in merged.splits:
        return merged, split or "val"
    if len(merged.splits) > 1 or "test" in merged.splits:
        raise UserError(
            f"{merged.path} has no validation split. Choose one with --split: "
            f"{', '.join(merged.splits)}."
        )
    return merged, "all"


def iterate_held_out(
    paths: Sequence[Path], classes: Sequence[str], results_path: Path
) -> Iterator[Dataset]:
    """Yield the merged data at `paths` with each "val" that a results file may belong to.

    These are the images in a `split.json` beside the file or in its run directory, and last those
    that a new run would hold out.
    """
    sources = select_classes([read_dataset(join_paths([path])) for path in paths], classes)
    for directory in results_path.absolute().parents[:4]:
        if digests := read_split_file(directory):
            yield merge_datasets(join_paths(paths), restore_validation_split(sources, digests))
    yield merge_datasets(join_paths(paths), add_validation_split(sources))


def _select_unseen_images(
    sources: list[Dataset], history: History, is_default: bool
) -> list[Dataset]:
    """Make the images that the model was not trained on the "val" of each source without one."""
    unseen = [
        None if "val" in source.splits else _find_unseen_digests(source, history)
        for source in sources
    ]
    has_validation = any("val" in source.splits for source in sources)
    # If the model knows none of the images or all of them, all are scored.
    if not has_validation and (unseen in ([None] * len(sources), [set()] * len(sources))):
        return sources
    selected = []
    for source, digests in zip(sources, unseen):
        if digests is not None:
            source = move_to_validation(source, digests)
            if count := len(source.splits["train"]):
                print(f"{count:,} images are left out, since the model was trained on them.")
        elif is_default and not source.has_named_splits:
            categories = {"val": source.categories.get("train", {})}
            source = replace(source, splits={"val": source.splits["train"]}, categories=categories)
        selected.append(source)
    return selected


def _find_unseen_digests(source: Dataset, history: History) -> set[str] | None:
    """Return the "train" images that are new to the model, or None if it knows none of them."""
    records = source.splits.get("train", [])
    if not all("digest" in record for record in records):
        return None
    if not len(history.trained_on):
        # The checkpoint records only its held-out images, and was trained on those beside them.
        return find_held_out(records, history) or None
    is_trained = history.find_trained(records, source.classes)
    digests = {record["digest"] for record in records}
    if not is_trained.any() and digests.isdisjoint(history.held_out):
        return None
    trained_digests = {record["digest"] for record in compress(records, is_trained)}
    return digests - trained_digests.difference(history.held_out)
