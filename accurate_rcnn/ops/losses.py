"""Box losses on corresponding (x1, y1, x2, y2) boxes in pixels: Tensor[N, 4] -> Tensor[N].

torchvision's GIoU, DIoU and CIoU losses index by a mask, which synchronises with the host.
"""

import math

import torch
from torch import Tensor

from .eiou import area, at_least_fp32, intersection, iou

_EPS = 1e-7


def iou_loss(boxes: Tensor, targets: Tensor, reduction: str = "none") -> Tensor:
    """`1 - IoU`."""
    return _reduce(1 - iou(at_least_fp32(boxes), at_least_fp32(targets)), reduction)


def giou_loss(boxes: Tensor, targets: Tensor, reduction: str = "none") -> Tensor:
    """`1 - IoU + (enclosing area - union) / enclosing area`."""
    boxes, targets = at_least_fp32(boxes), at_least_fp32(targets)
    union = area(boxes) + area(targets) - intersection(boxes, targets)
    width, height = _compute_enclosing_size(boxes, targets).unbind(-1)
    penalty = (width * height - union) / (width * height).clamp(min=_EPS)
    return _reduce(iou_loss(boxes, targets) + penalty, reduction)


def diou_loss(boxes: Tensor, targets: Tensor, reduction: str = "none") -> Tensor:
    """`1 - IoU + rho^2 / c^2`."""
    return _reduce(iou_loss(boxes, targets) + _compute_distance_penalty(boxes, targets), reduction)


def ciou_loss(boxes: Tensor, targets: Tensor, reduction: str = "none") -> Tensor:
    """`1 - IoU + rho^2 / c^2 + v^2 / (1 - IoU + v)`, with a gradient through one factor `v`."""
    loss, aspect = iou_loss(boxes, targets), _compute_aspect_penalty(boxes, targets)
    weight = (aspect / (loss + aspect).clamp(min=_EPS)).detach()
    return _reduce(loss + _compute_distance_penalty(boxes, targets) + weight * aspect, reduction)


def aiou_loss(
    boxes: Tensor, targets: Tensor, alpha: float = 0.1, reduction: str = "none"
) -> Tensor:
    """`1 - IoU + rho^2 / c^2 + alpha * v / (1 - IoU + alpha * v)`; see docs/method.md."""
    loss, aspect = iou_loss(boxes, targets), alpha * _compute_aspect_penalty(boxes, targets)
    distance = _compute_distance_penalty(boxes, targets)
    return _reduce(loss + distance + aspect / (loss + aspect).clamp(min=_EPS), reduction)


def _compute_enclosing_size(boxes: Tensor, targets: Tensor) -> Tensor:
    low = torch.minimum(boxes[..., :2], targets[..., :2])
    return torch.maximum(boxes[..., 2:], targets[..., 2:]) - low


def _compute_distance_penalty(boxes: Tensor, targets: Tensor) -> Tensor:
    """`rho^2 / c^2`: the centres' distance over the enclosing box's diagonal, squared."""
    boxes, targets = at_least_fp32(boxes), at_least_fp32(targets)
    shift = (boxes[..., :2] + boxes[..., 2:] - targets[..., :2] - targets[..., 2:]) / 2
    diagonal = _compute_enclosing_size(boxes, targets).square().sum(-1)
    return shift.square().sum(-1) / diagonal.clamp(min=_EPS)


def _compute_aspect_penalty(boxes: Tensor, targets: Tensor) -> Tensor:
    """`v`: the squared difference of the diagonals' angles, from 0 to 1."""
    return 4 / math.pi**2 * (_compute_angle(targets) - _compute_angle(boxes)).square()


def _compute_angle(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = at_least_fp32(boxes).unbind(-1)
    return torch.atan2(x2 - x1, (y2 - y1).clamp(min=_EPS))


def _reduce(loss: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return loss
    if reduction == "sum":
        return loss.sum()
    if reduction == "mean":
        return loss.sum() / max(loss.numel(), 1)
    raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}.")
