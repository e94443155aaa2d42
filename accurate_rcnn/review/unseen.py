"""Selection of the images that none of several models was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from ..checkpoint import Checkpoint
from ..data.catalog import parse_name, read_datasets
from ..data.records import Record, Split
from ..data.selection import read_test_data
from ..data.splits.access import build_split
from ..data.splits.history import History, merge_image_keys
from ..errors import UserError, format_names
from ..evaluation.detections import GroundTruthArrays


class UnseenImages(NamedTuple):
    split: Split
    excluded_count: int
    warnings: list[str]


def select_unseen_images(
    checkpoints: Mapping[str, Checkpoint], data_paths: Sequence[Path], split_name: str | None
) -> UnseenImages:
    """Remove every model's training images, and their copies, from the candidates.

    Args:
        checkpoints: by run name.
        data_paths, split_name: the candidates. By default they are all runs' validation images.

    Raises:
        UserError: if no labelled object remains.
    """
    histories = {name: checkpoint.get_history() for name, checkpoint in checkpoints.items()}
    keys = merge_image_keys(*(x.trained_on for x in histories.values()))
    history = History((), keys, list(histories.values())[-1].classes)
    unrecorded_names = [name for name, x in histories.items() if not len(x.trained_on)]
    warnings = []
    if data_paths:
        split = build_split(*read_test_data(data_paths, split_name, history))
        is_unseen = ~history.find_trained(split.records, split.classes)
        if unrecorded_names:
            warnings.append(
                f"The training images of {format_names(unrecorded_names)} are not recorded. If "
                "they are among these, the scores are too high."
            )
    else:
        splits = {name: _read_validation_split(name, x) for name, x in checkpoints.items()}
        split = _merge_splits(list(splits.values()))
        is_unseen = ~history.find_trained(split.records, split.classes)
        # Of a run without a record, only its own validation images are known to be unseen.
        for name in unrecorded_names:
            digests = {record["digest"] for record in splits[name].records}
            is_unseen &= [record["digest"] in digests for record in split.records]
    split = replace(split, records=list(compress(split.records, is_unseen)))
    if all(GroundTruthArrays.from_record(record).ignored.all() for record in split.records):
        raise UserError(
            f"{split.name} has no labelled image that is new to every run. Name other images "
            "with --data and --split."
        )
    return UnseenImages(split, int((~is_unseen).sum()), warnings)


def _read_validation_split(run_name: str, checkpoint: Checkpoint) -> Split:
    config = checkpoint.config or {}
    names = config.get("DATASETS.TEST", ())
    try:
        if not (parts := names and parse_name(names[0])):
            raise UserError("It names no directory.")
        history = checkpoint.get_history()
        # The training set's name tells a held-out split from a whole directory.
        related_names = [
            x for x in config.get("DATASETS.TRAIN", ()) if x.startswith(f"{parts[0]}:")
        ]
        datasets = read_datasets((), [*related_names, names[0]], None, history, history.classes)
        return build_split(datasets[parts[0]], parts[1])
    except UserError as error:
        raise UserError(
            f"Cannot read the validation set of {run_name}. {error}\nName the images with --data."
        ) from None


def _merge_splits(splits: list[Split]) -> Split:
    """Return each image once. It has the labels of the last split, which are likely the newest."""
    classes, records_by_digest = list[str](), dict[str, Record]()
    for split in splits:
        split = split.with_classes(classes)
        classes = split.classes
        records_by_digest |= {record["digest"]: record for record in split.records}
    name = ", ".join(dict.fromkeys(split.name for split in splits))
    return Split(name, list(records_by_digest.values()), classes, {})
