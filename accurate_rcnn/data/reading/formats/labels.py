"""The format-independent content of annotation files, before validation against the images."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

from ....errors import UserError, format_names
from ...limits import MAX_OBJECTS_PER_IMAGE
from ...masks import compute_bounding_box, merge_masks
from ...problem_types import ProblemType
from ...records import XYXY_ABS, Annotation, Problem, Segmentation
from .geometry import Shape, build_rectangle

DEFAULT_CLASS = "object"  # for files that name no class
CLASS_WORDS = "class", "label", "category"  # in the name of a field that has the class
# What indexing and converting a parsed file of the wrong structure can raise.
PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


@dataclass(slots=True)
class Entry:
    """The labels of one image."""

    source: str  # the annotation file, relative to the data directory
    names: list[str]  # candidate names of the image, in order of priority
    annotations: list[Annotation] = field(default_factory=list)
    size: tuple[int, int] | None = None  # the stated width and height
    image_id: int | str | None = None
    is_normalized: bool = False  # whether coordinates run from 0 to 1
    image: str | None = None  # relative to the data directory, set by `attach_images`
    rejection: tuple[ProblemType, str] | None = None  # why the entry is unusable
    is_draft: bool = False  # see `Record`
    embeds_image: bool = False  # whether `source` contains the image data
    is_listed: bool = False  # whether `source` has many images, so that its name may name a split
    split_path: str | None = None  # a path that names its split, if `source` and `image` do not
    alternatives: list["Entry"] = field(default_factory=list)  # other files' labels of its image
    class_names: list[str] | None = None  # of an alternative in another format
    groups: dict[tuple[int, Any], Annotation] | None = None  # see `add_shape`

    def set_stated_size(self, width: Any, height: Any) -> None:
        """Set `size`, or None for 0 or an empty value, which tools write for an unknown size."""
        try:
            size = round(float(width or 0)), round(float(height or 0))
        except PARSE_ERRORS:
            raise ValueError(f"The stated size is {width!r:.20} by {height!r:.20}") from None
        self.size = size if min(size) > 0 else None

    def add_annotation(
        self, label: int, box: list[float], mask: Segmentation | None = None
    ) -> Annotation:
        """Append and return an annotation. The corners of the XYXY `box` may be in any order."""
        if len(self.annotations) >= MAX_OBJECTS_PER_IMAGE:
            raise UserError(f"It has more than the limit of {MAX_OBJECTS_PER_IMAGE:,} objects.")
        x1, y1, x2, y2 = box
        if x2 < x1 or y2 < y1:  # drawn from another corner
            box = [min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)]
        annotation: Annotation = {"bbox": box, "bbox_mode": XYXY_ABS, "category_id": label}
        if mask:
            annotation["segmentation"] = mask
        self.annotations.append(annotation)
        return annotation

    def add_rotated_box(self, label: int, box: list[float], degrees: float) -> Annotation:
        """Append and return the box that encloses XYXY `box` after a rotation about its centre."""
        if not (self.is_normalized and degrees):
            return self.add_annotation(label, build_rectangle(box, degrees).box)
        # The rotation needs the image's aspect ratio, so `select_annotations` applies it.
        annotation = self.add_annotation(label, box)
        cast(dict[str, Any], annotation)["degrees"] = degrees
        return annotation

    def add_shape(self, label: int, group: Any, shape: Shape) -> None:
        """Merge `shape` into the object with `label` and `group`, or add it if `group` is None."""
        self.groups = self.groups or {}
        if group is None or (label, group) not in self.groups:
            self.groups[label, group] = self.add_annotation(label, *shape)
            return
        annotation, (box, mask) = self.groups[label, group], shape
        annotation["bbox"] = compute_bounding_box([annotation["bbox"], box])
        if mask:
            previous_mask = annotation.get("segmentation")
            annotation["segmentation"] = merge_masks(previous_mask, mask) if previous_mask else mask

    def reject(self, error: Exception, prefix: str = "") -> None:
        """Mark the entry as unusable, since training would treat a lost object as background."""
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        message = f"{prefix}{reason.rstrip('.')}."
        self.rejection = self.rejection or (ProblemType.BAD_ANNOTATION, message)

    @contextmanager
    def catch_parse_errors(self) -> Iterator[None]:
        """Reject the entry if the block raises one of `PARSE_ERRORS`."""
        try:
            yield
        except PARSE_ERRORS as error:
            self.reject(error)


@dataclass
class Labels:
    """The entries, classes and problems of one annotation format."""

    format: str
    entries: list[Entry] = field(default_factory=list)
    # Class name -> the `category_id` in the entries, in the order of first mention.
    classes: dict[str, int] = field(default_factory=dict)
    # Whether the files define that order. If not, the classes are sorted by name.
    is_ordered: bool = False
    has_class_names: bool = True  # False where the classes are only numbers
    # By annotation file: the class name of each category id.
    categories: dict[str, dict[int | str, str]] = field(default_factory=dict)
    # The split of each directory or list file that a file such as YOLO's data.yaml names.
    stated_splits: dict[str, str] = field(default_factory=dict)
    keypoint_names: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def register_class(self, name: Any) -> int:
        """Return the `category_id` of the class `name`, which is added if it is new."""
        return self.classes.setdefault(parse_class_name(name), len(self.classes))

    def add_entry(self, source: str, name: str) -> Entry:
        """Append and return an entry for the image `name`, which the file `source` lists."""
        self.entries.append(Entry(source, [name], is_listed=True))
        return self.entries[-1]

    def report(self, problem_type: ProblemType, file: str, message: str) -> None:
        self.problems.append(Problem(problem_type, file, message))

    def report_empty_shape(self, entry: Entry, shape_type: str, name: Any) -> None:
        message = f"The {shape_type} '{name}' in {entry.names[0]} is left out: it has no area."
        self.report(ProblemType.EMPTY_BOX, entry.source, message)

    def report_duplicate_names(self, source: str, names: dict[Any, str]) -> None:
        """Report each class name that has several ids in `names`."""
        for name, count in Counter(names.values()).items():
            if count > 1:
                ids = format_names(key for key in names if names[key] == name)
                message = f"The category ids {ids} share the name '{name}', so they are one class."
                self.report(ProblemType.DUPLICATE_CLASS_NAME, source, message)


@contextmanager
def name_invalid_file(path: str, format_name: str) -> Iterator[None]:
    """Convert `PARSE_ERRORS` in the block to a `UserError` that names `path` and its format."""
    try:
        yield
    except UserError:
        raise
    except (*PARSE_ERRORS, RecursionError) as error:
        reason = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not a valid {format_name} file: {reason}.") from None


def parse_class_name(name: Any) -> str:
    if not isinstance(name, str | int | float) or not str(name).strip():
        raise ValueError("a class has no name")
    return unicodedata.normalize("NFC", str(name).strip())


def parse_flag(value: Any) -> int:
    """Return 0 or 1 for a number, "true", "false", "unspecified" or an empty `value`."""
    text = str(value or 0).strip().lower()
    return int(text == "true" if text in ("true", "false", "", "unspecified") else float(text) != 0)
