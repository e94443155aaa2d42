"""The class and shape of a Label Studio region: rectangles, polygons, ellipses and masks."""

from typing import Any

import numpy as np

from .....errors import format_names
from ....masks import Patch, parse_numbers
from ....problem_types import ProblemType
from .. import geometry
from ..geometry import Shape
from ..labels import CLASS_WORDS, Entry, Labels

Region = dict[str, Any]

GEOMETRY_KEYS = "x", "y", "width", "height", "rotation", "radiusX", "points", "rle", "imageDataURL"
# Results that describe a whole task, or another region.
_OTHER_TYPES = frozenset(
    ["choices", "taxonomy", "textarea", "rating", "number", "datetime"]
    + ["relation", "pairwise", "ranker"]
)


def merge_results(results: list[dict[str, Any]]) -> list[Region]:
    """Merge results by id, since a region's shape, label and choices may be separate results.

    Args:
        results: the results of one annotation.

    Returns:
        The image regions. `controls` has the values of their per-region choices by control name.
    """
    regions: dict[Any, Region] = {}
    for index, result in enumerate(results):
        value = result.get("value", {})
        region = regions.setdefault(result.get("id", index), {"controls": {}})
        region.update(result | value | {"controls": region["controls"]})
        if choices := value.get("choices") or [path[-1] for path in value.get("taxonomy", ())]:
            region["controls"][result.get("from_name", "")] = choices
        # Spans of text and audio have `start`.
        is_other = result.get("type") in _OTHER_TYPES or "start" in value
        region["is_region"] = region.get("is_region") or not is_other or "x" in value
    return [region for region in regions.values() if region["is_region"]]


def _list_class_names(region: Region) -> list[Any]:
    """Return the labels of `region`, or else the choices of the control that has its class."""
    if names := [name for key in region if key.endswith("labels") for name in region[key]]:
        return names
    controls = region["controls"]
    keys = [key for key in controls if any(word in key.lower() for word in CLASS_WORDS)]
    if len(keys := keys or list(controls)) > 1:
        raise ValueError(f"a region has the choices {format_names(keys)}, and none is `class`")
    return controls[keys[0]] if keys else []


def add_regions(
    labels: Labels, entry: Entry, regions: list[Region], default_class: str | None
) -> None:
    """Add the regions of one image to `entry`.

    Args:
        labels: receives the classes and problems.
        entry: modified in place.
        regions: from `merge_results`.
        default_class: the class of a region without a label, or None if that is an error.
    """
    sized_region = next((region for region in regions if region.get("original_width")), {})
    entry.set_stated_size(sized_region.get("original_width"), sized_region.get("original_height"))
    entry.is_normalized = bool(regions) and entry.size is None
    for region in regions:
        if not (names := _list_class_names(region) or [default_class])[0]:
            raise ValueError("a region has no label")
        # Without a size, coordinates are fractions, which a rotation would distort.
        if entry.is_normalized and region.get("rotation"):
            raise ValueError("a rotated region has no original_width and original_height")
        if (shape := _read_shape(region, entry.size)) is None:
            labels.report_empty_shape(entry, "point", names[0])
            continue
        entry.add_annotation(labels.register_class(names[0]), *shape)
        if len(set(names)) > 1:
            message = f"A region in {entry.names[0]} is {format_names(names)}. The first is read."
            labels.report(ProblemType.AMBIGUOUS_FIELD, entry.source, message)


def _read_shape(region: dict[str, Any], size: tuple[int, int] | None) -> Shape | None:
    def scale_to_pixels(percentages: list[Any]) -> list[float]:
        sides, values = size or (1, 1), parse_numbers(percentages)
        return [value * sides[index % 2] / 100 for index, value in enumerate(values)]

    def read_pixels(*keys: str) -> list[float]:
        return scale_to_pixels([region[key] for key in keys])

    degrees = parse_numbers([region.get("rotation") or 0])[0]
    if "rle" in region:
        width, height = geometry.require_mask_size(size)
        alpha = _decode_brush(region["rle"], 4 * width * height)[3::4].reshape(height, width)
        return geometry.build_mask(Patch(0, 0, alpha > 127), size)
    if "imageDataURL" in region:
        pixels = geometry.decode_png_mask(region["imageDataURL"])
        if pixels.shape[::-1] != size:
            raise ValueError("a bitmask does not have the image's size")
        return geometry.build_mask(Patch(0, 0, pixels), size)
    if "points" in region:
        coordinates = [value for x, y in region["points"] for value in (x, y)]
        return geometry.build_polygon(scale_to_pixels(coordinates))
    if "radiusX" in region:
        x, y, x_radius, y_radius = read_pixels("x", "y", "radiusX", "radiusY")
        return geometry.build_ellipse(x, y, x_radius, y_radius, degrees)
    if "x" not in region:
        raise ValueError(f"a region of type {region.get('type')!r:.40} is not supported")
    if "height" not in region:
        return None
    x, y, box_width, box_height = read_pixels("x", "y", "width", "height")
    return geometry.build_rectangle([x, y, x + box_width, y + box_height], degrees, (x, y))


def _decode_brush(rle: list[int], value_count: int) -> np.ndarray:
    """Return the RGBA bytes in a bit stream of repeated and literal runs."""
    bits, position = "".join(f"{byte:08b}" for byte in bytes(list(rle))), 0

    def read_bits(count: int) -> int:
        nonlocal position
        if (position := position + count) > len(bits):
            raise ValueError("a brush mask is truncated")
        return int(bits[position - count : position], 2)

    if read_bits(32) != value_count:
        raise ValueError("a brush mask does not have the image's size")
    word_size, length_sizes = read_bits(5) + 1, [read_bits(4) + 1 for _ in range(4)]
    values, start = np.zeros(value_count, np.uint8), 0
    while start < value_count:
        is_repeated, length = read_bits(1), read_bits(length_sizes[read_bits(2)]) + 1
        words = [read_bits(word_size) for _ in range(1 if is_repeated else length)]
        values[start : start + length] = words
        start += length
    return values
