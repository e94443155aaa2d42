"""The report's images. Boxes and class names are SVG overlays, so the names remain text."""

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.images.decoding import read_record_image
from ..errors import UserError
from ..evaluation.scoring import Evaluation

_MAX_WORST_IMAGES = 9
_MAX_IMAGE_SIDE = 640
_MIN_CROP_SIDE = 32
_MAX_BOXES = 300
_BOX_STYLES = "truth", "missed", "right"  # the other verdicts have the style "wrong"


def encode_data_uri(image: Image.Image) -> str:
    """Return `image` as a JPEG data URI, reduced to at most 640 pixels a side."""
    image, content = image.copy(), io.BytesIO()
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    image.save(content, "JPEG", quality=78)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def crop_around_box(
    pixels: np.ndarray, box: np.ndarray, scale: float, max_side: int = _MAX_IMAGE_SIDE
) -> tuple[str, Callable[[np.ndarray], np.ndarray]]:
    """Crop a square of `scale` times the longer side of `box`, with the same centre.

    Returns:
        The crop's data URI, and a function from [..., 2k] coordinates to percent of the crop.
    """
    side = max(round(scale * (box[2:] - box[:2]).max()), _MIN_CROP_SIDE)
    x, y = ((box[:2] + box[2:] - side) / 2).round().astype(int).tolist()
    crop = Image.fromarray(pixels).crop((x, y, x + side, y + side))
    crop.thumbnail((max_side, max_side))

    def convert_to_percent(points: np.ndarray) -> np.ndarray:
        return ((points.reshape(-1, 2) - (x, y)) * 100 / side).reshape(points.shape)

    return encode_data_uri(crop), convert_to_percent


def select_worst_images(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Return the template's data for the images with the most errors at the threshold."""
    counts = np.array([diagnosis.errors.total() for diagnosis in evaluation.diagnoses])
    worst = np.argsort(-counts, kind="stable")[:_MAX_WORST_IMAGES]
    return [_annotate_image(evaluation, int(index)) for index in worst if counts[index]]


def _annotate_image(evaluation: Evaluation, index: int) -> dict[str, Any]:
    record, names = evaluation.split.records[index], evaluation.split.classes
    ground_truth, detections = evaluation.ground_truths[index], evaluation.detections[index]
    diagnosis = evaluation.diagnoses[index]
    try:
        uri = encode_data_uri(Image.fromarray(read_record_image(record)))
    except UserError:
        uri = None  # a results file can be scored without the images
    objects = [
        (ground_truth.boxes[row], names[ground_truth.labels[row]], verdict)
        for row, verdict in enumerate(np.where(diagnosis.missed, "missed", "truth").tolist())
        if not ground_truth.ignored[row]
    ]
    predictions = [
        (detections.boxes[row], f"{names[detections.labels[row]]} {detections.scores[row]:.2f}", x)
        for row, x in enumerate(diagnosis.verdicts)
        if x != "ignored"
    ]
    boxes = [
        {"box": box, "kind": x if x in _BOX_STYLES else "wrong", "text": text, "verdict": x}
        for box, text, x in objects[:_MAX_BOXES] + predictions[:_MAX_BOXES]
    ]
    extent = np.concatenate([ground_truth.boxes, detections.boxes]).max(0, initial=1)
    return {
        "name": Path(record["file_name"]).name,
        "uri": uri,
        "width": record["width"] or extent[2],
        "height": record["height"] or extent[3],
        "boxes": boxes,
        "errors": diagnosis.errors,
    }
