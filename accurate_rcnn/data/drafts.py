"""The mark by which a COCO file's model-labelled images are recognised until they are edited."""

import hashlib
import json
from typing import Any

MARK_KEY = "model_labelled"
DESCRIPTION = f"Model-labelled by Accurate R-CNN. Delete `{MARK_KEY}` from each image you confirm."
_UNMARKED_DESCRIPTION = "A model-labelled draft from Accurate R-CNN"  # written up to 0.4.0


def compute_mark(annotations: list[dict[str, Any]], class_names: dict[Any, str]) -> str:
    """Hash one image's labels, ignoring ids, order, scores and the formatting of numbers.

    Args:
        annotations: the image's COCO annotations.
        class_names: by category id.
    """

    def round_numbers(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(round_numbers, value))
        return round(value * 100) if isinstance(value, int | float) else value

    labels = [
        [class_names.get(x.get("category_id")), x.get("bbox"), x.get("segmentation") or []]
        for x in annotations
    ]
    text = "".join(sorted(json.dumps(round_numbers(label)) for label in labels))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def find_draft_ids(content: dict[str, Any]) -> list[Any]:
    """Return the ids of the images in a parsed COCO file whose labels are still a model's."""
    info = content.get("info")
    is_unmarked = isinstance(info, dict) and info.get("description") == _UNMARKED_DESCRIPTION
    if not (images := [x for x in content["images"] if is_unmarked or MARK_KEY in x]):
        return []
    annotations: dict[Any, list[Any]] = {image["id"]: [] for image in images}
    for annotation in content.get("annotations") or []:
        annotations.get(annotation["image_id"], []).append(annotation)
    if is_unmarked:
        return [key for key, values in annotations.items() if all("score" in x for x in values)]
    names = {category["id"]: category["name"] for category in content["categories"]}
    return [x["id"] for x in images if x[MARK_KEY] == compute_mark(annotations[x["id"]], names)]
