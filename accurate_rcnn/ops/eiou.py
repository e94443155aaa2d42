"""Effective IoU: IoU, weighted by how central a box is within a reference box.

Boxes are (x1, y1, x2, y2) in the last dimension, and the other dimensions broadcast.
"""

import torch
from torch import Tensor


def at_least_fp32(tensor: Tensor) -> Tensor:
    """Return `tensor` in fp32, or in fp64 if it is. In bf16, the coordinate 1203 becomes 1200."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def safe_divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide a `numerator` that is 0 wherever `denominator` is, with finite gradients."""
    return numerator / torch.where(denominator > 0, denominator, 1.0)


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(first: Tensor, second: Tensor) -> Tensor:
    x1, y1, x2, y2 = first.unbind(-1)
    u1, v1, u2, v2 = second.unbind(-1)
    width = (torch.minimum(x2, u2) - torch.maximum(x1, u1)).clamp(min=0)
    height = (torch.minimum(y2, v2) - torch.maximum(y1, v1)).clamp(min=0)
    return width * height


def iou(first: Tensor, second: Tensor) -> Tensor:
    intersection_area = intersection(first, second)
    return safe_divide(intersection_area, area(first) + area(second) - intersection_area)


def _compute_side_ratio(low: Tensor, high: Tensor, centre: Tensor) -> Tensor:
    before, after = centre - low, high - centre
    return safe_divide(torch.minimum(before, after).clamp(min=0), torch.maximum(before, after))


def centerness_weight(reference: Tensor, boxes: Tensor, power: float) -> Tensor:
    """Return `centerness ** power` of the centres of `boxes` in `reference`, for `power` > 0."""
    x1, y1, x2, y2 = reference.unbind(-1)
    u1, v1, u2, v2 = boxes.unbind(-1)
    x_ratio = _compute_side_ratio(x1, x2, (u1 + u2) / 2)
    squared = x_ratio * _compute_side_ratio(y1, y2, (v1 + v2) / 2)
    # The root's slope is infinite at 0.
    inside = squared > 0
    return torch.where(inside, squared, 1.0) ** (power / 2) * inside


def eiou(reference: Tensor, boxes: Tensor, power: float = 1.0) -> Tensor:
    """Compute `IoU * centerness ** power` of corresponding boxes.

    Args:
        reference: Tensor[..., 4], the boxes within which the centerness is measured.
        boxes: Tensor[..., 4]
        power: at least 0. 0 gives IoU.

    Returns:
        Tensor[...], in at least fp32.
    """
    if power < 0:
        raise ValueError(f"The centerness power must be at least 0, not {power}.")
    reference, boxes = at_least_fp32(reference), at_least_fp32(boxes)
    overlap = iou(reference, boxes)
    return overlap * centerness_weight(reference, boxes, power) if power else overlap


def pairwise_eiou(reference: Tensor, boxes: Tensor, power: float = 1.0) -> Tensor:
    """Compute the `eiou` of every pair of boxes.

    Args:
        reference: Tensor[M, 4]
        boxes: Tensor[N, 4]

    Returns:
        Tensor[M, N]
    """
    return eiou(reference[:, None], boxes[None], power)
