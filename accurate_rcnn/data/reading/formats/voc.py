"""PASCAL VOC XML, one file per image, with the rotated boxes of CVAT and roLabelImg."""

import math
from typing import Any

from ...masks import compute_bounding_box, parse_numbers, parse_segmentation
from ...problem_types import ProblemType
from .geometry import build_rectangle, convert_centred_box
from .labels import Entry, Labels, parse_flag


def read_voc(root: Any, entry: Entry, labels: Labels) -> None:
    """Add the objects in the <annotation> element `root` to `entry`, and classes to `labels`."""
    # <filename> is often stale after a rename, so the XML file's stem has priority.
    entry.names += [root.findtext("filename") or "", root.findtext("path") or ""]
    width, height = ((root.findtext(f"size/{x}") or "").strip() for x in ("width", "height"))
    entry.set_stated_size(width, height)
    # Only direct children: a person's <part>s are not objects.
    for element in root.iterchildren("object"):
        fields = {child.tag: child for child in element}
        mask = parse_segmentation(_list_coordinates(fields.get("polygon", ())))
        label = labels.register_class(fields["name"].text)
        annotation = entry.add_annotation(label, _read_box(element, fields, mask), mask)
        if "difficult" in fields and parse_flag(fields["difficult"].text):
            annotation["difficult"] = 1
    if angles := root.xpath("(object | object/bndbox)/*[self::angle or self::rotation][. != 0]"):
        message = f"<{angles[0].tag}> is not applied: its unit is unknown. Use <robndbox> instead."
        labels.report(ProblemType.UNREAD_FIELD, entry.source, message)


def _read_box(element: Any, fields: dict[str, Any], mask: Any) -> list[float]:
    if mask and fields.keys().isdisjoint({"robndbox", "bndbox"}):
        return compute_bounding_box(mask)
    box_element = fields["robndbox" if "robndbox" in fields else "bndbox"]
    values = {child.tag: child.text or "" for child in box_element}
    if "cx" in values:
        *box, radians = parse_numbers([values[name] for name in ("cx", "cy", "w", "h", "angle")])
        return build_rectangle(convert_centred_box(*box), math.degrees(radians)).box
    if "xmin" not in values and len(corners := _list_coordinates(box_element)) == 8:
        return compute_bounding_box([parse_numbers(corners)])
    x1, y1, x2, y2 = parse_numbers([values[name] for name in ("xmin", "ymin", "xmax", "ymax")])
    # CVAT stores the unrotated box, and counts pixels from 0.
    for attribute in element.iterfind("attributes/attribute[name='rotation']"):
        if degrees := parse_numbers([attribute.findtext("value") or 0])[0]:
            return build_rectangle([x1, y1, x2, y2], degrees).box
    # VOC counts pixels from 1 and includes the last.
    return [min(x1, x2) - 1, min(y1, y2) - 1, max(x1, x2), max(y1, y2)]


def _list_coordinates(element: Any) -> list[str]:
    """Return [x1, y1, x2, ...] from children such as <x1> and <y1>, in either order of axes."""
    xs, ys = ([child.text or "" for child in element if child.tag[0] == axis] for axis in "xy")
    if len(xs) != len(ys):
        raise ValueError(f"<{element.tag}> has {len(xs)} x and {len(ys)} y coordinates")
    return [value for point in zip(xs, ys) for value in point]
