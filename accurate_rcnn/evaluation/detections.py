"""One image's detections and its ground truth, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

from ..data.masks import Patch, encode
from ..data.records import Record
from ..ops.geometry import get_geometry

if TYPE_CHECKING:
    from detectron2.structures import Instances


@dataclass
class Detections:
    """The result type of prediction, tiling, drawing and scoring, in the image's own pixels."""

    boxes: np.ndarray  # [N, 4]
    scores: np.ndarray  # [N], descending. NaN for ground truth that is drawn.
    labels: np.ndarray  # [N]
    masks: list[Any] | None = None  # each a box-local `Patch`, or an RLE after `encode_masks`
    keypoints: np.ndarray | None = None  # [N, K, 3] x, y, score

    @classmethod
    def from_arrays(
        cls,
        boxes: object,
        scores: object,
        labels: object,
        masks: list[Any] | None = None,
        keypoints: np.ndarray | None = None,
    ) -> "Detections":
        """Build detections that are sorted by descending score.

        Args:
            boxes: array-like [N, 4], as (x1, y1, x2, y2).
            scores, labels: array-like [N], in any order.
            masks: N masks.
            keypoints: [N, K, 3]
        """
        box_array = np.array(boxes, float).reshape(-1, 4)
        unsorted = cls(box_array, np.array(scores, float), np.array(labels, int), masks, keypoints)
        return unsorted[np.argsort(-unsorted.scores, kind="stable")]

    @classmethod
    def from_instances(cls, instances: "Instances") -> "Detections":
        """Convert one image's `instances`. Full-size masks become RLE, and others stay local."""
        instances = instances.to("cpu")
        masks: list[Any] | None = None
        if (local := getattr(instances, "get_local_masks", lambda: None)()) is not None:
            masks = [Patch(x, y, pixels.numpy()) for x, y, pixels in local.patches]
        elif instances.has("pred_masks"):
            masks = list(map(encode, instances.pred_masks.numpy()))
        keypoints = None
        if instances.has("pred_keypoints"):
            keypoints = instances.pred_keypoints.float().numpy()
        boxes, scores = instances.pred_boxes.tensor.numpy(), instances.scores.numpy()
        return cls.from_arrays(boxes, scores, instances.pred_classes.numpy(), masks, keypoints)

    @classmethod
    def concatenate(cls, parts: Sequence["Detections"]) -> "Detections":
        """Join one or more `parts` with the same fields, in order and without sorting."""
        fields = zip(*((x.boxes, x.scores, x.labels) for x in parts))
        boxes, scores, labels = map(np.concatenate, fields)
        masks = None if parts[0].masks is None else [mask for x in parts for mask in x.masks or ()]
        keypoints = [x.keypoints for x in parts if x.keypoints is not None]
        return cls(boxes, scores, labels, masks, np.concatenate(keypoints) if keypoints else None)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, selection: Any) -> "Detections":
        """Select rows by a bool array, indices or a slice."""
        rows = np.arange(len(self))[selection]
        masks = None if self.masks is None else [self.masks[row] for row in rows]
        keypoints = None if self.keypoints is None else self.keypoints[rows]
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows], masks, keypoints)

    def translate(self, x: int, y: int) -> "Detections":
        """Return a copy whose boxes, local masks and keypoints are shifted by (`x`, `y`) pixels."""
        return replace(
            self,
            boxes=get_geometry(self.boxes).translate(self.boxes, x, y),
            masks=self.masks and [Patch(m.x + x, m.y + y, m.pixels) for m in self.masks],
            keypoints=None if self.keypoints is None else self.keypoints + (x, y, 0),
        )

    def encode_masks(self, image_size: Sequence[int]) -> "Detections":
        """Return a copy with each mask as RLE in an image of `image_size`, (height, width)."""
        if not self.masks or not isinstance(self.masks[0], Patch):
            return self
        return replace(self, masks=[mask.to_rle(*image_size) for mask in self.masks])

    def to_instances(self, image_size: Sequence[int]) -> "Instances":
        """Return Detectron2's fields on the CPU. Local masks become `pred_masks` when read."""
        import torch  # `check` draws detections without loading it
        from detectron2.structures import Boxes

        from ..modeling.adapters.masks import LazyMaskInstances, PatchMasks

        instances = LazyMaskInstances(tuple(image_size), pred_boxes=Boxes(torch.tensor(self.boxes)))
        instances.scores = torch.tensor(self.scores).float()
        instances.pred_classes = torch.tensor(self.labels)
        if self.masks is not None:
            patches = [(x, y, torch.from_numpy(pixels)) for x, y, pixels in self.masks]
            instances.pred_masks = PatchMasks(patches, image_size)
        if self.keypoints is not None:
            instances.pred_keypoints = torch.tensor(self.keypoints).float()
        return instances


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
