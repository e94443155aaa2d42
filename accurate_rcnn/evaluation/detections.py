"""One image's detections and its ground truth, as arrays."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

from ..data import masks
from ..data.records import Record, Rle

if TYPE_CHECKING:
    from detectron2.structures import Instances


@dataclass
class Detections:
    boxes: np.ndarray  # [N, 4] x1, y1, x2, y2
    scores: np.ndarray  # [N], descending
    labels: np.ndarray  # [N]
    masks: list[Rle] | None = None
    keypoints: np.ndarray | None = None  # [N, K, 3] x, y, score

    @classmethod
    def from_arrays(
        cls,
        boxes: object,
        scores: object,
        labels: object,
        rles: list[Rle] | None = None,
        keypoints: np.ndarray | None = None,
    ) -> "Detections":
        """Build detections that are sorted by descending score.

        Args:
            boxes: array-like [N, 4], as (x1, y1, x2, y2).
            scores, labels: array-like [N], in any order.
            rles: N masks.
            keypoints: [N, K, 3]
        """
        unsorted = cls(
            np.array(boxes, float).reshape(-1, 4),
            np.array(scores, float),
            np.array(labels, int),
            rles,
            keypoints,
        )
        return unsorted[np.argsort(-unsorted.scores, kind="stable")]

    @classmethod
    def from_instances(cls, instances: "Instances") -> "Detections":
        """Convert one image's `instances`, with `pred_masks`, `rle_masks` or `box_masks` as RLE."""
        instances = instances.to("cpu")
        rles = None
        if instances.has("pred_masks"):
            rles = [masks.encode(mask) for mask in instances.pred_masks.numpy()]
        elif instances.has("rle_masks"):
            rles = instances.rle_masks
        elif instances.has("box_masks"):
            rles = [patch.to_rle(*instances.image_size) for patch in paste_mask_patches(instances)]
        return cls.from_arrays(
            instances.pred_boxes.tensor.numpy(),
            instances.scores.numpy(),
            instances.pred_classes.numpy(),
            rles,
            instances.pred_keypoints.float().numpy() if instances.has("pred_keypoints") else None,
        )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, selection: np.ndarray) -> "Detections":
        rles = (
            None if self.masks is None else [self.masks[i] for i in np.arange(len(self))[selection]]
        )
        keypoints = None if self.keypoints is None else self.keypoints[selection]
        return Detections(
            self.boxes[selection], self.scores[selection], self.labels[selection], rles, keypoints
        )


def paste_mask_patches(instances: "Instances") -> list[masks.Patch]:
    """Return each of `instances.box_masks`, pasted into the pixels that its box covers."""
    from ..ops.pasting import paste_masks_locally

    pasted = paste_masks_locally(instances.box_masks[:, 0], instances.pred_boxes.tensor)
    return [masks.Patch(x, y, pixels.numpy()) for x, y, pixels in pasted]


class GroundTruthArrays(NamedTuple):
    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    ignored: np.ndarray  # crowds and VOC's difficult objects: excluded from the scores

    @classmethod
    def from_record(cls, record: Record) -> "GroundTruthArrays":
        annotations = record["annotations"]
        crowd = np.array([annotation.get("iscrowd", 0) for annotation in annotations], bool)
        return cls(
            np.array([annotation["bbox"] for annotation in annotations], float).reshape(-1, 4),
            np.array([annotation["category_id"] for annotation in annotations], int),
            crowd,
            crowd | np.array([annotation.get("difficult", 0) for annotation in annotations], bool),
        )


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Convert [N, 4] `boxes` from (x1, y1, x2, y2) to (x, y, width, height)."""
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)


def compute_ious(first: np.ndarray, second: np.ndarray, is_crowd: object = False) -> np.ndarray:
    """Compute the IoU of every pair of boxes.

    Args:
        first, second: [N, 4] and [M, 4], as (x1, y1, x2, y2).
        is_crowd: a bool, or one for each of `second`. If true, the union is the area of `first`.

    Returns:
        [N, M]
    """
    if not len(first) or not len(second):
        return np.zeros((len(first), len(second)))
    return mask_utils.iou(to_xywh(first), to_xywh(second), np.full(len(second), is_crowd, np.uint8))


def compute_overlaps(detections: Detections, ground_truth: GroundTruthArrays) -> np.ndarray:
    """Return the [detections, objects] IoU. For a crowd, the union is the detection's area."""
    return compute_ious(detections.boxes, ground_truth.boxes, ground_truth.crowd)
