"""The JSON of the VGG Image Annotator 1 and 2: exported annotations, or a project."""

from typing import Any

import numpy as np

from ...errors import UserError, format_names
from ..masks import parse_numbers
from .geometry import Shape, build_ellipse, build_polygon
from .labels import DEFAULT_CLASS, Labels

_CLASS_WORDS = "class", "label", "category", "name", "object", "type"


def is_via(content: Any) -> bool:
    first = next(iter(_list_images(content)), None)
    return isinstance(first, dict) and {"filename", "regions"} <= first.keys()


def _list_images(content: Any) -> list[Any]:
    images = content.get("_via_img_metadata", content) if isinstance(content, dict) else content
    return _list_values(images) if isinstance(images, dict | list) else []


def _list_values(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def add_via_file(labels: Labels, content: Any, source: str) -> None:
    """Add the images in `content`, the parsed JSON of the file `source`, to `labels`."""
    images = [
        (image["filename"], _list_values(image["regions"])) for image in _list_images(content)
    ]
    attributes = [
        region.get("region_attributes") or {} for _, regions in images for region in regions
    ]
    class_key = _find_class_key(attributes, source)
    # VIA lists every image that was loaded, so many without a region mean unfinished labelling.
    has_backgrounds = sum(not regions for _, regions in images) <= len(images) / 2
    for name, regions in images:
        if not regions and not has_backgrounds:
            continue
        entry = labels.add_entry(source, str(name))
        with entry.catch_parse_errors():
            for region in regions:
                value = region["region_attributes"][class_key] if class_key else DEFAULT_CLASS
                if isinstance(value, dict):  # check boxes
                    value = " ".join(sorted(key for key in value if value[key]))
                if (shape := _read_shape(region["shape_attributes"])) is None:
                    labels.report_empty_shape(entry, region["shape_attributes"]["name"], value)
                else:
                    entry.add_annotation(labels.register_class(value), *shape)


def _find_class_key(attributes: list[dict[str, Any]], source: str) -> str | None:
    """Return the name of the region attribute that has the class, or None if there is none."""
    keys = list(dict.fromkeys(key for values in attributes for key in values if values[key]))
    if len(keys) <= 1:
        return next(iter(keys), None)
    for word in _CLASS_WORDS:
        matches = [key for key in keys if key.lower() == word]
        if len(matches := matches or [key for key in keys if word in key.lower()]) == 1:
            return matches[0]
    raise UserError(
        f"The regions in {source} have the attributes {format_names(keys)}. "
        "Rename the one that has the class to `class`."
    )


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
