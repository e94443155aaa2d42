"""CVAT's XML, for images and for video: boxes, polygons, ellipses and painted masks."""

from typing import Any

import numpy as np

from ..masks import Patch, parse_numbers
from .geometry import (
    Shape,
    build_ellipse,
    build_mask,
    build_polygon,
    build_rectangle,
    require_mask_size,
)
from .labels import Entry, Labels


def add_cvat_file(labels: Labels, root: Any, source: str) -> None:
    """Add the images in `root`, the <annotations> element of the file `source`, to `labels`."""
    for label in root.iterfind("meta/*/labels/label"):
        if label.findtext("type") not in ("tag", "points", "polyline", "skeleton"):
            labels.register_class(label.findtext("name"))
    entries: dict[str, Entry] = {}
    for image in root.iterchildren("image"):
        entry = labels.add_entry(source, image.attrib["name"])
        entry.split_path = image.get("subset")
        entries[image.get("id")] = entry
        with entry.catch_parse_errors():
            entry.set_stated_size(image.get("width"), image.get("height"))
            for element in image:
                if element.tag != "tag":
                    _add_shape(labels, entry, element, element.attrib)
    size = [root.findtext(f"meta//original_size/{side}") for side in ("width", "height")]
    for track in root.iterchildren("track"):
        for element in track.iterfind("*[@frame]"):
            if (frame := element.get("frame")) not in entries:
                entries[frame] = labels.add_entry(source, f"frame_{int(frame):06}")
                entries[frame].set_stated_size(*size)
            if element.get("outside") != "1":
                with entries[frame].catch_parse_errors():
                    _add_shape(labels, entries[frame], element, track.attrib)


def _add_shape(labels: Labels, entry: Entry, element: Any, attributes: Any) -> None:
    if (shape := _read_shape(element, entry)) is None:
        labels.report_empty_shape(entry, element.tag, attributes.get("label"))
        return
    # A group of boxes is a relation between objects, and a group of masks is one object.
    group = attributes.get("group_id") if shape.mask else None
    entry.add_shape(
        labels.register_class(attributes["label"]), None if group == "0" else group, shape
    )


def _read_shape(element: Any, entry: Entry) -> Shape | None:
    def read_numbers(*names: str) -> list[float]:
        return parse_numbers([element.attrib[name] for name in names])

    degrees = parse_numbers([element.get("rotation") or 0])[0]
    match element.tag:
        case "box":
            return build_rectangle(read_numbers("xtl", "ytl", "xbr", "ybr"), degrees)
        case "polygon":
            return build_polygon(
                parse_numbers(element.attrib["points"].replace(";", ",").split(","))
            )
        case "ellipse":
            x, y, x_radius, y_radius = read_numbers("cx", "cy", "rx", "ry")
            return build_ellipse(x, y, x_radius, y_radius, degrees)
        case "mask":
            x, y, width, height = map(int, read_numbers("left", "top", "width", "height"))
            require_mask_size((width, height))
            runs = np.array(list(map(int, element.attrib["rle"].split(","))), np.int64)
            if runs.sum() != width * height:
                raise ValueError(f"the RLE counts do not fill a mask of {width}x{height}")
            pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
            return build_mask(Patch(x, y, pixels), entry.size)
    return None
