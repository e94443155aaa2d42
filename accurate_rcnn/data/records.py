"""The readers' output types: Detectron2's dataset dicts, splits and problems."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from ..errors import UserError, format_names
from .problem_types import ProblemType

XYXY_ABS = 0  # Detectron2's BoxMode, without importing torch

Rle = dict[str, Any]
Segmentation = list[list[float]] | Rle


class Annotation(TypedDict):
    bbox: list[float]  # x1, y1, x2, y2 in pixels; not clipped, so that scores match the file's
    bbox_mode: int
    category_id: int  # an index into the class names
    iscrowd: NotRequired[int]
    difficult: NotRequired[int]
    area: NotRequired[float]
    segmentation: NotRequired[Segmentation]
    keypoints: NotRequired[list[float]]  # x, y and visibility of each; a pixel's centre is at 0.5


class Record(TypedDict):
    file_name: str
    image_id: int | str
    width: int
    height: int
    annotations: list[Annotation]
    digest: NotRequired[str]  # of the image file's bytes
    fingerprint: NotRequired[bytes]  # of its pixels; see images/fingerprints.py
    preview: NotRequired[bytes]  # 16x16 grey pixels
    encoding: NotRequired[int]  # a checksum of the file's format and JPEG quantization tables
    is_draft: NotRequired[bool]  # whether its labels are a model's, and nobody has edited them
    pixel_range: NotRequired[tuple[float, float]]  # the data set's, if it has more than 8 bits


class Problem(NamedTuple):
    """A finding about `file`, which is relative to `Dataset.directory`, or "." for the data set."""

    kind: ProblemType
    file: str
    message: str


@dataclass
class Dataset:
    """The records of a data directory or annotation file by split, with its problems."""

    path: Path
    format: str
    classes: list[str]
    splits: dict[str, list[Record]]
    problems: list[Problem] = field(default_factory=list)
    # By split: the number of unusable images.
    skipped_counts: dict[str, int] = field(default_factory=dict)
    # By split: the class name of each category id in its COCO file.
    categories: dict[str, dict[int | str, str]] = field(default_factory=dict)
    # False where the files name no split, so that everything is in "train".
    has_named_splits: bool = True
    # Whether "val" was taken out of "train" by `holdout.hold_out`.
    held_out: bool = False
    # The common directory of merged data sets, whose `path` names them all.
    root: Path | None = None
    keypoint_names: list[str] = field(default_factory=list)
    # The new name of each class that `--classes` keeps. Empty if all are kept as they are.
    class_map: dict[str, str] = field(default_factory=dict)

    def report_image(self, problem_type: ProblemType, record: Record, message: str) -> None:
        """Append a problem for the image of `record`."""
        self.problems.append(Problem(problem_type, self.get_relative_path(record), message))

    def get_relative_path(self, record: Record) -> str:
        return os.path.relpath(record["file_name"], self.directory)

    @property
    def directory(self) -> Path:
        """The directory to which the paths in problems are relative."""
        return self.root or (self.path if self.path.is_dir() else self.path.parent)


@dataclass
class Split:
    """The records and metadata that training and evaluation need for one data set name."""

    name: str
    records: list[Record]
    classes: list[str]
    # The class of each category id in a results file.
    categories: dict[int | str, str]
    # The year of the VOC metric to use, or None for other formats.
    voc_year: int | None = None
    keypoint_names: list[str] = field(default_factory=list)
    is_held_out: bool = False  # whether `hold_out` took it from the training images
    class_map: dict[str, str] = field(default_factory=dict)  # as in `Dataset`

    def require_shared_classes(self, classes: list[str]) -> None:
        """Raise `UserError` if the split has classes and none is among the model's `classes`."""
        names = list(dict.fromkeys([*self.classes, *self.class_map]))
        if names and set(classes).isdisjoint(match_spellings(names, classes).values()):
            raise UserError(
                f"The model's classes ({format_names(classes)}) and those of {self.name} "
                f"({format_names(self.classes)}) share no name, so nothing can be scored."
            )

    def with_classes(self, classes: list[str]) -> "Split":
        """Return a copy whose class list is `classes`, followed by the split's other classes."""
        spellings = match_spellings(self.classes, classes)
        merged_classes = list(dict.fromkeys([*classes, *spellings.values()]))
        index_by_name = {name: index for index, name in enumerate(merged_classes)}
        labels = [index_by_name[spellings[name]] for name in self.classes]
        records = relabel_records(self.records, labels)
        categories = {key: spellings.get(name, name) for key, name in self.categories.items()}
        return replace(self, records=records, classes=merged_classes, categories=categories)


def relabel_records(records: list[Record], labels: Sequence[int | None]) -> list[Record]:
    """Return `records` with each `category_id` as its element of `labels`. None drops an object."""
    if labels == list(range(len(labels))):
        return records

    def relabel_annotations(record: Record) -> list[Annotation]:
        return [
            annotation | {"category_id": label}
            for annotation in record["annotations"]
            if (label := labels[annotation["category_id"]]) is not None
        ]

    return [record | {"annotations": relabel_annotations(record)} for record in records]


def match_spellings(names: list[str], classes: list[str]) -> dict[str, str]:
    """Map each of `names` to its spelling in `classes`, if letter case is ambiguous in neither."""
    name_counts, class_counts = (Counter(map(str.casefold, values)) for values in (names, classes))
    spellings = {name.casefold(): name for name in classes}
    return {
        name: spellings[key] if name_counts[key] == class_counts[key] == 1 else name
        for name, key in zip(names, map(str.casefold, names))
    }


def assign_category_ids(classes: list[str]) -> dict[int | str, str]:
    """Return category ids from 1 for `classes`, for formats that have no ids."""
    return dict(enumerate(classes, 1))


def get_training_annotations(record: Record) -> list[Annotation]:
    """Return the non-crowd annotations of `record`. Crowds are only used in evaluation."""
    return [annotation for annotation in record["annotations"] if not annotation.get("iscrowd")]


def get_pixel_range(records: Iterable[Record]) -> tuple[float, ...]:
    """Return the (min, max) over the records' `pixel_range`, or () if all images have 8 bits."""
    ranges = {record["pixel_range"] for record in records if "pixel_range" in record}
    return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else ()


def has_masks(records: list[Record]) -> bool:
    return any(
        x.get("segmentation") for record in records for x in get_training_annotations(record)
    )


def compute_detection_limit(records: list[Record]) -> int:
    """Return COCO's limit of 100, or if an image has more objects, 1.5 times that, rounded up."""
    max_object_count = max((len(get_training_annotations(record)) for record in records), default=0)
    return 100 if max_object_count <= 100 else -(-max_object_count * 3 // 200) * 100


def normalize_id(value: Any) -> int | str:
    """Return a canonical id, so that 7, 7.0, "7" and "007" are all 7."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str):
        text = value.strip()
        return int(text) if text.isdecimal() and len(text) < 40 else text
    if isinstance(value, int):
        return value
    raise ValueError(f"{value!r:.40} is not an id")
