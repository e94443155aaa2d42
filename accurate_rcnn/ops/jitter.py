"""Randomly shifted ground-truth boxes, which are positive RoIs even while the RPN is untrained."""

import torch
from torch import Tensor

from .boxes import gather_boxes

# The deviation of each edge, as a fraction of the object's side. The median IoU is then 0.65.
_EDGE_DEVIATION = 0.14


def sample_jittered_boxes(gt_boxes: Tensor, gt_counts: Tensor, count: int) -> Tensor:
    """Return Tensor[N, count, 4]. The boxes of an image without objects are empty.

    Args:
        gt_boxes: Tensor[N, M, 4], zero in the padding.
        gt_counts: Tensor[N], the number of objects in each image.
    """
    fractions = torch.rand(len(gt_boxes), count, device=gt_boxes.device)
    boxes = gather_boxes(gt_boxes, (fractions * gt_counts[:, None]).long())
    sides = (boxes[..., 2:] - boxes[..., :2]).repeat(1, 1, 2)
    return boxes + _EDGE_DEVIATION * sides * torch.randn_like(boxes)
