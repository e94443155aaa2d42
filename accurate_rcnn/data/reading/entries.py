"""Validation of an entry's annotations against its image."""

from collections import defaultdict
from typing import Any

import numpy as np

from ...errors import UserError
from ..images.decoding import ImageInfo
from ..masks import compute_bounding_box
from ..problem_types import ProblemType
from ..records import Annotation, Problem
from .formats.geometry import build_rectangle
from .formats.labels import Entry

# Labelling tools round coordinates, and index pixels from either 0 or 1.
_PIXEL_TOLERANCE = 1.5


class UnusableEntryError(UserError):
    """The entry's image must be skipped, and reported with `problem_type`."""

    def __init__(self, problem_type: ProblemType, message: str) -> None:
        super().__init__(message)
        self.problem_type = problem_type


def get_verified_size(entry: Entry, image_info: ImageInfo) -> tuple[int, int]:
    """Return the image's (width, height). Raise `UnusableEntryError` if `entry.size` differs."""
    size = image_info.width, image_info.height
    if entry.size is None or entry.size == size:
        return size
    description = (
        f"The stated size is {entry.size[0]}x{entry.size[1]}, but the image is {size[0]}x{size[1]}"
    )
    if image_info.orientation >= 5 and entry.size == size[::-1]:
        remedy = (
            " once its EXIF rotation is applied, so the labels may fit either orientation. "
            "Remove the EXIF orientation if they were drawn on the unrotated image; "
            "otherwise correct the size."
        )
    else:
        remedy = ". Restore the image that was labelled, or correct the size if the boxes fit."
    raise UnusableEntryError(ProblemType.SIZE_MISMATCH, description + remedy)


def select_annotations(
    entry: Entry, size: tuple[int, int] | None, class_names: list[str], problems: list[Problem]
) -> list[Annotation]:
    """Return the annotations of `entry` in pixels, without empty, outside or duplicate boxes.

    Args:
        entry: the labels of one image.
        size: the image's (width, height), or None if unknown.
        class_names: indexed by `category_id`. If empty, messages show the index.
        problems: the list to which a problem is appended for each skipped or clipped box.

    Returns:
        The usable annotations. Boxes are not clipped.

    Raises:
        UnusableEntryError: if the coordinates or masks make the whole entry unusable.
    """

    def get_class_name(annotation: Annotation) -> str:
        label = annotation["category_id"]
        return class_names[label] if class_names else str(label)

    def report_box(problem_type: ProblemType, annotation: Annotation, effect: str) -> None:
        description = f"'{get_class_name(annotation)}' at ({_format_box(annotation['bbox'])})"
        message = f"{description} in {entry.image or entry.names[0]} {effect}."
        problems.append(Problem(problem_type, entry.source, message))

    annotations = entry.annotations
    if entry.is_normalized and size:
        annotations = [_scale_to_pixels(annotation, size) for annotation in annotations]
    elif annotations and all(0 < max(x["bbox"]) <= _PIXEL_TOLERANCE for x in annotations):
        message = "All coordinates are between 0 and 1, but this format is in pixels. Scale them."
        raise UnusableEntryError(ProblemType.NORMALIZED_COORDINATES, message)
    width, height = size or (float("inf"), float("inf"))
    max_x, max_y = width + _PIXEL_TOLERANCE, height + _PIXEL_TOLERANCE
    usable_annotations = []
    annotations_by_box = defaultdict[tuple[float, ...], list[Annotation]](list)
    for annotation in annotations:
        x1, y1, x2, y2 = annotation["bbox"]
        if x2 <= x1 or y2 <= y1:
            report_box(ProblemType.EMPTY_BOX, annotation, "has no area, so it is left out")
        elif x2 <= 0 or y2 <= 0 or x1 >= width or y1 >= height:
            effect = f"is outside the image of {width}x{height}, so it is left out"
            report_box(ProblemType.BOX_OUTSIDE_IMAGE, annotation, effect)
        elif annotation in annotations_by_box[x1, y1, x2, y2]:
            effect = "is duplicated, and is counted once"
            report_box(ProblemType.DUPLICATE_ANNOTATION, annotation, effect)
        else:
            if size and "segmentation" in annotation:
                check_mask(annotation["segmentation"], size)
            if "segmentation" in annotation:
                _check_mask_in_box(annotation, get_class_name(annotation))
            if min(x1, y1) < -_PIXEL_TOLERANCE or x2 > max_x or y2 > max_y:
                effect = f"is clipped to {width}x{height} in training"
                report_box(ProblemType.BOX_PARTLY_OUTSIDE_IMAGE, annotation, effect)
            usable_annotations.append(annotation)
            annotations_by_box[x1, y1, x2, y2].append(annotation)
    return usable_annotations


def _format_box(box: list[float]) -> str:
    return ", ".join(f"{value:g}" for value in box)


def have_same_objects(
    first: list[Annotation],
    first_names: list[str],
    second: list[Annotation],
    second_names: list[str],
) -> bool:
    """Return whether two files' annotations of one image agree, up to rounding.

    Args:
        first: the annotations from one file, in pixels.
        first_names: that file's class names. If empty, classes are not compared.
        second: the annotations from the other file, in pixels.
        second_names: the other file's class names. If empty, classes are not compared.

    Returns:
        True if each annotation that is neither crowd nor difficult has a match in the other file.
    """
    is_match = np.zeros((len(first), len(second)), bool)
    if first and second:
        boxes, other_boxes = (np.array([x["bbox"] for x in side]) for side in (first, second))
        tolerances = 2 * _PIXEL_TOLERANCE + 0.1 * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        for row, (box, tolerance) in enumerate(zip(boxes, tolerances)):
            is_match[row] = (np.abs(other_boxes - box) <= tolerance).all(1)
    if shared_names := set(map(str.casefold, first_names)) & set(map(str.casefold, second_names)):
        for row, column in np.argwhere(is_match).tolist():
            name = first_names[first[row]["category_id"]].casefold()
            other_name = second_names[second[column]["category_id"]].casefold()
            # A name that only one file has may be a synonym of the other file's class.
            is_match[row, column] = name == other_name or not shared_names & {name, other_name}
    # Converters drop crowds and difficult objects.
    return all(
        is_matched or annotation.get("iscrowd") or annotation.get("difficult")
        for annotation, is_matched in zip(first + second, [*is_match.any(1), *is_match.any(0)])
    )


def _check_mask_in_box(annotation: Annotation, class_name: str) -> None:
    """Require the box to contain the mask's centre. Occlusion may make the mask smaller."""
    box, mask_box = annotation["bbox"], compute_bounding_box(annotation["segmentation"])
    centre = (mask_box[0] + mask_box[2]) / 2, (mask_box[1] + mask_box[3]) / 2
    is_inside = all(
        box[i] - _PIXEL_TOLERANCE <= centre[i] <= box[i + 2] + _PIXEL_TOLERANCE for i in (0, 1)
    )
    if any(mask_box) and not is_inside:
        corners = map(_format_box, (box, mask_box))
        message = "'{}' has its box at ({}) and its mask at ({}).".format(class_name, *corners)
        raise UnusableEntryError(ProblemType.BOX_MASK_MISMATCH, message)


def _scale_to_pixels(annotation: Annotation, size: tuple[int, int]) -> Annotation:
    def scale_values(values: list[float]) -> list[float]:
        return [value * size[index % 2] for index, value in enumerate(values)]

    scaled: Any = annotation.copy()
    scaled["bbox"] = build_rectangle(scale_values(scaled["bbox"]), scaled.pop("degrees", 0)).box
    if isinstance(polygons := annotation.get("segmentation"), list):
        scaled["segmentation"] = [scale_values(polygon) for polygon in polygons]
    return scaled


def check_mask(mask: list[list[float]] | dict, size: tuple[int, int]) -> None:
    """Raise `UnusableEntryError` unless `mask` fits an image of `size`, (width, height)."""
    if isinstance(mask, dict):
        if tuple(mask["size"][::-1]) != size:
            mask_size = "x".join(map(str, mask["size"][::-1]))
            message = f"A mask is {mask_size}, but the image is {size[0]}x{size[1]}."
            raise UnusableEntryError(ProblemType.SIZE_MISMATCH, message)
    # Rasterising takes memory in proportion to a polygon's perimeter.
    elif any(max(max(polygon), -min(polygon)) > 10 * max(size) for polygon in mask):
        message = "A polygon extends far outside the image."
        raise UnusableEntryError(ProblemType.BAD_ANNOTATION, message)
