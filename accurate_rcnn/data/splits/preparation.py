"""The steps from the data sets that were read to the splits of a training run."""

from collections.abc import Collection, Sequence

from ...errors import UserError
from ..problem_types import ProblemType
from ..reading.class_selection import build_class_map, map_classes
from ..records import Dataset, Problem, Record, Split
from .access import require_usable
from .copies import exclude_copies
from .history import NO_HISTORY, History
from .holdout import hold_out, move_to_validation


def select_classes(
    datasets: list[Dataset], items: Sequence[str], is_strict: bool = True
) -> list[Dataset]:
    """Apply `--classes` to data sets that are used together. See `build_class_map`."""
    classes = list(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    class_map = build_class_map(items, classes, is_strict)
    return [map_classes(dataset, class_map) for dataset in datasets]


def add_validation_split(sources: list[Dataset], history: History = NO_HISTORY) -> list[Dataset]:
    """Give the first source with reviewed labels a "val" split, so that later ones only add to it.

    Args:
        sources: the data sets of a repeated `--data`, in order.
        history: as in `hold_out`.

    Returns:
        `sources`, of which at most one has a new held-out split.
    """
    for index, source in enumerate(sources):
        if any(not record.get("is_draft") for record in source.splits.get("val", [])):
            break
        if any(not record.get("is_draft") for record in require_usable(source, "train")):
            _exclude_drafts(source)  # reports those of a "val" that is replaced
            return [*sources[:index], hold_out(source, history), *sources[index + 1 :]]
    return sources


def restore_validation_split(sources: list[Dataset], digests: Collection[str]) -> list[Dataset]:
    """Return `sources`, with the training images that have `digests` as "val" where none is."""
    held_out = set(digests)
    return [
        move_to_validation(source, held_out)
        if "val" not in source.splits
        and any(record.get("digest") in held_out for record in source.splits.get("train", []))
        else source
        for source in sources
    ]


def clean_training_split(dataset: Dataset, test_splits: Sequence[Split] = ()) -> None:
    """Remove from "train" the unusable drafts and the copies of evaluation images.

    Args:
        dataset: modified in place.
        test_splits: evaluation images of other data sets, besides its own "val" and "test".
    """
    _exclude_drafts(dataset)
    for name in ("val", "test"):
        exclude_copies(dataset, name, dataset.splits.get(name, []))
    for split in test_splits:
        exclude_copies(dataset, "validation", split.with_classes(dataset.classes).records)


def _exclude_drafts(dataset: Dataset) -> None:
    all_records = [record for records in dataset.splits.values() for record in records]
    reviewed_digests = {record["digest"] for record in all_records if not record.get("is_draft")}

    def is_usable(record: Record, split: str) -> bool:
        if not record.get("is_draft"):
            return True
        if split in ("val", "test"):
            reason = "Its labels are a model's, so it is not scored."
        elif record["digest"] in reviewed_digests:
            reason = "It also has reviewed labels, which are used instead."
        elif not record["annotations"]:
            reason = "A model found nothing in it, which does not make it background."
        else:
            return True
        dataset.report_image(ProblemType.MODEL_LABELLED, record, reason)
        return False

    for split, records in list(dataset.splits.items()):
        dataset.splits[split] = [record for record in records if is_usable(record, split)]


def restore_training_split(dataset: Dataset, split: str, digests: Collection[str]) -> None:
    """Reduce `split` to the images with `digests`, with which a resumed run started."""
    records = dataset.splits[split]
    dataset.splits[split] = [record for record in records if record["digest"] in digests]
    if not dataset.splits[split]:
        raise UserError(
            f"{dataset.path} has none of the images that the run started with. Restore them, or "
            "start a new run with this one as MODEL.WEIGHTS."
        )
    if count := len(records) - len(dataset.splits[split]):
        message = (
            f"{count:,} {split} images are left out, since the run did not start with them. To "
            "train on them, start a new run with this one as MODEL.WEIGHTS."
        )
        dataset.problems.append(Problem(ProblemType.CHANGED_SINCE_START, ".", message))
