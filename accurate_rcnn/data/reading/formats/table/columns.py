"""Parsing of CSV text: the delimiter, the header and the meaning of each column."""

import csv
import io
import json
import re
from itertools import islice
from typing import Any, NamedTuple

from .....errors import UserError
from ....paths import IMAGE_SUFFIXES, get_suffix

# By field: patterns of normalised titles, in order of priority.
_FIELD_PATTERNS = {
    "file": ["(image|img|file)(file)?(name|path)?|path", "frame", "(image|img|file)(file)?id"],
    "class": [
        *("class(name)?", "label(name)?", "category(name)?", "(object)?name"),
        "(class|label|category)id",
    ],
    "xmin": ["(bbox|box)?(xmin|minx|x1|left|xtl)"],
    "ymin": ["(bbox|box)?(ymin|miny|y1|top|ytl)"],
    "xmax": ["(bbox|box)?(xmax|maxx|x2|right|xbr)"],
    "ymax": ["(bbox|box)?(ymax|maxy|y2|bottom|ybr)"],
    **{f"{axis}{corner}": [f"{axis}{corner}"] for corner in "034" for axis in "xy"},
    **{f"c{axis}": [f"c{axis}|{axis}c|{axis}cent(er|re)|cent(er|re){axis}"] for axis in "xy"},
    **{axis: [f"(bbox|box)?{axis}"] for axis in "xy"},
    "w": ["(bbox|box)w(idth)?|w"],
    "h": ["(bbox|box)h(eight)?|h"],
    "width": ["(image|img)w(idth)?", "width"],
    "height": ["(image|img)h(eight)?", "height"],
    "angle": ["(angle|rotation|theta)+(deg|degrees|rad|radians)?|degrees|radians"],
    "score": ["score|conf(idence)?"],
    "iscrowd": ["iscrowd|isgroupof"],
    "difficult": ["(is)?difficult"],
    "split": ["split|set|subset"],
}
CORNERS = "xmin", "ymin", "xmax", "ymax"
# Each way to state a box, in order of priority. The title x1 is the field xmin, and x2 is xmax.
_BOX_LAYOUTS = [
    (*CORNERS, "x3", "y3", "x4", "y4"),
    ("x0", "y0", *CORNERS, "x3", "y3"),
    CORNERS,
    *((x, y, "w", "h") for x, y in [("cx", "cy"), ("xmin", "ymin"), ("x", "y")]),
    ("x0", "y0", "xmin", "ymin"),
]
_MAX_TITLE_LINES = 10


class Table(NamedTuple):
    format: str  # "CSV", "Open Images", "VIA" or "Label Studio"
    titles: dict[str, str]  # as written, by normalised title
    rows: dict[int, dict[str, str]]  # by line number: the cells by normalised title

    def parse_json_cell(self, line_number: int, key: str) -> Any:
        """Return the JSON value in the column `key` of a row, or {} if the cell is empty."""
        try:
            return json.loads(self.rows[line_number].get(key) or "{}")
        except ValueError:
            raise ValueError(f"`{self.titles[key]}` in line {line_number} is not JSON") from None


def parse_table(text: str, source: str) -> Table | None:
    """Parse a CSV file of labels.

    Args:
        text: the file's content.
        source: the file's path, for error messages.

    Returns:
        The table, or None if it has no columns of boxes or regions.
    """
    # Spreadsheets save semicolons where the decimal mark is a comma.
    for delimiter in ",;\t":
        lines = io.StringIO(text, newline="")
        reader, table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), None
        rows = ([cell.strip() for cell in row] for row in reader if any(map(str.strip, row)))
        try:
            # A title may come first.
            for row in islice(rows, _MAX_TITLE_LINES):
                is_data = _is_retinanet_row(row)
                titles = ["file", *CORNERS, "class", *[""] * len(row[6:])] if is_data else row
                keys = _normalize_titles(titles)
                if format_name := _detect_format(keys):
                    table = Table(format_name, dict(zip(keys, titles)), {})
                    if is_data:
                        table.rows[reader.line_num] = dict(zip(keys, row))
                    table.rows.update((reader.line_num, dict(zip(keys, row))) for row in rows)
                    return table
                if len(row) >= 6 and all(row[:6]):
                    break  # the header of another table
        except csv.Error as error:
            if table:
                message = f"Line {reader.line_num} of {source} is not valid CSV: {error}."
                raise UserError(message) from None
    return None


def _normalize_titles(titles: list[str]) -> list[str]:
    """Return unique lower-case keys. A blank or repeated title becomes its column number."""
    keys: dict[str, None] = {}
    for number, title in enumerate(titles, 1):
        key = re.sub(r"[\W_]", "", re.sub(r"\W(px|pixels)\W?$", "", title.lower()))
        keys[key if key and key not in keys else f"#{number}"] = None
    return list(keys)


def _is_retinanet_row(row: list[str]) -> bool:
    if len(row) < 6 or get_suffix(row[0]) not in IMAGE_SUFFIXES:
        return False
    has_text = [bool(re.search(r"[^\W\d]", cell)) for cell in row[:6]]
    return not all(has_text[1:3]) and (has_text[5] or not any(row[6:]))


def _detect_format(keys: list[str]) -> str | None:
    if {"filename", "regionshapeattributes"} <= set(keys):
        return "VIA"
    columns, box_fields = find_columns(keys)
    if box_fields and "file" in columns:
        return "Open Images" if {"imageid", "labelname", "xmin"} <= set(keys) else "CSV"
    return "Label Studio" if {"id", "annotationid", "leadtime"} <= set(keys) else None


def find_columns(keys: list[str]) -> tuple[dict[str, list[str]], tuple[str, ...]]:
    """Match columns to fields.

    Args:
        keys: the normalised titles.

    Returns:
        The matching keys by field, best first, and the fields of the box, or () if it is missing.
    """
    columns = {
        field: matches
        for field, patterns in _FIELD_PATTERNS.items()
        if (matches := [key for pattern in patterns for key in keys if re.fullmatch(pattern, key)])
    }
    if "file" not in columns and "name" in keys and columns["class"] != ["name"]:
        columns["file"] = ["name"]
        columns["class"].remove("name")
    if "xmax" not in columns:
        # Tables of tiles and crops have a position and a size too, but no class.
        if "class" not in columns:
            return columns, ()
        for field, title in (("w", "width"), ("h", "height")):
            if field not in columns and title in keys:
                columns[field] = [columns[title].pop()]
    columns = {field: matches for field, matches in columns.items() if matches}
    return columns, next((fields for fields in _BOX_LAYOUTS if columns.keys() >= set(fields)), ())
