"""COCO JSON: boxes, polygons, compressed and uncompressed RLE, and crowds."""

from typing import Any

from ....errors import UserError
from ...drafts import find_draft_ids
from ...masks import compute_bounding_box, parse_numbers, parse_segmentation
from ...paths import infer_split
from ...problem_types import ProblemType
from ...records import normalize_id
from . import coco_dialects
from .geometry import build_rectangle, convert_centred_box
from .labels import PARSE_ERRORS, Entry, Labels, name_invalid_file, parse_class_name


def add_coco_files(labels: Labels, contents: dict[str, Any], has_other_labels: bool) -> None:
    """Add COCO files to `labels`, except detector output that other labels supersede.

    Args:
        labels: modified in place.
        contents: the parsed JSON by relative path.
        has_other_labels: whether the directory has usable labels in another format.
    """
    prediction_paths = {x for x in contents if coco_dialects.is_prediction_file(contents[x])}
    labelled_splits = {infer_split(path) for path in contents.keys() - prediction_paths}
    # The training file comes first, because it sets the order of the classes.
    for path in sorted(contents, key=lambda path: infer_split(path) not in ("train", "trainval")):
        split = infer_split(path)
        is_covered = split in labelled_splits if split else bool(labelled_splits)
        if path in prediction_paths and (has_other_labels or is_covered):
            message = "Every annotation has a score, so it is a detector's output and is not read."
            labels.report(ProblemType.DETECTIONS_BESIDE_LABELS, path, message)
        else:
            add_coco_file(labels, contents[path], path)
    sources = dict.fromkeys(entry.source for entry in labels.entries if entry.is_draft)
    if sources and (has_other_labels or any(x.source not in sources for x in labels.entries)):
        labels.entries = [entry for entry in labels.entries if not entry.is_draft]
        message = "Its model-labelled images are not read, since there are other labels."
        for source in sources:
            labels.report(ProblemType.DETECTIONS_BESIDE_LABELS, source, message)


def is_coco(content: Any) -> bool:
    keys = {"images", "annotations", "categories"}
    return isinstance(content, dict) and len(keys & content.keys()) > 1


def add_coco_file(labels: Labels, content: dict[str, Any], source: str) -> None:
    """Add the parsed COCO file `content`, whose relative path is `source`, to `labels`."""
    with name_invalid_file(source, "COCO"):
        names = _read_categories(content["categories"])
        entries = _read_images(content["images"], source)
        annotations = content.get("annotations") or []
        image_ids = [normalize_id(annotation["image_id"]) for annotation in annotations]
        for image_id in find_draft_ids(content):
            entries[normalize_id(image_id)].is_draft = True

    if coco_dialects.has_corner_boxes(annotations):
        raise UserError(
            f"In {source}, `area` shows that `bbox` is XYXY: (x1, y1, x2, y2). Convert it to "
            "COCO's (x, y, width, height)."
        )
    for keypoint_names in (category.get("keypoints") for category in content["categories"]):
        if isinstance(keypoint_names, list) and not labels.keypoint_names:
            labels.keypoint_names = list(map(str, keypoint_names))
    placeholder_id = _find_placeholder_id(content["categories"], annotations)
    class_names = {key: name for key, name in names.items() if key != placeholder_id}
    label_by_id = {key: labels.register_class(name) for key, name in class_names.items()}
    labels.report_duplicate_names(source, class_names)
    for annotation, image_id in zip(annotations, image_ids):
        if image_id not in entries:
            effect = f"is left out: there is no image {image_id}"
            message = f"Annotation {annotation.get('id')} {effect}."
            labels.report(ProblemType.ANNOTATION_WITHOUT_IMAGE, source, message)
            continue
        try:
            _add_annotation(labels, entries[image_id], annotation, label_by_id)
        except PARSE_ERRORS as error:
            entries[image_id].reject(error, f"Annotation {annotation.get('id')}: ")
    labels.entries.extend(entries.values())
    labels.categories[source] = names


def _read_categories(categories: list[dict[str, Any]]) -> dict[int | str, str]:
    names: dict[int | str, str] = {}
    for category in categories:
        key, name = normalize_id(category["id"]), parse_class_name(category["name"])
        if names.setdefault(key, name) != name:
            raise ValueError(f"category id {key} is both '{names[key]}' and '{name}'")
    # By id, as in Detectron2.
    return dict(sorted(names.items(), key=lambda pair: (isinstance(pair[0], str), pair[0])))


def _find_placeholder_id(categories: list[Any], annotations: list[Any]) -> int | str | None:
    """Return the id of Roboflow's unused root category, the parent of all others, if present."""
    root = min(categories, key=lambda category: str(category["id"]), default=None)
    parents = {str(x.get("supercategory")) for x in categories if x is not root}
    if root is None or parents != {str(root["name"])} or root.get("supercategory") == root["name"]:
        return None
    is_used = any(str(x.get("category_id")) == str(root["id"]) for x in annotations)
    return None if is_used else normalize_id(root["id"])


def _read_images(images: list[dict[str, Any]], source: str) -> dict[int | str, Entry]:
    entries: dict[int | str, Entry] = {}
    for image in images:
        key = normalize_id(image["id"])
        name = str(image.get("file_name") or image.get("coco_url") or key)
        if key in entries and entries[key].names != [name]:
            raise ValueError(f"image id {key} is both '{entries[key].names[0]}' and '{name}'")
        entry = entries[key] = Entry(source, [name], image_id=key, is_listed=True)
        with entry.catch_parse_errors():
            entry.set_stated_size(image.get("width"), image.get("height"))
    return entries


def _add_annotation(
    labels: Labels, entry: Entry, annotation: dict[str, Any], label_by_id: dict[int | str, int]
) -> None:
    category = normalize_id(annotation["category_id"])
    if category not in label_by_id:
        raise ValueError(f"category id {category} is not among the file's categories")
    mask = parse_segmentation(annotation.get("segmentation"))
    box = read_box(annotation, mask)
    box = box if mask else coco_dialects.apply_rotation(box, annotation)
    converted = entry.add_annotation(label_by_id[category], box, mask)
    if coco_dialects.is_ignored(annotation):
        converted["iscrowd"] = 1
    if (keypoints := annotation.get("keypoints")) and len(keypoints) % 3 == 0:
        values = enumerate(parse_numbers(keypoints))
        converted["keypoints"] = [value + 0.5 * (index % 3 < 2) for index, value in values]
    if annotation.get("area") and (area := parse_numbers([annotation["area"]])[0]) > 0:
        if mask or coco_dialects.is_plausible_area(area, converted["bbox"]):
            converted["area"] = area
        else:
            effect = f"has the area {area:g}, so the box area is used"
            message = f"Annotation {annotation.get('id')} {effect}."
            labels.report(ProblemType.AREA_MISMATCH, entry.source, message)


def read_box(annotation: dict[str, Any], mask: Any) -> list[float]:
    """Return a COCO annotation's or result's box as XYXY, from `mask` if it has no `bbox`."""
    if mask and not annotation.get("bbox"):
        return compute_bounding_box(mask)
    box = parse_numbers(annotation["bbox"])
    if len(box) == 5:  # Detectron2's XYWHA_ABS. Other conventions exist, so a mask has priority.
        rotated = build_rectangle(convert_centred_box(*box[:4]), -box[4])
        return compute_bounding_box(mask) if mask else rotated.box
    if len(box) != 4:
        raise ValueError(f"bbox has {len(box)} numbers instead of x, y, width and height")
    return [box[0], box[1], box[0] + box[2], box[1] + box[3]]
