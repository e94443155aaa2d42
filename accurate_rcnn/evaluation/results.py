"""COCO results files, a list of {image_id, category_id, bbox, score, segmentation}.

The `predictions.json` of `predict` is read into the same format.
"""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..data.masks import parse_numbers, parse_segmentation, to_rle
from ..data.paths import get_stem
from ..data.reading.entries import check_mask
from ..data.reading.formats.coco import read_box
from ..data.reading.formats.labels import PARSE_ERRORS
from ..data.records import Record, Split, match_spellings, normalize_id
from ..errors import UserError, format_names
from ..utils.files import read_json, write_json
from ..utils.log import logger
from .detections import Detections, to_xywh


def write_results(path: Path, split: Split, detections: list[Detections]) -> None:
    """Write a COCO results file with the data's own ids, as an evaluation server requires.

    Args:
        detections: one element for each of `split.records`. Classes without an id are skipped.
    """
    id_by_name = {name: key for key, name in split.categories.items()}
    results = []
    for record, image in zip(split.records, detections):
        for index, box in enumerate(to_xywh(image.boxes).round(5).tolist()):
            if (name := split.classes[image.labels[index]]) in id_by_name:
                ids = {"image_id": record["image_id"], "category_id": id_by_name[name]}
                result = ids | {"bbox": box, "score": round(float(image.scores[index]), 7)}
                if image.keypoints is not None:
                    result["keypoints"] = (image.keypoints[index] - (0.5, 0.5, 0)).ravel().tolist()
                if image.masks:
                    result["segmentation"] = image.masks[index]
                results.append(result)
    write_json(path, results, indent=None)


class Results(NamedTuple):
    path: Path
    detections: list[Any]  # in COCO's results format
    class_names: frozenset[str] = frozenset()  # those of a `predictions.json`, which has no ids

    def matches_records(self, records: list[Record]) -> bool:
        """Return whether there are detections, and all of them are in `records`."""
        references = _get_image_references(self.detections)
        return bool(references) and references <= _index_images(records, references).keys()


def read_results(path: Path) -> Results:
    """Read a COCO results file, or the `predictions.json` of `predict`."""
    entries = read_json(path)
    if not isinstance(entries, list):
        raise UserError(f"{path} is not a COCO results file, which is a list of detections.")
    if not (entries and isinstance(entries[0], dict) and "detections" in entries[0]):
        return Results(path, entries)
    try:
        detections = [
            _convert_prediction(record["file"], prediction)
            for record in entries
            for prediction in record["detections"]
        ]
    except PARSE_ERRORS as error:
        raise UserError(f"{path} is not a valid predictions.json: {error!r}.") from None
    return Results(path, detections, frozenset(entry["category_id"] for entry in detections))


def _convert_prediction(file_name: str, prediction: dict[str, Any]) -> dict[str, Any]:
    x1, y1, x2, y2 = parse_numbers(prediction["box"])
    return {
        "image_id": file_name,
        "category_id": str(prediction["class"]),
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "score": prediction["score"],
        "segmentation": prediction.get("mask"),
    }


def group_results(results: Results, split: Split) -> list[Detections]:
    """Group `results` by image, and map their categories to the labels of `split`.

    Returns:
        The detections of each of `split.records`.

    Raises:
        UserError: a detection is malformed or has an unknown image or category id, or only some
            detections have a mask.
    """
    path, entries, class_names = results
    index_by_image = _index_images(split.records, _get_image_references(entries))
    label_by_name = {name: label for label, name in enumerate(split.classes)}
    spellings = match_spellings(list(class_names), list(split.class_map or split.classes))
    names = {name: split.class_map.get(spelling, spelling) for name, spelling in spellings.items()}
    rows: list[list[Any]] = [[] for _ in split.records]
    unknown_images: Counter[Any] = Counter()
    unscored_counts: Counter[str] = Counter()
    for number, entry in enumerate(entries, 1):
        try:
            image, category = normalize_id(entry["image_id"]), normalize_id(entry["category_id"])
            name = split.categories.get(category, category)
            if class_names:
                name = names[entry["category_id"]]
            if (index := index_by_image.get(image)) is None:
                unknown_images[image] += 1
            elif name in label_by_name and isinstance(name, str):
                row = _parse_detection(entry, split.records[index])
                rows[index].append((*row, label_by_name[name]))
            elif class_names or category in split.categories:
                unscored_counts[str(name)] += 1
            else:
                known_ids = format_names(f"{key} ({x})" for key, x in split.categories.items())
                raise ValueError(f"category id {category} is not one of the data's: {known_ids}")
        except PARSE_ERRORS as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise UserError(f"Detection {number} in {path}: {reason}.") from None
    if unknown_images:
        raise UserError(
            f"{path} has detections for images that are not in {split.name}: "
            f"ids {format_names(unknown_images)}. "
            "Name the split that they were made on with --split."
        )
    for name, count in unscored_counts.items():
        logger.info(
            f"{count:,} detections of '{name}' are not scored: it is not a class of the data."
        )

    if (empty_count := sum(not image for image in rows)) > len(rows) / 2:
        logger.info(
            f"{path} has no detection for {empty_count:,} of the {len(rows):,} images. "
            "Check --split."
        )

    mask_flags = {row[2] is not None for image in rows for row in image}
    if len(mask_flags) > 1:
        raise UserError(
            f"Only some detections in {path} have a segmentation. Provide it for all or none."
        )
    columns = [[list(column) for column in zip(*image)] or [[], [], [], []] for image in rows]
    return [
        Detections.from_arrays(boxes, scores, labels, rles if True in mask_flags else None)
        for boxes, scores, rles, labels in columns
    ]


def _get_image_references(detections: list[Any]) -> set[int | str]:
    """Return the image ids in `detections`. `group_results` reports the malformed ones."""
    references = set()
    for detection in detections:
        with suppress(*PARSE_ERRORS):
            references.add(normalize_id(detection["image_id"]))
    return references


def _index_images(records: list[Record], references: set[int | str]) -> dict[int | str, int]:
    """Return each record's index by id, file name, stem or path: the first that fits all
    `references`. A numeric stem may be another image's id, so one file uses only one of them."""
    paths = [record["file_name"] for record in records]
    indices, image_ids = [], [record["image_id"] for record in records]
    for keys in (image_ids, map(os.path.basename, paths), map(get_stem, paths)):
        identifiers = list(map(normalize_id, keys))
        counts = Counter(identifiers)
        indices.append({key: index for index, key in enumerate(identifiers) if counts[key] == 1})
    if index_by_key := next((index for index in indices if references <= index.keys()), None):
        return index_by_key
    # A path may be relative to another working directory, so it is matched by suffix.
    by_suffix: dict[str, list[int]] = defaultdict(list)
    for index, path in enumerate(paths):
        # A draft's images are links, and its predictions name their targets.
        target = os.readlink(path) if os.path.islink(path) else path
        for path_suffix in {*_list_path_suffixes(path), *_list_path_suffixes(target)}:
            by_suffix[path_suffix].append(index)
    by_path = {}
    for reference in references:
        matches = next(filter(None, map(by_suffix.get, _list_path_suffixes(reference))), [])
        if len(matches) == 1:
            by_path[reference] = matches[0]
    return indices[1] | by_path | indices[0]


def _list_path_suffixes(path: int | str) -> list[str]:
    """Return "a/b/c.jpg" and "b/c.jpg" for "a/b/c.jpg". "c.jpg" could be in another split."""
    components = os.path.normpath(str(path)).split("/")
    return ["/".join(components[start:]) for start in range(max(len(components) - 1, 1))]


def _parse_detection(entry: dict[str, Any], record: Record) -> tuple[list[float], float, Any]:
    mask = parse_segmentation(entry.get("segmentation"))
    box = read_box(entry, mask)
    if mask:
        check_mask(mask, (record["width"], record["height"]))
        mask = to_rle(mask, record["height"], record["width"])
    return box, parse_numbers([entry["score"]])[0], mask
