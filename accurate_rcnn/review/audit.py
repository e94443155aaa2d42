"""The `audit` command: from a model and labelled images to `suspects.json` and `audit.html`."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint import read_checkpoint
from ..data.checks.problems import count_objects_per_class
from ..data.images.decoding import read_record_image
from ..data.records import Split, compute_detection_limit, get_training_annotations
from ..data.selection import read_test_data
from ..data.splits.access import build_split
from ..data.splits.history import History
from ..errors import UserError, format_names
from ..evaluation.detections import Detections, GroundTruthArrays, compute_ious, compute_overlaps
from ..inference.detector import Detector, is_onnx_file
from ..report.images import crop_around_box
from ..report.rendering import write_page
from ..utils.files import write_json
from ..utils.log import configure_logging, logger
from ..utils.output_directory import claim_paths, lock_directory
from .appearance import CropEncoder
from .detection import BOXES_ONLY, detect_split, map_model_labels
from .ranking import Suspect, rank_suspects
from .samples import BoxEncoder

_SUSPECTS_NAME, _PAGE_NAME = "suspects.json", "audit.html"
# A weak detection still separates a hard object from the background.
_SCORE_THRESHOLD, _DETECTION_LIMIT_FACTOR = 0.002, 3
# With fewer, the classifier has no correct labels to contrast with the simulated errors.
_MIN_LABELLED_IMAGES = 2
_MAX_UNLABELLED_IOU = 0.3
_SYSTEMATIC_FRACTION, _SYSTEMATIC_COUNT = 0.05, 20
_CROP_COUNT, _CROP_SCALE, _CROP_SIDE = 200, 2.0, 256


def audit_labels(
    model: str,
    data_paths: Sequence[Path],
    output_directory: Path,
    split_name: str = "all",
    config: str | None = None,
    device: str | None = None,
) -> None:
    """Rank the likely label errors, and write `suspects.json` and `audit.html`.

    Args:
        model, config, device: as in `Detector.load`. The model may be trained on these images.
        data_paths, split_name: the values of `--data` and `--split`.
    """
    classes = read_checkpoint(model).get_history().classes if not is_onnx_file(model) else ()
    dataset, _ = read_test_data(data_paths, split_name, History(classes=classes))
    split = build_split(dataset, split_name, is_scored=False)
    with lock_directory(output_directory), configure_logging(None):
        claim_paths(output_directory, [_SUSPECTS_NAME, _PAGE_NAME])
        limit = _DETECTION_LIMIT_FACTOR * compute_detection_limit(split.records)
        overrides = [*BOXES_ONLY, "TEST.DETECTIONS_PER_IMAGE", limit]
        detector = Detector.load(
            model, config, threshold=_SCORE_THRESHOLD, device=device, overrides=overrides
        )
        split, unknown_names = _exclude_unknown_classes(split, map_model_labels(detector, split))
        if sum(map(bool, map(get_training_annotations, split.records))) < _MIN_LABELLED_IMAGES:
            raise UserError(
                f"{split.name} has fewer than {_MIN_LABELLED_IMAGES} images with labels of the "
                "model's classes. To draft labels, use `accurate-rcnn predict --coco`."
            )
        unlabelled_counts: Counter[int] = Counter()
        suspects = rank_suspects(split, _examine_images(detector, split, unlabelled_counts))
        write_json(output_directory / _SUSPECTS_NAME, [_to_json(x, split) for x in suspects])
        write_page(
            output_directory / _PAGE_NAME,
            model=detector.checkpoint_path.name,
            data=split.name,
            image_count=len(split.records),
            unknown_classes=format_names(unknown_names),
            classes=_summarize_classes(split, unlabelled_counts),
            suspect_counts=Counter(suspect.type for suspect in suspects),
            crops=[_build_crop(x, split, dataset.directory) for x in suspects[:_CROP_COUNT]],
        )
        logger.info(
            f"Ranked {len(suspects):,} suspects in {len(split.records):,} images. The likeliest "
            f"are in {output_directory / _PAGE_NAME}"
        )


def _exclude_unknown_classes(split: Split, known_labels: np.ndarray) -> tuple[Split, list[str]]:
    """Turn the labels of classes that the model lacks into crowds, and return those classes."""
    records, known, unknown = list[Any](), set(known_labels.tolist()), set[int]()
    for record in split.records:
        annotations = [
            x if x["category_id"] in known else x | {"iscrowd": 1} for x in record["annotations"]
        ]
        unknown |= {x["category_id"] for x in annotations} - known
        records.append(record | {"annotations": annotations})
    if names := [split.classes[label] for label in sorted(unknown)]:
        logger.info(f"The model does not know {format_names(names)}, so those are not audited.")
    return replace(split, records=records), names


def _examine_images(
    detector: Detector, split: Split, unlabelled_counts: Counter[int]
) -> Iterator[tuple[Detections, BoxEncoder]]:
    """Yield each image's detections and encoder, and count confident ones without a label."""
    encoder = CropEncoder(detector.model.device)
    for record, (pixels, detections) in zip(split.records, detect_split(detector, split)):
        confident = detections[detections.scores >= detector.recommended_threshold]
        ious = compute_overlaps(confident, GroundTruthArrays.from_record(record)).max(1, initial=0)
        unlabelled_counts.update(confident.labels[ious < _MAX_UNLABELLED_IOU].tolist())
        yield detections, partial(encoder, pixels)


def _summarize_classes(split: Split, unlabelled_counts: Counter[int]) -> list[dict[str, Any]]:
    label_counts = count_objects_per_class(split.records)
    return [
        {
            "name": split.classes[label],
            "label_count": label_counts[label],
            "unlabelled_count": unlabelled_counts[label],
            "is_often_unlabelled": unlabelled_counts[label]
            >= max(_SYSTEMATIC_FRACTION * label_counts[label], _SYSTEMATIC_COUNT),
        }
        for label in sorted(label_counts | unlabelled_counts)
    ]


def _to_json(suspect: Suspect, split: Split) -> dict[str, Any]:
    return {
        "file": split.records[suspect.image_index]["file_name"],
        "type": suspect.type,
        "score": round(suspect.score, 6),
        "box": suspect.box.round(2).tolist(),
    }


def _build_crop(suspect: Suspect, split: Split, data_directory: Path) -> dict[str, Any]:
    record = split.records[suspect.image_index]
    boxes = np.stack([suspect.box, suspect.suggested_box])
    union = np.append(boxes[:, :2].min(0), boxes[:, 2:].max(0))
    pixels, ground_truth = read_record_image(record), GroundTruthArrays.from_record(record)
    uri, convert_to_percent = crop_around_box(pixels, union, _CROP_SCALE, _CROP_SIDE)
    neighbours = convert_to_percent(ground_truth.boxes)
    is_visible = compute_ious(neighbours, np.array([[0, 0, 100, 100.0]]))[:, 0] > 0
    return {
        "uri": uri,
        "file": os.path.relpath(record["file_name"], data_directory),
        "type": suspect.type,
        "score": suspect.score,
        "name": split.classes[suspect.label],
        "suggested_name": split.classes[suspect.suggested_label],
        "box": convert_to_percent(suspect.box),
        "suggested_box": convert_to_percent(suspect.suggested_box),
        "neighbours": [
            (box, split.classes[label])
            for box, label in zip(neighbours[is_visible], ground_truth.labels[is_visible])
        ],
    }
