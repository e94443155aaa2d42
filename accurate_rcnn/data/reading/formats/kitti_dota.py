"""KITTI and DOTA text: one file per image, one line per object, with class names and pixels."""

import re
from collections import defaultdict
from contextlib import suppress
from itertools import islice

from ....errors import UserError
from ...masks import compute_bounding_box, parse_numbers
from ...paths import get_directory, get_stem
from ..file_index import FileIndex
from .labels import PARSE_ERRORS, Entry, Labels, parse_flag

_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_WORD = rf"(?!#|{_NUMBER}(?: |$))\S+"
_NAME = rf"(?P<name>{_WORD}(?: {_WORD})*)"
_ROW_PATTERNS = {
    # The class, truncation, occlusion, alpha, the XYXY box, seven 3D values and perhaps a score.
    "KITTI": re.compile(
        rf"{_NAME}(?: {_NUMBER}){{3}} (?P<points>(?:{_NUMBER} ){{4}}){_NUMBER}(?: {_NUMBER}){{6,7}}"
    ),
    # Four corners, the class and perhaps a difficulty.
    "DOTA": re.compile(rf"(?P<points>(?:{_NUMBER} ){{8}}){_NAME}(?: (?P<difficult>\d))?"),
}
_DOTA_HEADER = re.compile(r"'?(imagesource|gsd|acquisition dates?)'? ?:.*", re.IGNORECASE)
_SAMPLE_FILE_COUNT = 5


def read_kitti_and_dota(file_index: FileIndex, paths: list[str]) -> list[Labels]:
    """Read the directories whose text files have KITTI's or DOTA's rows.

    Args:
        file_index: the files under the data directory.
        paths: the text files that may have labels.

    Returns:
        One `Labels` for each of the two formats that is present.
    """
    paths_by_directory = defaultdict(list)
    paths_by_format = defaultdict[str | None, list[str]](list)
    for path in paths:
        paths_by_directory[get_directory(path)].append(path)
    for directory_paths in paths_by_directory.values():
        paths_by_format[_detect_format(file_index, directory_paths)] += directory_paths
    all_labels = [Labels(name) for name in _ROW_PATTERNS if name in paths_by_format]
    for labels in all_labels:
        ignored_regions = []
        for path in paths_by_format[labels.format] + paths_by_format.pop("empty", []):
            labels.entries.append(entry := Entry(path, [get_stem(path)]))
            with entry.catch_parse_errors():
                boxes = _add_rows(labels, entry, _read_lines(file_index, path))
                ignored_regions += [(entry, box) for box in boxes]
        # A crowd only ignores the detections of its own class.
        for entry, box in ignored_regions:
            with entry.catch_parse_errors():
                for label in labels.classes.values():
                    entry.add_annotation(label, list(box))["iscrowd"] = 1
    return all_labels


def _read_lines(file_index: FileIndex, path: str) -> dict[int, str]:
    """Return the lines by number, with single spaces and without blank lines and comments."""
    lines = file_index.read_text(path).splitlines()
    return {
        line_number: " ".join(fields)
        for line_number, line in enumerate(lines, 1)
        if (fields := line.split()) and not fields[0].startswith("#")
    }


def _detect_format(file_index: FileIndex, paths: list[str]) -> str | None:
    """Return "KITTI", "DOTA", "empty" or None for one directory, from its first files with text."""
    file_count = 0
    for path in paths:
        lines = {0: ""}
        with suppress(UserError):  # the reader of the format reports it
            lines = _read_lines(file_index, path)
        for line in islice(lines.values(), 10):
            for name, pattern in _ROW_PATTERNS.items():
                if pattern.fullmatch(line) or (name == "DOTA" and _DOTA_HEADER.fullmatch(line)):
                    return name
        if (file_count := file_count + bool(lines)) == _SAMPLE_FILE_COUNT:
            break
    return None if file_count else "empty"


def _add_rows(labels: Labels, entry: Entry, lines: dict[int, str]) -> list[list[float]]:
    """Add the objects in `lines` to `entry`, and return the boxes of KITTI's DontCare regions."""
    ignored_boxes = []
    for line_number, line in lines.items():
        try:
            if match := _ROW_PATTERNS[labels.format].fullmatch(line):
                box = compute_bounding_box([parse_numbers(match["points"].split())])
                if match["name"].lower() == "dontcare":
                    ignored_boxes.append(box)
                    continue
                annotation = entry.add_annotation(labels.register_class(match["name"]), box)
                if parse_flag(match.groupdict().get("difficult")):
                    annotation["difficult"] = 1
            elif not _DOTA_HEADER.fullmatch(line):
                raise ValueError(f"{line!r:.60} does not have {labels.format}'s columns")
        except PARSE_ERRORS as error:
            entry.reject(error, f"Line {line_number}: ")
    return ignored_boxes
