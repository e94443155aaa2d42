"""Tool-specific deviations from the COCO format, and checks for a misinterpreted `bbox`."""

import math
from typing import Any

from ...drafts import DESCRIPTION
from ...masks import parse_numbers
from .geometry import build_rectangle
from .labels import PARSE_ERRORS, parse_flag

# An `area` outside of these multiples of its box's is a placeholder, or in other units.
_MIN_AREA_RATIO, _MAX_AREA_RATIO = 0.002, 2.0


def is_ignored(annotation: dict[str, Any]) -> bool:
    """Return whether the object is a crowd, or has MMDetection's `ignore`."""
    # CVAT marks every painted mask as a crowd, because COCO has RLE only for crowds.
    is_painted = "attributes" in annotation and isinstance(annotation.get("segmentation"), dict)
    is_crowd = annotation.get("iscrowd") and parse_flag(annotation["iscrowd"]) and not is_painted
    return bool(is_crowd or (annotation.get("ignore") and parse_flag(annotation["ignore"])))


def apply_rotation(box: list[float], annotation: dict[str, Any]) -> list[float]:
    """Return the axis-aligned box that encloses `box` after CVAT's `rotation` about its centre."""
    attributes = annotation.get("attributes")
    if not (isinstance(attributes, dict) and attributes.get("rotation")):
        return box
    return build_rectangle(box, parse_numbers([attributes["rotation"]])[0]).box


def is_plausible_area(area: float, box: list[float]) -> bool:
    box_area = (box[2] - box[0]) * (box[3] - box[1])
    return _MIN_AREA_RATIO * box_area <= area <= _MAX_AREA_RATIO * box_area + 4


def has_corner_boxes(annotations: list[Any]) -> bool:
    """Return whether most `area` fields fit `bbox` only as (x1, y1, x2, y2)."""
    sample, xyxy_count = annotations[:: len(annotations) // 200 + 1], 0
    for annotation in sample:
        try:
            x1, y1, x2, y2, area = parse_numbers([*annotation["bbox"], annotation["area"]])
        except PARSE_ERRORS:
            continue
        matches_xyxy = x2 > x1 and math.isclose((x2 - x1) * (y2 - y1), area, rel_tol=0.01)
        xyxy_count += matches_xyxy and not math.isclose(x2 * y2, area, rel_tol=0.01)
    return xyxy_count > len(sample) / 2


def is_prediction_file(content: dict[str, Any]) -> bool:
    """Return whether every annotation has a `score`, in a file that does not mark its drafts."""
    if isinstance(info := content.get("info"), dict) and info.get("description") == DESCRIPTION:
        return False
    if not (isinstance(annotations := content.get("annotations"), list) and annotations):
        return False
    return all(isinstance(annotation, dict) and "score" in annotation for annotation in annotations)
