"""The VGG Image Annotator 1 and 2: annotations as JSON or CSV, or a project."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from ....errors import UserError, format_names
from ...masks import parse_numbers
from ...problem_types import ProblemType
from .geometry import Shape, build_ellipse, build_polygon
from .labels import CLASS_WORDS, DEFAULT_CLASS, Labels
from .table.columns import Table

# These attributes have the class in some projects, and describe one object in others.
_WEAK_CLASS_WORDS = "name", "object", "type"
_OPTION_CODE = re.compile(r"[A-Za-z]|[A-Za-z_ -]*\d+")


def is_via(content: Any) -> bool:
    first = next(iter(_list_images(content)), None)
    return isinstance(first, dict) and {"filename", "regions"} <= first.keys()


def _list_images(content: Any) -> list[Any]:
    images = content.get("_via_img_metadata", content) if isinstance(content, dict) else content
    return _list_values(images) if isinstance(images, dict | list) else []


def _list_values(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def add_via_table(labels: Labels, table: Table, source: str) -> None:
    """Add VIA's CSV export to `labels`.

    Args:
        labels: modified in place.
        table: a row for each region. An image without regions has one row.
        source: the file's relative path.
    """
    regions_by_name = defaultdict[str, list[Any]](list)
    for line_number, row in table.rows.items():
        shape = table.parse_json_cell(line_number, "regionshapeattributes")
        attributes = table.parse_json_cell(line_number, "regionattributes")
        region = {"shape_attributes": shape, "region_attributes": attributes}
        regions_by_name[row["filename"]] += [region] if shape else []
    images = [{"filename": name, "regions": regions} for name, regions in regions_by_name.items()]
    add_via_file(labels, images, source)


def add_via_file(labels: Labels, content: Any, source: str) -> None:
    """Add the images in `content`, the parsed JSON of the file `source`, to `labels`."""
    images = [(x["filename"], _list_values(x["regions"])) for x in _list_images(content)]
    project = content if isinstance(content, dict) else {}
    options = {
        key: definition.get("options") or {}
        for key, definition in project.get("_via_attributes", {}).get("region", {}).items()
        if definition.get("type") in ("dropdown", "radio", "checkbox")
    }
    values_by_key = defaultdict(list)
    for region in (region for _, regions in images for region in regions):
        for key, value in (region.get("region_attributes") or {}).items():
            if (text := _format_value(value, {})) not in ("", "not_defined"):
                values_by_key[key].append(text)
    class_key = _find_class_key(labels, values_by_key, options, source)
    # VIA lists every image that was loaded, so many without a region mean unfinished labelling.
    empty_count = sum(not regions for _, regions in images)
    if empty_count > len(images) / 2:
        message = f"{empty_count:,} of {len(images):,} images have no region, and are left out."
        labels.report(ProblemType.MOSTLY_EMPTY_TASK, source, message)
        images = [(name, regions) for name, regions in images if regions]
    for name, regions in images:
        entry = labels.add_entry(source, str(name))
        with entry.catch_parse_errors():
            for region in regions:
                value = region["region_attributes"][class_key] if class_key else DEFAULT_CLASS
                class_name = _format_value(value, options.get(class_key, {}))
                if (shape := _read_shape(region["shape_attributes"])) is None:
                    labels.report_empty_shape(entry, region["shape_attributes"]["name"], class_name)
                else:
                    entry.add_annotation(labels.register_class(class_name), *shape)


def _format_value(value: Any, descriptions: dict[str, str]) -> str:
    """Return an attribute's text. An option id such as "1" is replaced with its description."""
    if isinstance(value, dict):  # check boxes
        return " ".join(sorted(_format_value(key, descriptions) for key in value if value[key]))
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    return (_OPTION_CODE.fullmatch(text) and descriptions.get(text)) or text


def _find_class_key(
    labels: Labels, values_by_key: dict[str, list[str]], options: dict[str, Any], source: str
) -> str | None:
    """Return the name of the region attribute that has the class, or None if there is none."""

    def match_keys(keys: list[str], words: tuple[str, ...]) -> list[str]:
        exact_keys = [key for word in words for key in keys if key.lower() == word]
        return exact_keys or [key for word in words for key in keys if word in key.lower()]

    keys = list(values_by_key)
    if not (candidates := match_keys(keys, CLASS_WORDS)):
        # Free text that differs in most regions identifies or describes them.
        repeated_keys = [
            key
            for key, values in values_by_key.items()
            if key in options or len(set(values)) <= max(3, 0.8 * len(values))
        ]
        keys = repeated_keys or keys
        candidates = keys if len(keys) <= 1 else match_keys(keys, _WEAK_CLASS_WORDS)
        if not candidates and keys:
            raise UserError(
                f"The regions in {source} have the attributes {format_names(keys)}. "
                "Rename the one that has the class to `class`."
            )
        candidates = [key for key in candidates if key in options] or candidates
        # An attribute such as `colour` may repeat more often than the classes in `name` do.
        rivals = match_keys(list(values_by_key), _WEAK_CLASS_WORDS)
        if candidates and candidates[0] not in rivals and rivals:
            candidates += rivals
    if len(set(candidates)) > 1:
        message = (
            f"The class is read from `{candidates[0]}`, and not from {format_names(candidates[1:])}"
            ". Name only the attribute that has the class `class`."
        )
        labels.report(ProblemType.AMBIGUOUS_FIELD, source, message)
    return next(iter(candidates), None)


def _read_shape(attributes: dict[str, Any]) -> Shape | None:
    def read_numbers(*names: str) -> list[float]:
        return parse_numbers([attributes[name] for name in names])

    match attributes["name"]:
        case "rect":
            x, y, width, height = read_numbers("x", "y", "width", "height")
            return Shape([x, y, x + width, y + height])
        case "circle":
            return build_ellipse(*read_numbers("cx", "cy", "r", "r"))
        case "ellipse":
            x, y, x_radius, y_radius = read_numbers("cx", "cy", "rx", "ry")
            degrees = np.degrees(parse_numbers([attributes.get("theta", 0)])[0])
            return build_ellipse(x, y, x_radius, y_radius, degrees)
        # Outlines are often drawn with the polyline tool.
        case "polygon" | "polyline" if len(attributes["all_points_x"]) >= 3:
            points = zip(attributes["all_points_x"], attributes["all_points_y"], strict=True)
            return build_polygon(parse_numbers([value for point in points for value in point]))
        case "polygon" | "polyline" | "point":
            return None
    raise ValueError(f"{attributes['name']!r:.40} is not one of VIA's shapes")
