"""Inference of the column layout of YOLO rows. A single row is ambiguous, so all rows are used."""

from enum import Enum, auto
from itertools import pairwise

import numpy as np

from ..geometry import infer_angle_unit

_SAMPLE_SIZE = 2000
_MIN_AGREEMENT = 0.9
# Angles would not all be integers up to this value.
_MAX_SMALL_ID = 20


class Layout(Enum):
    PLAIN = auto()  # a box, perhaps with a sixth column; or a polygon
    POSE = auto()  # a box, then keypoints
    LEADING_ID = auto()  # a track id, then a box
    TRAILING_ID = auto()  # a polygon, then a score or a track id
    AMBIGUOUS = auto()  # polygons that could be poses


def infer_layout(rows: list[list[float]]) -> Layout:
    """Return the layout of `rows`, each of which has the values after a line's class number."""
    rows = rows[:: len(rows) // _SAMPLE_SIZE + 1]
    lengths = set(map(len, rows))
    if lengths == {5} and all(row[0].is_integer() for row in rows):
        return Layout.LEADING_ID
    if not lengths or min(lengths) < 6:
        return Layout.PLAIN
    if len(lengths) == 1 and (layout := _infer_pose(np.array(rows))):
        return layout
    has_ids = all(len(row) % 2 for row in rows) and (
        lengths == {9} or len(lengths) > 1 or all(row[-1].is_integer() for row in rows)
    )
    return Layout.TRAILING_ID if has_ids else Layout.PLAIN


def infer_sixth_column(files: list[list[tuple[int, float]]]) -> str | None:
    """Infer the meaning of the number after a box.

    Args:
        files: (class number, value) for the rows of each file, in the order of the file names.

    Returns:
        "ignore" for scores and track ids, "degrees" or "radians" for angles, or None if unknown.
    """
    values = {value for rows in files for _, value in rows}
    low, high = min(values, default=0), max(values, default=0)
    if values <= {-1, 0, 1} or 0 < low <= high <= 1:
        return "ignore"
    is_in_range = low >= -360 and high <= 360 and not 0 <= low <= high <= 1
    angle_unit = infer_angle_unit(values) if is_in_range else None
    if low < -1 or any(value % 1 for value in values):
        return angle_unit
    # A track id is unique in its image. -1 marks an object without a track.
    files = [[row for row in rows if row[1] != -1] for rows in files]
    if any(len(set(rows)) < len(rows) for rows in files):
        return angle_unit if high > _MAX_SMALL_ID else None
    if not _MAX_SMALL_ID < high <= 360:
        return "ignore"
    # Trackers count from 0 or 1, and an id recurs in consecutive frames.
    is_dense = len(values) > high / 2
    ids = [{value for _, value in rows} for rows in files]
    repeat_count = sum(map(len, ids)) - len(values - {-1})
    is_consecutive = 2 * sum(len(first & second) for first, second in pairwise(ids)) >= repeat_count
    if is_dense != is_consecutive:
        return None
    return "ignore" if is_dense else angle_unit


def _infer_pose(rows: np.ndarray) -> Layout | None:
    from shapely import is_simple, linearrings

    centres, sides, keypoint_values = rows[:, None, :2], rows[:, None, 2:4], rows[:, 4:]
    for keypoint_size in (3, 2):  # with and without a visibility
        if keypoint_values.shape[1] % keypoint_size:
            continue
        keypoints = keypoint_values.reshape(len(rows), -1, keypoint_size)
        if not np.isin(keypoints[:, :, 2:], (0, 1, 2)).all():
            continue
        is_hidden = (keypoints[:, :, :2] <= 0).all(2)
        is_inside = (np.abs(keypoints[:, :, :2] - centres) <= 0.6 * sides).all(2)
        is_in_image = (np.abs(centres - 0.5) + sides / 2 <= 0.52).all((1, 2))
        if keypoint_size == 3:
            return Layout.POSE
        if min((is_inside | is_hidden).mean(), is_in_image.mean()) >= _MIN_AGREEMENT:
            # A polygon does not self-intersect, and has no vertex for a hidden point.
            is_polygon = is_simple(linearrings(rows.reshape(len(rows), -1, 2))) & ~is_hidden.any(1)
            return Layout.AMBIGUOUS if is_polygon.mean() >= _MIN_AGREEMENT else Layout.POSE
    return None
