"""The inverse of `collate_examples`, for a model that cannot run on a padded batch."""

from typing import Any

import torch
from detectron2.structures import BitMasks, Boxes, Instances

from ...structures.padded import PaddedBatch
from .masks import BoxMasks


def convert_to_examples(batch: PaddedBatch) -> list[dict[str, Any]]:
    """Return `batch` as Detectron2's list of dicts, with full-size ground-truth masks."""
    examples: list[dict[str, Any]] = []
    for index, (height, width) in enumerate(batch.image_sizes.tolist()):
        examples.append({"image": batch.images[index, :, :height, :width]})
        if batch.gt_boxes is None or batch.gt_classes is None:
            continue
        slots = index, batch.gt_classes[index] >= 0
        boxes, size = batch.gt_boxes[slots], (height, width)
        instances = Instances(size, gt_boxes=Boxes(boxes), gt_classes=batch.gt_classes[slots])
        if batch.gt_masks is not None and batch.gt_has_mask is not None:
            masks = batch.gt_masks[slots].float()
            rows = torch.arange(len(masks), device=masks.device)
            local = BoxMasks(masks, rows, boxes, size, masks if masks.is_cuda else None)
            instances.gt_masks = BitMasks(local.build_full_masks())
            instances.gt_has_mask = batch.gt_has_mask[slots]
        examples[-1]["instances"] = instances
    return examples
