"""CSV with a row for each box: TensorFlow's, Roboflow's, RetinaNet's and Open Images'."""

import csv
import math
import re
from contextlib import suppress

from .....errors import UserError, format_names
from ....masks import compute_bounding_box, parse_numbers
from ....paths import get_stem
from ....problem_types import ProblemType
from ...file_index import FileIndex
from ..geometry import convert_centred_box, infer_angle_unit
from ..labels import DEFAULT_CLASS, PARSE_ERRORS, Entry, Labels, parse_flag
from .columns import Table, find_columns

# Columns that change neither a box nor its class.
_METADATA_COLUMN = re.compile(
    r".*id|unnamed0|index|source|area|depth|pose|(is)?(occluded|truncated)|is(depiction|inside)"
    r"|xclick\d[xy]"
)


def add_table(labels: Labels, table: Table, source: str, file_index: FileIndex) -> None:
    """Add a table of boxes to `labels`, unless it is a detector's output.

    Args:
        labels: modified in place.
        table: the parsed file.
        source: the file's relative path.
        file_index: the files under the data directory.
    """
    columns, box_fields = find_columns(list(table.titles))
    # Open Images gives each label a confidence of 1.
    scores = _list_numbers(table, columns["score"][0]) if "score" in columns else []
    if scores.count(1) < len(scores) / 2:
        message = "Its rows have scores, so it is a detector's output and is not read."
        labels.report(ProblemType.DETECTIONS_BESIDE_LABELS, source, message)
        return
    key_by_field = _choose_class_column(labels, table, source, columns)
    angle_scale = _choose_angle_scale(labels, table, source, key_by_field.get("angle"))
    if box_fields[0] == "x" and (angle_scale or key_by_field["x"] == "x"):
        remedy = "Rename x and y to `left` and `top`, or to `cx` and `cy`."
        if angle_scale:
            raise UserError(f"In {source}, a rotated box may start at a corner or centre. {remedy}")
        message = f"x and y are read as the top left corner. {remedy}"
        labels.report(ProblemType.AMBIGUOUS_FIELD, source, message)
    rows, class_names = table.rows, dict[str, str]()
    if is_open_images := table.format == "Open Images":
        rows, class_names = _select_open_images(labels, table, source, file_index)
    entries: dict[str, Entry] = {}
    for line_number, row in rows.items():
        cells = {field: row[key] for field, key in key_by_field.items() if key in row}
        if (name := cells.get("file", "")) not in entries:
            entries[name] = labels.add_entry(source, name)
        entry = entries[name]
        entry.is_normalized = is_open_images
        entry.split_path = cells.get("split") or entry.split_path
        try:
            entry.set_stated_size(*(_parse_cell(cells.get(side)) for side in ("width", "height")))
            # Empty cells mark an image without objects.
            if not any(map(cells.get, box_fields)):
                continue
            name = cells["class"] if "class" in key_by_field else DEFAULT_CLASS
            annotation = entry.add_rotated_box(
                labels.register_class(class_names.get(name, name)),
                _read_box(cells, box_fields),
                _parse_cell(cells.get("angle")) * angle_scale * (len(box_fields) == 4),
            )
            for flag in ("iscrowd", "difficult"):
                if cells.get(flag) != "-1" and parse_flag(cells.get(flag)):  # -1 is unknown
                    annotation[flag] = 1
        except PARSE_ERRORS as error:
            entry.reject(error, f"Line {line_number}: ")


def _parse_cell(text: str | None) -> float:
    return parse_numbers([(text or "0").replace(",", ".")])[0]


def _list_numbers(table: Table, key: str) -> list[float]:
    """Return the numbers in the column `key`, without its empty and invalid cells."""
    numbers = []
    for text in filter(None, (row.get(key) for row in table.rows.values())):
        with suppress(ValueError):
            numbers.append(_parse_cell(text))
    return numbers


def _read_box(cells: dict[str, str], fields: tuple[str, ...]) -> list[float]:
    values = parse_numbers([cells[field].replace(",", ".") for field in fields])
    if fields[-1] != "h":
        return compute_bounding_box([values])
    x, y, width, height = values
    return convert_centred_box(*values) if fields[0] == "cx" else [x, y, x + width, y + height]


def _choose_class_column(
    labels: Labels, table: Table, source: str, columns: dict[str, list[str]]
) -> dict[str, str]:
    """Return the key of each field, preferring class names to numbers. Report unread columns."""
    key_by_field = {field: keys[0] for field, keys in columns.items()}
    read_keys = {key for x in columns for key in columns[x][: 1 if x == "class" else None]}
    for key in columns.get("class", [])[1:]:
        pairs = {(row.get(key_by_field["class"]), row.get(key)) for row in table.rows.values()}
        first_values, values = ({pair[index] for pair in pairs} for index in (0, 1))
        if len(first_values) == len(values) == len(pairs):  # two spellings of the same classes
            read_keys.add(key)
            if all(value.isdecimal() for value in first_values if value):
                key_by_field["class"] = key
    unread_titles = [
        title or f"column {key}"
        for key, title in table.titles.items()
        if key not in read_keys
        and not (_METADATA_COLUMN.fullmatch(key) and "class" in columns)
        and (title or key != "#1")
        and any(row.get(key) for row in table.rows.values())
    ]
    if unread_titles and "class" not in columns:
        raise UserError(
            f"{source} has no column `class`. "
            f"Rename one of {format_names(unread_titles)}, or add it."
        )
    if unread_titles:
        message = (
            f"These columns are not read: {format_names(unread_titles)}. "
            f"The class is read from `{table.titles[key_by_field['class']]}`."
        )
        labels.report(ProblemType.UNREAD_FIELD, source, message)
    return key_by_field


def _choose_angle_scale(labels: Labels, table: Table, source: str, key: str | None) -> float:
    """Return the degrees per unit of the column `key`, or 0 if no box is rotated."""
    if not (key and any(angles := _list_numbers(table, key))):
        return 0
    if "deg" in key or "rad" in key:
        return 1 if "deg" in key else math.degrees(1)
    unit = infer_angle_unit(angles)
    message = (
        f"`{table.titles[key]}` is read as each box's rotation in {unit}. Rename it to "
        "`angle_degrees` or `angle_radians`, or remove it."
    )
    labels.report(ProblemType.AMBIGUOUS_FIELD, source, message)
    return 1 if unit == "degrees" else math.degrees(1)


def _select_open_images(
    labels: Labels, table: Table, source: str, file_index: FileIndex
) -> tuple[dict[int, dict[str, str]], dict[str, str]]:
    """Return the rows whose image is present, and the class names by id."""
    names: dict[str, str] = {}
    for path in file_index.list_files(".csv"):
        if re.search(r"class.?descriptions|^classes$", get_stem(path).lower()):
            text = file_index.read_text(path)
            reader = csv.reader(text.splitlines(), delimiter=max(",;\t", key=text.count))
            with suppress(csv.Error):  # the ids without a name are reported below
                names.update((row[0].strip(), row[1]) for row in reader if len(row) > 1)
    # The official tables list millions of images, of which users download a part.
    ids = {row.get("imageid", "") for row in table.rows.values()}
    missing_ids = {name for name in ids if not file_index.name_index.contains_stem(f"{name}.jpg")}
    rows = {key: row for key, row in table.rows.items() if row.get("imageid") not in missing_ids}
    if rows and missing_ids:
        message = f"{len(missing_ids):,} of its {len(ids):,} images are absent, and are left out."
        labels.report(ProblemType.LISTED_BUT_NOT_FOUND, source, message)
    class_ids = sorted({row.get("labelname", "") for row in rows.values()})
    if unnamed_ids := [key for key in class_ids if key.startswith("/") and key not in names]:
        message = f"{format_names(unnamed_ids)} have no name. Add class-descriptions.csv."
        labels.report(ProblemType.NO_CLASS_NAMES, source, message)
    labels.report_duplicate_names(source, {key: names[key] for key in class_ids if key in names})
    return rows or table.rows, names
