"""YOLO text: one file per image, one line per object, with coordinates from 0 to 1."""

import math
from collections.abc import Iterator

from ....masks import compute_bounding_box, parse_numbers
from ....paths import get_directory, get_stem, parse_split_name
from ....problem_types import ProblemType
from ...file_index import FileIndex
from ..geometry import convert_centred_box
from ..labels import PARSE_ERRORS, Entry, Labels
from .columns import Layout, infer_layout, infer_sixth_column
from .description import CLASS_LIST_STEMS, read_description

_MAX_CLASSES = 100_000
_DEGREES_PER_UNIT = {"degrees": 1, "radians": math.degrees(1), "ignore": 0}

_Row = tuple[int, int, list[float]]  # the line number, the class number and the other values


def list_text_files(file_index: FileIndex) -> list[str]:
    """List the text files that may have one image's labels.

    Args:
        file_index: the files under the data directory.

    Returns:
        All but class lists, split lists and READMEs, or none if no file has an image's stem.
    """
    paths = file_index.list_files(".txt")
    paths_with_image = set(filter(file_index.name_index.contains_stem, paths))

    def is_metadata(stem: str) -> bool:
        is_list = stem in CLASS_LIST_STEMS or bool(parse_split_name(stem))
        return is_list or stem.startswith(("readme", "license"))

    return [
        path
        for path in (paths if paths_with_image else ())
        if path in paths_with_image or not is_metadata(get_stem(path).lower())
    ]


def read_yolo(file_index: FileIndex, paths: list[str]) -> Labels:
    """Read YOLO labels.

    Args:
        file_index: the files under the data directory.
        paths: the text files that may have labels.

    Returns:
        The labels, which are empty if none of `paths` has an image's stem.
    """
    labels = Labels("YOLO", is_ordered=True)
    if not (files := list(_read_files(file_index, paths))):
        return labels
    class_names, has_keypoints, sixth_column, labels.stated_splits = read_description(file_index)
    files = [file for file in files if file[0].source not in labels.stated_splits]
    # Two numbers may share a name.
    label_by_class_id = {key: labels.register_class(name) for key, name in class_names.items()}
    labels.report_duplicate_names(".", class_names)
    all_values = [values for _, rows in files for *_, values in rows]
    layout = Layout.POSE if has_keypoints else infer_layout(all_values)
    if layout is Layout.AMBIGUOUS:
        message = "The rows are read as polygons. If they are poses, add kpt_shape to data.yaml."
        labels.report(ProblemType.POLYGONS_OR_KEYPOINTS, ".", message)
    if layout is Layout.PLAIN and not sixth_column:
        sixth_column = _choose_sixth_column(labels, [rows for _, rows in files])
    angle_scale = _DEGREES_PER_UNIT[sixth_column or "ignore"]
    for entry, rows in files:
        labels.entries.append(entry)
        for line_number, class_id, values in rows:
            try:
                if label_by_class_id and class_id not in label_by_class_id:
                    raise ValueError(
                        f"class {class_id} is not among the {len(label_by_class_id)} named ones"
                    )
                label = label_by_class_id.get(class_id, class_id)
                _add_object(entry, label, values, layout, angle_scale)
            except PARSE_ERRORS as error:
                entry.reject(error, f"Line {line_number}: ")
                break
    if not class_names:
        used_labels = [x["category_id"] for entry in labels.entries for x in entry.annotations]
        labels.classes = {str(label): label for label in range(max(used_labels, default=-1) + 1)}
        labels.has_class_names = False
        message = "The classes are called by their numbers. Add classes.txt or data.yaml."
        labels.report(ProblemType.NO_CLASS_NAMES, ".", message)
    return labels


def _choose_sixth_column(labels: Labels, files: list[list[_Row]]) -> str | None:
    """Return the inferred meaning of the sixth column. Report it unless it is a score or an id."""
    meaning = infer_sixth_column(
        [[(row[1], row[2][4]) for row in rows if len(row[2]) == 5] for rows in files]
    )
    # Shuffled ids and percentages resemble degrees, but their boxes lack the long side first.
    boxes = [values for rows in files for *_, values in rows if len(values) == 5]
    if meaning == "degrees" and all(box[4] >= -1 for box in boxes):
        meaning = meaning if sum(box[2] > box[3] for box in boxes) >= 0.9 * len(boxes) else None
    if meaning != "ignore":
        effect = f"is read as an angle in {meaning}" if meaning else "is not read"
        message = (
            f"The sixth column {effect}. State its meaning in data.yaml as "
            "`sixth_column: degrees`, `radians` or `ignore`."
        )
        problem_type = ProblemType.AMBIGUOUS_FIELD if meaning else ProblemType.UNREAD_FIELD
        labels.report(problem_type, ".", message)
    return meaning


def _read_files(file_index: FileIndex, paths: list[str]) -> Iterator[tuple[Entry, list[_Row]]]:
    """Yield the files beside one that has an image's stem, and others that have YOLO's rows."""
    label_directories = set(map(get_directory, filter(file_index.name_index.contains_stem, paths)))
    for path in paths if label_directories else ():
        entry = Entry(path, [get_stem(path)], is_normalized=True)
        rows = _parse_rows(file_index, entry)
        has_yolo_rows = rows and all(len(row[2]) >= 4 and max(row[2][:4]) <= 2 for row in rows)
        if get_directory(path) in label_directories or has_yolo_rows:
            yield entry, rows


def _parse_rows(file_index: FileIndex, entry: Entry) -> list[_Row]:
    rows, line_number = [], 0
    try:
        lines = file_index.read_text(entry.source).splitlines()
        for line_number, line in enumerate(lines, 1):
            if fields := line.partition("#")[0].split():
                class_id, *values = parse_numbers(fields)
                if not (class_id.is_integer() and 0 <= class_id < _MAX_CLASSES):
                    raise ValueError(f"{fields[0]} is not a class number")
                rows.append((line_number, int(class_id), values))
    except PARSE_ERRORS as error:
        entry.reject(error, f"Line {line_number}: " if line_number else "")
        return []
    return rows


def _add_object(
    entry: Entry, label: int, values: list[float], layout: Layout, angle_scale: float
) -> None:
    degrees = 0.0
    if layout is Layout.LEADING_ID:
        values = values[1:]
    elif layout is Layout.TRAILING_ID:
        values = values[:-1]
    elif layout is Layout.POSE:
        values = values[:4]
    elif len(values) == 5:
        values, degrees = values[:4], values[4] * angle_scale
    if max(values, default=0) > 2:
        raise ValueError(
            f"{max(values):g} looks like pixels, and YOLO's coordinates run from 0 to 1"
        )
    if len(values) == 4:
        entry.add_rotated_box(label, convert_centred_box(*values), degrees)
    elif len(values) >= 6 and len(values) % 2 == 0:
        entry.add_annotation(label, compute_bounding_box([values]), [values])
    else:
        raise ValueError(f"{len(values)} numbers after the class are neither a box nor a polygon")
