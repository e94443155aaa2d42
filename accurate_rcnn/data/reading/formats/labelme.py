"""LabelMe JSON: one file per image, with rectangles, polygons, circles and painted masks."""

import math
from typing import Any

from ...masks import Patch, compute_bounding_box, parse_numbers
from .geometry import Shape, build_ellipse, build_mask, build_polygon, decode_png_mask
from .labels import Entry, Labels


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and "shapes" in content


def read_labelme(content: dict[str, Any], entry: Entry, labels: Labels) -> None:
    """Add the shapes in the parsed file `content` to `entry`, and their classes to `labels`."""
    entry.names.append(str(content.get("imagePath") or ""))
    entry.embeds_image = bool(content.get("imageData"))
    entry.set_stated_size(content.get("imageWidth"), content.get("imageHeight"))
    for labelme_shape in content["shapes"] or []:
        if labelme_shape.get("label") == "__ignore__":  # as in LabelMe's own converters
            continue
        shape_type = labelme_shape.get("shape_type") or "polygon"
        points = parse_numbers([value for x, y in labelme_shape["points"] for value in (x, y)])
        if shape_type in ("point", "points", "line", "linestrip") or len(points) < 4:
            labels.report_empty_shape(entry, shape_type, labelme_shape.get("label"))
            continue
        # Rotated shapes are stored as their corners.
        if shape_type in ("rectangle", "oriented_rectangle", "rotation", "cuboid"):
            shape = Shape(compute_bounding_box([points]))
        elif shape_type == "circle":
            radius = math.dist(points[:2], points[2:4])
            shape = build_ellipse(points[0], points[1], radius, radius)
        elif shape_type == "mask":
            patch = Patch(int(points[0]), int(points[1]), decode_png_mask(labelme_shape["mask"]))
            shape = build_mask(patch, entry.size)
        elif shape_type in ("polygon", "quadrilateral"):
            shape = build_polygon(points)
        else:
            raise ValueError(f"shape_type {shape_type!r:.40} is not supported")
        label = labels.register_class(labelme_shape["label"])
        entry.add_shape(label, labelme_shape.get("group_id"), shape)
