"""Exclusion of the copies of evaluation images from training."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..images.decoding import read_record_image, read_resaved_image
from ..images.fingerprints import compute_layout, iterate_matches, orient_array, stack_fingerprints
from ..images.pixel_comparison import are_nearly_identical, compare_pixels
from ..prefetch import CPU_COUNT, map_prefetched
from ..problem_types import ProblemType
from ..reading.entries import have_same_objects
from ..records import Annotation, Dataset, Record, get_training_annotations

# Two people's boxes on one image give layouts within this distance.
_MAX_LAYOUT_DISTANCE = 0.03
_MAX_PREVIEW_DISTANCE = 0.2  # of unit vectors; a correlation of 0.98
_MAX_RESAVED_PREVIEW_DIFFERENCE = 3  # in grey levels
# An image with more fingerprint matches than this is from a fixed camera.
_MAX_COPY_COUNT = 4
# Candidates are compared most similar first, until about this many pixels were spent on mismatches
# in all. That bounds the time for a fixed camera.
_PIXEL_BUDGET, _MIN_MISMATCH_LIMIT = 2e8, 2
_MAX_EXPOSURE_COUNT = 8  # of one group; their residuals are in memory together
_MIN_OBJECT_SIDE = 2  # in pixels, at the resolution of the comparison
# Of the squared distance between two independent exposures, each one's noise accounts for half.
_MIN_NOISE_FRACTION = 0.25


class _Query(NamedTuple):
    """An evaluation image, and the training images that may be its copies."""

    record: Record
    # Indices of training images, most similar first, grouped by encoding, size and orientation.
    candidate_groups: list[list[int]]
    is_fixed_view: bool  # whether other images show the same scene


def exclude_copies(dataset: Dataset, split: str, records: list[Record]) -> None:
    """Remove each copy of an evaluation image from "train", and report it as a problem.

    A copy is an identical file, or an image whose labels and aligned pixels both agree.

    Args:
        dataset: modified in place.
        split: the name of the evaluation split, for the messages.
        records: the evaluation records, with the class indices of `dataset`.
    """
    if not (training_records := dataset.splits.get("train")) or not records:
        return
    by_digest = {record["digest"]: record for record in records}
    originals = {
        index: by_digest[record["digest"]]
        for index, record in enumerate(training_records)
        if record["digest"] in by_digest
    }
    queries = list(_propose_copies(records, training_records))
    pixel_count = sum(query.record["width"] * query.record["height"] for query in queries)
    mismatch_limit = max(int(_PIXEL_BUDGET / max(pixel_count, 1)), _MIN_MISMATCH_LIMIT)
    confirm_copies = partial(_confirm_copies, training_records, mismatch_limit)
    results = map_prefetched(confirm_copies, queries, CPU_COUNT)
    for query, indices in zip(queries, results):
        originals = dict.fromkeys(indices, query.record) | originals
    for index, original in sorted(originals.items()):
        name = dataset.get_relative_path(original)
        message = f"It is also the {split} image {name}, so it is not trained on."
        dataset.report_image(ProblemType.IMAGE_IN_TWO_SPLITS, training_records[index], message)
    dataset.splits["train"] = [x for i, x in enumerate(training_records) if i not in originals]


def _propose_copies(records: list[Record], training_records: list[Record]) -> Iterator[_Query]:
    """Select candidates by fingerprint, box layout and preview, without reading a file."""
    fingerprints = stack_fingerprints(records), stack_fingerprints(training_records)
    match_counts = np.zeros(len(training_records), int)
    for _, columns in iterate_matches(*fingerprints):
        match_counts[columns] += 1
    rows = np.flatnonzero(match_counts)
    matched_records = [training_records[row] for row in rows]
    layouts = np.array([compute_layout(record) for record in matched_records])
    class_keys = np.array([_hash_classes(record) for record in matched_records])
    previews = np.array([_normalize(_get_preview(record)).ravel() for record in matched_records])
    for row, columns in iterate_matches(fingerprints[0], fingerprints[1][rows]):
        record = records[row]
        layout_distances = np.abs(layouts[columns] - compute_layout(record)).max(1)
        is_close = layout_distances <= _MAX_LAYOUT_DISTANCE
        is_close &= class_keys[columns] == _hash_classes(record)
        is_fixed_view = (
            not (is_close.all() and get_training_annotations(record))
            or max(len(columns), match_counts[rows[columns]].max()) > _MAX_COPY_COUNT
        )
        columns, preview = columns[is_close], _normalize(_get_preview(record))
        correlations = previews[columns] @ np.stack(
            [orient_array(preview, orientation).ravel() for orientation in range(8)], 1
        )
        distances = np.sqrt((2 - 2 * correlations.max(1)).clip(0))
        groups = defaultdict(list)
        for index in np.argsort(distances + layout_distances[is_close], kind="stable"):
            other = matched_records[columns[index]]
            if distances[index] > _MAX_PREVIEW_DISTANCE:
                continue
            key = *_get_camera_key(other), correlations[index].argmax()
            # Another exposure from the same camera is rejected here if its preview shows that.
            must_be_identical = is_fixed_view and key == (*_get_camera_key(record), 0)
            max_difference = _MAX_RESAVED_PREVIEW_DIFFERENCE if must_be_identical else 255
            difference = np.abs(_get_preview(record) - _get_preview(other)).max()
            if other["digest"] != record["digest"] and difference <= max_difference:
                groups[key].append(int(rows[columns[index]]))
        if groups:
            yield _Query(record, list(groups.values()), is_fixed_view)


def _confirm_copies(
    training_records: list[Record], mismatch_limit: int, query: _Query
) -> list[int]:
    """Return the candidates whose labels and pixels agree, except other exposures of the scene."""
    record, copies = query.record, []
    get_pixels = cache(partial(read_record_image, record))
    residuals_by_camera = defaultdict[object, dict[int, np.ndarray]](dict)
    for group in query.candidate_groups:
        mismatch_count = 0
        for index in group[: 8 * mismatch_limit]:  # labels are compared faster than pixels
            other = training_records[index]
            if not (orientations := _align_labels(record, other)):
                continue
            pixels, other_pixels = get_pixels(), read_record_image(other)
            orientation = _select_orientation(pixels, other_pixels, orientations)
            other_pixels = np.ascontiguousarray(orient_array(other_pixels, orientation))
            residual = compare_pixels(pixels, other_pixels)
            # A camera gives all its images one encoding, in which a copy is nearly identical.
            is_same_camera = orientation == 0 and _get_camera_key(record) == _get_camera_key(other)
            if residual is not None and (
                are_nearly_identical(pixels, other_pixels)
                or (is_same_camera and _is_resaved(record, other_pixels))
                or (is_same_camera and _is_resaved(other, pixels))
            ):
                copies.append(index)
            elif residual is not None and not (is_same_camera and query.is_fixed_view):
                key = *_get_camera_key(other), orientation
                residuals_by_camera[key][index] = residual.astype(np.int16)
                if len(residuals_by_camera[key]) == _MAX_EXPOSURE_COUNT:
                    break
            elif (mismatch_count := mismatch_count + 1) == mismatch_limit:
                break
    return copies + [
        index
        for residuals in residuals_by_camera.values()
        for index, residual in residuals.items()
        if not any(_are_independent(residual, other) for other in residuals.values())
    ]


def _is_resaved(original: Record, pixels: np.ndarray) -> bool:
    """Return whether `pixels` are `original` saved again, which changes clipped white areas."""
    return are_nearly_identical(read_resaved_image(original["file_name"]), pixels)


def _are_independent(residual: np.ndarray, witness_residual: np.ndarray) -> bool:
    """Return whether an image A and a candidate B each have noise that the other lacks.

    A copy inherits its original's noise. So its difference from the original is uncorrelated with
    the original's difference from a third exposure C.

    Args:
        residual: [H, W], A - B.
        witness_residual: [H, W], A - C.
    """
    ab, ac = residual.astype(np.float32), witness_residual.astype(np.float32)
    bc = ac - ab
    return bool(
        np.square(bc).mean() > 0.1  # else B and C are one exposure
        and (ab * ac).sum() > _MIN_NOISE_FRACTION * np.square(ac).sum()
        and -(ab * bc).sum() > _MIN_NOISE_FRACTION * np.square(bc).sum()
    )


def _align_labels(record: Record, other: Record) -> list[int]:
    """Return the orientations in which the boxes and classes of `other` match those of `record`."""
    annotations, other_annotations = map(get_training_annotations, (record, other))
    names = list(map(str, range(max((x["category_id"] for x in annotations), default=0) + 1)))
    size, other_size = ((x["width"], x["height"]) for x in (record, other))
    corners = np.array([x["bbox"] for x in other_annotations], float).reshape(-1, 2, 2) / other_size
    smallest_side = np.diff(corners, axis=1).max(2).min(initial=1) * min(max(size), max(other_size))
    orientations = []
    for orientation in range(8) if smallest_side >= _MIN_OBJECT_SIDE else ():
        points = corners[:, :, ::-1] if orientation & 4 else corners
        points = np.where([orientation & 1, orientation & 2], 1 - points, points)
        boxes = (np.sort(points, 1) * size).reshape(-1, 4).tolist()
        aligned: list[Annotation] = [x | {"bbox": box} for x, box in zip(other_annotations, boxes)]
        if have_same_objects(annotations, names, aligned, names):
            orientations.append(orientation)
    return orientations


def _select_orientation(pixels: np.ndarray, other: np.ndarray, orientations: list[int]) -> int:
    """Return the first of `orientations` that fits the thumbnails about as well as the best."""
    if len(orientations) == 1:
        return orientations[0]
    thumbnail, other_thumbnail = (
        _normalize(Image.fromarray(values).convert("L").resize((64, 64), reducing_gap=4))
        for values in (pixels, other)
    )
    errors = [np.square(thumbnail - orient_array(other_thumbnail, x)).sum() for x in orientations]
    return next(x for x, error in zip(orientations, errors) if error <= 1.25 * min(errors))


def _get_camera_key(record: Record) -> tuple[int, int, int]:
    return record["encoding"], record["width"], record["height"]


def _hash_classes(record: Record) -> int:
    return hash(tuple(sorted(x["category_id"] for x in get_training_annotations(record))))


def _get_preview(record: Record) -> np.ndarray:
    return np.frombuffer(record["preview"], np.uint8).reshape(16, 16).astype(np.float32)


def _normalize(image: np.ndarray | Image.Image) -> np.ndarray:
    """Return `image` with zero mean and unit norm."""
    values = np.array(image, np.float32)
    values -= values.mean()
    return values / max(float(np.linalg.norm(values)), 1)
