"""Holding out a validation split."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from pathlib import Path

from ...errors import UserError
from ...utils.files import read_json, write_json
from ...utils.output_directory import claim_paths, list_generated_paths
from ..records import Dataset, Record, get_training_annotations
from .access import select_split
from .grouping import group_related_images, split_into_segments
from .history import NO_HISTORY, History

_HELD_OUT_FRACTION, _MAX_HELD_OUT_COUNT = 0.2, 1000
_SEGMENT_COUNT = 25
SPLIT_NAME = "split.json"


def hold_out(dataset: Dataset, history: History = NO_HISTORY) -> Dataset:
    """Move some of the training images to a new "val" split.

    These are the images in `history.held_out`, or else about a fifth, chosen deterministically and
    preferably among images not in `history.trained_on`. Related images stay in one split, and
    model-labelled ones in "train".

    Args:
        dataset: a data set with a "train" split. It is not modified.
        history: that of the checkpoint which is trained further or evaluated.

    Returns:
        A copy of `dataset` with "val" and with `held_out` set.

    Raises:
        UserError: if there are too few distinct images.
    """
    records = [record for record in select_split(dataset, "train") if not record.get("is_draft")]
    digests = find_held_out(records, history)
    if not digests and records and len(history.trained_on):
        # Each attempt avoids fewer images: all of a fixed camera's resemble its training images.
        for is_avoided in (
            (is_trained := history.find_trained(records, dataset.classes))
            | history.find_similar(records),
            is_trained,
        ):
            digests = digests or _select_digests(records, list(compress(records, is_avoided)))
    if not digests and records:
        digests = _select_digests(records, [])
    if not digests:
        raise UserError(
            f"{dataset.path} has too few different images to hold some out for validation. "
            "Add more, or name a validation set with --val."
        )
    return move_to_validation(dataset, digests)


def find_held_out(records: list[Record], history: History) -> set[str]:
    """Return the digests of `history.held_out` among `records`, unless very few are there."""
    digests = {record["digest"] for record in records}.intersection(history.held_out)
    is_stray = 2 * len(digests) < len(history.held_out) and 4 * len(digests) < _get_target_count(
        records
    )
    return set() if is_stray else digests


def move_to_validation(dataset: Dataset, digests: set[str]) -> Dataset:
    """Return a copy of `dataset` whose "val" is the training images that have `digests`."""
    records = dataset.splits["train"]
    splits = {
        "train": [record for record in records if record["digest"] not in digests],
        "val": [record for record in records if record["digest"] in digests],
    }
    return replace(
        dataset,
        splits=splits | {name: x for name, x in dataset.splits.items() if name not in splits},
        categories=dataset.categories | {"val": dataset.categories.get("train", {})},
        problems=list(dataset.problems),
        held_out=True,
    )


def write_split_file(directory: Path, records: Iterable[Record]) -> None:
    """Write the digest of each held-out image by its path to `directory`'s `split.json`."""
    claim_paths(directory, [SPLIT_NAME], may_exist=True)
    write_json(directory / SPLIT_NAME, {"val": {x["file_name"]: x["digest"] for x in records}})


def read_split_file(directory: Path) -> set[str]:
    """Return the digests in `directory`'s `split.json`, or none if we did not write one."""
    if SPLIT_NAME not in list_generated_paths(directory) or not (directory / SPLIT_NAME).is_file():
        return set()
    return set(read_json(directory / SPLIT_NAME)["val"].values())


def _get_target_count(records: list[Record]) -> int:
    return min(max(round(len(records) * _HELD_OUT_FRACTION), 1), _MAX_HELD_OUT_COUNT)


def _select_digests(records: list[Record], avoided_records: list[Record]) -> set[str]:
    """Return the digests of whole groups of related images, or if too few, of their segments."""
    target_count, groups = _get_target_count(records), group_related_images(records)
    avoided_digests = {record["digest"] for record in avoided_records}
    # Within one clip or fixed camera, contiguous segments minimise the overlap with training.
    segment_size = min(max(len(records) // _SEGMENT_COUNT, 1), _MAX_HELD_OUT_COUNT // 10)
    for max_size in (min(len(records) // 2, 2 * _MAX_HELD_OUT_COUNT), segment_size):
        segments = [
            segment
            for group in groups
            for segment in (
                split_into_segments(group, segment_size) if len(group) > max_size else [group]
            )
        ]
        digests = _select_groups(segments, target_count, avoided_digests)
        if 4 * len(digests) >= target_count:
            break
    return digests


def _select_groups(
    groups: list[list[Record]], target_count: int, excluded_digests: set[str]
) -> set[str]:
    """Return the digests of groups in hash order. Every class keeps a group in training."""
    summaries = [
        (
            [record["digest"] for record in group],
            {
                annotation["category_id"]
                for record in group
                for annotation in get_training_annotations(record)
            },
        )
        for group in groups
    ]
    summaries.sort(key=lambda summary: hashlib.sha256(min(summary[0]).encode()).digest())
    group_counts = Counter(label for _, labels in summaries for label in labels)
    digests: list[str] = []
    for group_digests, labels in summaries:
        # The first group must have objects, or there would be nothing to score.
        is_eligible = (
            len(digests) + len(group_digests) <= 1.5 * target_count if digests else bool(labels)
        )
        if (
            is_eligible
            and excluded_digests.isdisjoint(group_digests)
            and all(group_counts[label] > 1 for label in labels)
        ):
            group_counts.subtract(labels)
            digests += group_digests
            if len(digests) >= target_count:
                break
    return set(digests)
