"""Average precision by COCO's rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from pycocotools import mask as mask_utils

from ..data.masks import to_rle
from ..data.records import Annotation, Record
from .detections import Detections, to_xywh

# An area outside every range makes an object ignored, without the looser matching of a crowd.
_IGNORED_AREA = -1.0
_MAX_KEYPOINT_DETECTIONS = 20  # COCO's


def compute_coco_scores(
    task: str,
    records: list[Record],
    detections: list[Detections],
    classes: list[str],
    max_detections: int,
    oks_sigmas: Sequence[float] = (),
) -> dict[str, float]:
    """Compute COCO's AP and AR for one task.

    Args:
        task: "bbox", "segm" or "keypoints".
        records: the ground truth of each image.
        detections: the detections of each record.
        classes: the class names, by label.
        max_detections: the limit for each image and class. "keypoints" always uses 20.
        oks_sigmas: the OKS sigma of each keypoint, for "keypoints".

    Returns:
        Scores in percent by name, such as "AP50" or "AP-<class>", and "max_detections". A score
        without ground truth is NaN.
    """
    # pycocotools ranks equal scores by image id.
    ids = [(isinstance(record["image_id"], str), record["image_id"]) for record in records]
    order = sorted(range(len(records)), key=ids.__getitem__)
    records, detections = [records[i] for i in order], [detections[i] for i in order]
    inputs = build_coco_inputs(task, records, detections, classes)
    evaluation = COCOeval_faster(*inputs, task, print_function=lambda *_: None)
    if task == "keypoints":
        max_detections = _MAX_KEYPOINT_DETECTIONS
        evaluation.params.kpt_oks_sigmas = np.array(oks_sigmas)
    evaluation.params.maxDets = [max_detections]
    evaluation.evaluate()
    evaluation.accumulate()

    # [IoU threshold, recall, class, size]
    precision = np.asarray(evaluation.eval["precision"])[..., 0]
    scores = {
        "AP": _compute_mean_percent(precision[..., 0]),
        "AP50": _compute_mean_percent(precision[0, ..., 0]),
        "AP75": _compute_mean_percent(precision[5, ..., 0]),
        **{
            f"AP{size}": _compute_mean_percent(precision[..., index])
            for index, size in enumerate("ml" if task == "keypoints" else "sml", 1)
        },
        "AR": _compute_mean_percent(np.asarray(evaluation.eval["recall"])[:, :, 0, 0]),
        "max_detections": max_detections,
    }
    for label, name in enumerate(classes):
        scores[f"AP-{name}"] = _compute_mean_percent(precision[:, :, label, 0])
        scores[f"AP50-{name}"] = _compute_mean_percent(precision[0, :, label, 0])
    return scores


def build_coco_inputs(
    task: str, records: list[Record], detections: list[Detections], classes: list[str]
) -> tuple[COCO, COCO]:
    """Convert the arguments of `compute_coco_scores` to the inputs of `COCOeval`.

    Images and annotations are renumbered from 1, because pycocotools treats id 0 as unmatched.

    Returns:
        The ground truth and the results.
    """
    ground_truth: list[dict[str, Any]] = [
        _convert_annotation(task, annotation, record) | {"image_id": image_id}
        for image_id, record in enumerate(records, 1)
        for annotation in record["annotations"]
    ]
    if task == "keypoints":
        unlabelled_keypoints = [0.0] * max(len(x["keypoints"]) for x in ground_truth)
        for annotation in ground_truth:
            keypoints = annotation["keypoints"] = annotation["keypoints"] or unlabelled_keypoints
            annotation["num_keypoints"] = sum(visibility > 0 for visibility in keypoints[2::3])
    results = [
        result | {"image_id": image_id}
        for image_id, image_detections in enumerate(detections, 1)
        for result in _convert_detections(task, image_detections)
    ]
    return _build_coco(ground_truth, records, classes), _build_coco(results, records, classes)


def _compute_mean_percent(values: np.ndarray) -> float:
    defined = values[values > -1]
    return float(defined.mean() * 100) if defined.size else float("nan")


def _convert_annotation(task: str, annotation: Annotation, record: Record) -> dict[str, Any]:
    x1, y1, x2, y2 = annotation["bbox"]
    result = {
        "category_id": annotation["category_id"],
        "iscrowd": annotation.get("iscrowd", 0),
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "area": annotation.get("area", (x2 - x1) * (y2 - y1)),
    }
    mask = annotation.get("segmentation")
    if mask and "area" not in annotation and record["width"]:
        result["area"] = float(mask_utils.area(to_rle(mask, record["height"], record["width"])))
    if task == "segm":
        segmentation = mask or [[x1, y1, x2, y1, x2, y2, x1, y2]]
        result["segmentation"] = to_rle(segmentation, record["height"], record["width"])
    if task == "keypoints":
        result["keypoints"] = annotation.get("keypoints", [])
    if annotation.get("difficult") or (task == "segm" and not mask):
        result["area"] = _IGNORED_AREA
    return result


def _convert_detections(task: str, detections: Detections) -> list[dict[str, Any]]:
    columns = to_xywh(detections.boxes), detections.scores, detections.labels
    results = [
        {"category_id": label, "score": score, "bbox": box, "area": box[2] * box[3]}
        for box, score, label in zip(*(column.tolist() for column in columns))
    ]
    if task == "segm":
        for result, rle in zip(results, detections.masks or []):
            result |= {"segmentation": rle, "area": float(mask_utils.area(rle))}
    if task == "keypoints" and detections.keypoints is not None:
        for result, points in zip(results, detections.keypoints):
            area = float(np.ptp(points[:, :2], axis=0).prod())
            result |= {"keypoints": points.ravel().tolist(), "area": area}
    return results


def _build_coco(
    annotations: list[dict[str, Any]], records: list[Record], classes: list[str]
) -> COCO:
    for number, annotation in enumerate(annotations, 1):
        annotation["id"] = number
    coco = COCO()
    coco.dataset = {
        "images": [
            {"id": number, "width": record["width"], "height": record["height"]}
            for number, record in enumerate(records, 1)
        ],
        "categories": [{"id": label, "name": name} for label, name in enumerate(classes)],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
