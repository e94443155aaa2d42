"""Reading of a `Dataset` from a directory, or from an annotation file that lists many images."""

import os
from collections.abc import Collection
from pathlib import Path

from ...errors import UserError, format_names
from ..records import Dataset
from .attachment import attach_images, merge_formats, report_unlabelled_images
from .building import DatasetBuilder
from .file_index import FileIndex
from .formats.dispatch import FORMAT_NAMES, read_label_file, read_labels
from .formats.labels import Labels
from .split_assignment import assign_splits, assign_splits_by_field


def read_dataset(
    path: str | Path, open_images: bool = True, lists: Collection[str] = ()
) -> Dataset:
    """Read and validate labelled images in any supported format.

    Args:
        path: a data directory, or a COCO, CVAT, Label Studio, VIA or CSV file.
        open_images: False trusts the stated sizes, and keeps the labels of missing images.
        lists: the stems of further image lists to read as splits, as in `ImageSets/Main/NAME.txt`.

    Returns:
        The data set. Unusable images and annotations are skipped and reported in its `problems`.

    Raises:
        UserError: if `path` has no readable annotations, or they are ambiguous as a whole.
    """
    path = Path(path)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a directory of labelled images.")
    if path.is_dir():
        file_index, labels = _read_directory(path)
        splits = assign_splits(file_index, labels, lists)
    else:
        file_index, labels = _read_file(path)
        splits = assign_splits_by_field(labels)
    return DatasetBuilder(file_index.root, labels, open_images).build(path, splits)


def read_coco_labels(path: Path) -> Dataset:
    """Return a COCO file's labels without opening its images."""
    labels = read_label_file(path.parent, path.name)
    return DatasetBuilder(path.parent, labels, open_images=False).build(path, {})


def _read_directory(root: Path) -> tuple[FileIndex, Labels]:
    file_index = FileIndex(root)
    all_labels, problems = read_labels(file_index)
    if not all_labels:
        paths = file_index.list_files(".txt", ".xml", ".json", ".csv")
        examples = f" These match no image or no format: {format_names(paths, 3)}." if paths else ""
        raise UserError(
            f"{root} contains {len(file_index.images):,} images and no annotations that can be "
            f"read.{examples} Give a directory with images and their labels as {FORMAT_NAMES}."
        )
    for labels in all_labels:
        attach_images(file_index, labels)
    all_labels.sort(key=_rank_format, reverse=True)
    labels = merge_formats(all_labels)
    labels.problems += problems
    report_unlabelled_images(file_index, labels, [x.format for x in all_labels])
    return file_index, labels


def _rank_format(labels: Labels) -> tuple[bool | int, ...]:
    """Return a sort key. The highest format is read where two agree, and sets the class order."""
    entries = [entry for entry in labels.entries if entry.rejection is None]
    has_masks = any("segmentation" in x for entry in entries for x in entry.annotations)
    return (
        labels.format == "COCO",
        has_masks,
        len({entry.image for entry in entries}),
        labels.has_class_names,
        labels.format == "VOC",  # which has `difficult`
    )


def _read_file(path: Path) -> tuple[FileIndex, Labels]:
    path = Path(os.path.abspath(path))
    file_index = FileIndex(path.parent)
    # COCO keeps annotations/ beside the directories of images.
    directory_name = path.parent.name.lower()
    if not file_index.images and directory_name.startswith(("ann", "label", "json", "coco", "csv")):
        file_index = FileIndex(path.parent.parent)
    labels = read_label_file(file_index.root, path.relative_to(file_index.root).as_posix())
    attach_images(file_index, labels)
    return file_index, labels
