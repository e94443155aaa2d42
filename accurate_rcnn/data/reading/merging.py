"""Merging of data sets, for a repeated `--data`."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..records import Dataset, Record, Split
from .building import make_ids_unique

_SEPARATOR = " + "


def join_paths(paths: Sequence[Path]) -> str:
    """Return the absolute, de-duplicated `paths` as one string, for use in a config."""
    return _SEPARATOR.join(dict.fromkeys(os.path.abspath(path) for path in paths))


def split_paths(path: str) -> list[str]:
    """Return the paths that `join_paths` joined into `path`. An existing `path` is not split."""
    first_path, *other_paths = path.split(_SEPARATOR + os.sep)
    return [path] if os.path.exists(path) else [first_path, *(os.sep + x for x in other_paths)]


def merge_datasets(path: str, datasets: list[Dataset]) -> Dataset:
    """Merge data sets split by split. Classes are matched by name.

    Args:
        path: the result of `join_paths` for their paths.
        datasets: one or more data sets.

    Returns:
        The merged data set, or `datasets[0]` itself if there is only one.
    """
    if len(datasets) == 1:
        return datasets[0]
    formats = " and ".join(dict.fromkeys(dataset.format for dataset in datasets))
    merged = Dataset(Path(path), formats, [], {})
    merged.root = Path(os.path.commonpath([dataset.directory.absolute() for dataset in datasets]))
    records_by_split: dict[str, dict[str, Record]] = {}
    for dataset in datasets:
        for name, records in dataset.splits.items():
            split = Split(name, records, dataset.classes, {}).with_classes(merged.classes)
            merged.classes = split.classes
            # Keyed by file name, since one data directory may contain another.
            records_by_file = {record["file_name"]: record for record in split.records}
            records_by_split[name] = records_by_file | records_by_split.get(name, {})
        prefix = dataset.directory.absolute().relative_to(merged.root)
        merged.problems += [x._replace(file=(prefix / x.file).as_posix()) for x in dataset.problems]
        merged.skipped_counts = Counter(merged.skipped_counts) + Counter(dataset.skipped_counts)
    merged.has_named_splits = any(dataset.has_named_splits for dataset in datasets)
    merged.keypoint_names = max((dataset.keypoint_names for dataset in datasets), key=len)
    merged.held_out = any(dataset.held_out for dataset in datasets)
    merged.class_map = datasets[0].class_map
    for name, records_by_file in records_by_split.items():
        merged.splits[name] = [records_by_file[file] for file in sorted(records_by_file)]
        make_ids_unique(merged.splits[name], str(merged.root))
    return merged
