"""PASCAL VOC XML: one file per image."""

from typing import Any

from ..masks import parse_numbers, parse_segmentation
from .labels import Entry, Labels, parse_flag

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(root: Any, entry: Entry, labels: Labels) -> None:
    """Add the objects in the <annotation> element `root` to `entry`, and classes to `labels`."""
    # <filename> is often stale after a rename, so the XML file's stem has priority.
    entry.names += [root.findtext("filename") or "", root.findtext("path") or ""]
    entry.set_stated_size(
        *((root.findtext(f"size/{side}") or "").strip() for side in ("width", "height"))
    )
    # Only direct children: a person's <part>s are not objects.
    for element in root.iterchildren("object"):
        fields = {child.tag: child for child in element}
        corners = {child.tag: child.text or "" for child in fields["bndbox"]}
        x1, y1, x2, y2 = parse_numbers([corners[name] for name in _CORNERS])
        # VOC counts pixels from 1 and includes the last.
        box = [min(x1, x2) - 1, min(y1, y2) - 1, max(x1, x2), max(y1, y2)]
        annotation = entry.add_annotation(
            labels.register_class(fields["name"].text), box, _read_polygon(fields)
        )
        if "difficult" in fields and parse_flag(fields["difficult"].text):
            annotation["difficult"] = 1


def _read_polygon(fields: dict[str, Any]) -> Any:
    """Return the polygon that Roboflow writes as <polygon><x1/><y1/><x2/>..., or None."""
    points = [child.text or "" for child in fields.get("polygon", ()) if str(child.tag)[0] in "xy"]
    return parse_segmentation(points)
