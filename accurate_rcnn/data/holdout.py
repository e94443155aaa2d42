"""Holding out a validation split, and excluding evaluation images from training."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from .fingerprints import KEY_SIZE, compute_image_keys, find_copies, iterate_matches
from .paths import get_stem
from .problem_types import ProblemType
from .records import Dataset, Problem, Record, get_training_annotations
from .splits import select_split

_HELD_OUT_FRACTION, _MAX_HELD_OUT_COUNT = 0.2, 1000
# Images are compared for similarity in windows of this many, in the order of their names.
_WINDOW_SIZE, _WINDOW_OVERLAP = 1024, 64
_MIN_CORRELATION = 0.8
_SEGMENT_COUNT = 25
_FRAME_NAME = re.compile(r"(.+?(?:frame|[._](?:mp4|mov|avi|mkv|webm)))[-_ .]*\d", re.IGNORECASE)


class History(NamedTuple):
    """The images that a checkpoint was validated and trained on."""

    held_out: Collection[str] = ()  # the digests of its held-out images
    trained_on: np.ndarray = np.zeros((0, KEY_SIZE), np.uint8)  # see `compute_image_keys`

    def find_trained(self, records: list[Record]) -> np.ndarray:
        """Return bool [N]: whether the model was trained on each record's image or on a copy."""
        return find_copies(compute_image_keys(records), self.trained_on).trained_indices >= 0


NO_HISTORY = History()


def exclude_from_training(dataset: Dataset, split: str, records: list[Record]) -> None:
    """Remove each copy of an evaluation image from "train", and report it as a problem.

    Args:
        dataset: modified in place.
        split: the name of the evaluation split, for the messages.
        records: the evaluation records.
    """
    if not (training_records := dataset.splits.get("train")) or not records:
        return
    copies = find_copies(*map(compute_image_keys, (records, training_records))).scored_indices
    root = dataset.directory
    for index in np.flatnonzero(copies >= 0):
        pair = training_records[index], records[copies[index]]
        name, scored_name = (os.path.relpath(record["file_name"], root) for record in pair)
        message = f"It is also the {split} image {scored_name}, so it is not trained on."
        dataset.problems.append(Problem(ProblemType.IMAGE_IN_TWO_SPLITS, name, message))
    dataset.splits["train"] = [
        record for record, copy_index in zip(training_records, copies) if copy_index < 0
    ]


def exclude_evaluation_splits(dataset: Dataset) -> None:
    """`exclude_from_training` for `dataset`'s own "val" and "test"."""
    for split in ("val", "test"):
        exclude_from_training(dataset, split, dataset.splits.get(split, []))


def hold_out(dataset: Dataset, history: History = NO_HISTORY) -> Dataset:
    """Move some of the training images to a new "val" split.

    These are the images in `history.held_out`, or else about a fifth, chosen deterministically and
    preferably among images not in `history.trained_on`. Related images stay in one split.

    Args:
        dataset: a data set with a "train" split. It is not modified.
        history: that of the checkpoint which is trained further or evaluated.

    Returns:
        A copy of `dataset` with "val" and with `held_out` set.

    Raises:
        UserError: if there are too few distinct images.
    """
    records = select_split(dataset, "train")
    digests = {record["digest"] for record in records}.intersection(history.held_out)
    if not digests and records and len(history.trained_on):
        digests = _select_digests(records, history.find_trained(records))
    if not digests and records:
        digests = _select_digests(records, np.zeros(len(records), bool))
    if not digests:
        raise UserError(
            f"{dataset.path} has too few different images to hold some out for validation. "
            "Add more, or name a validation set with --val."
        )
    train = [record for record in records if record["digest"] not in digests]
    val = [record for record in records if record["digest"] in digests]
    other_splits = {name: split for name, split in dataset.splits.items() if name != "train"}
    dataset = replace(
        dataset,
        splits={"train": train, "val": val} | other_splits,
        categories=dataset.categories | {"val": dataset.categories.get("train", {})},
        problems=list(dataset.problems),
        held_out=True,
    )
    exclude_from_training(dataset, "val", val)
    return dataset


def _select_digests(records: list[Record], is_trained: np.ndarray) -> set[str]:
    """Return the digests of whole groups of related images, or if too few, of their segments."""
    target_count = min(max(round(len(records) * _HELD_OUT_FRACTION), 1), _MAX_HELD_OUT_COUNT)
    trained_digests = {
        record["digest"] for record, is_excluded in zip(records, is_trained) if is_excluded
    }
    groups = _group_related_images(records)
    # Within one clip or fixed camera, contiguous segments minimise the overlap with training.
    segment_size = min(max(len(records) // _SEGMENT_COUNT, 1), _MAX_HELD_OUT_COUNT // 10)
    for max_size in (min(len(records) // 2, 2 * _MAX_HELD_OUT_COUNT), segment_size):
        segments = [
            segment
            for group in groups
            for segment in (
                _split_into_segments(group, segment_size) if len(group) > max_size else [group]
            )
        ]
        digests = _select_groups(segments, target_count, trained_digests)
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


def get_clip_name(path: str) -> str | None:
    """Return the video name in a path such as `a_frame0007.jpg` or `a_mp4-7.jpg`, else None."""
    match = _FRAME_NAME.match(get_stem(path))
    return match[1] if match else None


def _group_related_images(records: list[Record]) -> list[list[Record]]:
    """Return the connected components of copies, frames of one clip and similar images."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    records = sorted(records, key=lambda record: _get_natural_sort_key(record["file_name"]))
    keys, first_indices = compute_image_keys(records), dict[str, int]()
    edges = [
        (index, first_indices.setdefault(name, index))
        for index, record in enumerate(records)
        for name in _list_origin_names(record)
    ]
    for start in range(0, len(records), _WINDOW_SIZE - _WINDOW_OVERLAP):
        window = slice(start, start + _WINDOW_SIZE)
        is_similar = _compare_previews(records[window])
        for row, columns, _ in iterate_matches(keys[window], keys[window]):
            is_similar[row, columns] = True
        labels = connected_components(coo_array(is_similar), directed=False)[1]
        first_rows = np.unique(labels, return_index=True)[1][labels]
        edges += enumerate((first_rows + start).tolist(), start)
    graph = coo_array((np.ones(len(edges)), tuple(np.array(edges).T)), (len(records),) * 2)
    groups = defaultdict(list)
    for record, label in zip(records, connected_components(graph, directed=False)[1].tolist()):
        groups[label].append(record)
    return list(groups.values())


def _split_into_segments(records: list[Record], size: int) -> Iterator[list[Record]]:
    """Yield segments of about `size` records. Copies of one source image stay in one segment."""
    origins, sources = dict[str, str](), defaultdict(list)
    for record in records:
        names = _list_origin_names(record, with_clip=False)
        origin = next((origins[name] for name in names if name in origins), names[0])
        origins |= dict.fromkeys(names, origin)
        sources[origin].append(record)
    for segment in batched(sources.values(), max(size * len(sources) // len(records), 1)):
        yield [record for source in segment for record in source]


def _list_origin_names(record: Record, with_clip: bool = True) -> list[str]:
    """Return keys for the record's file, source image and clip. Related images share a key."""
    path, names = record["file_name"], [record["digest"]]
    # Roboflow calls the augmented copies of an image NAME.rf.HASH.
    if ".rf." in (name := get_stem(path)):
        names.append(f"source {name.partition('.rf.')[0]}")
    if with_clip and (clip_name := get_clip_name(path)):
        names.append(f"clip {clip_name}")
    return names


def _get_natural_sort_key(path: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), path)


def _compare_previews(records: list[Record]) -> np.ndarray:
    """Return bool [N, N]: whether two 16x16 previews correlate, as after a small shift."""
    from scipy.ndimage import uniform_filter

    values = np.frombuffer(b"".join(record["preview"] for record in records), np.uint8)
    previews = values.reshape(-1, 16, 16).astype(np.float32)
    vectors = (previews - uniform_filter(previews, (1, 7, 7))).reshape(len(records), -1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)
    return vectors @ vectors.T > _MIN_CORRELATION
