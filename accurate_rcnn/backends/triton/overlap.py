"""IoU and EIoU inside a kernel. IoU rounds exactly as torch's does."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def load_boxes(pointer: tensor, mask: tensor) -> tl.tuple:
    return (
        tl.load(pointer, mask, 0.0),
        tl.load(pointer + 1, mask, 0.0),
        tl.load(pointer + 2, mask, 0.0),
        tl.load(pointer + 3, mask, 0.0),
    )


@triton.jit
def _compute_balance(low: tensor, high: tensor, centre: tensor) -> tensor:
    before, after = centre - low, high - centre
    return tl.maximum(tl.minimum(before, after), 0.0) / tl.maximum(tl.maximum(before, after), 1e-12)


@triton.jit
def compute_overlaps(reference: tl.tuple, boxes: tl.tuple, POWER: constexpr) -> tl.tuple:
    """Return the IoU and EIoU of two (x1, y1, x2, y2) tuples that broadcast."""
    x1, y1, x2, y2 = reference
    u1, v1, u2, v2 = boxes
    width = tl.maximum(tl.minimum(x2, u2) - tl.maximum(x1, u1), 0.0)
    intersection = width * tl.maximum(tl.minimum(y2, v2) - tl.maximum(y1, v1), 0.0)
    union = (x2 - x1) * (y2 - y1) + (u2 - u1) * (v2 - v1) - intersection
    iou = tl.div_rn(intersection, tl.maximum(union, 1e-12))
    eiou = iou
    if POWER != 0:
        squared = _compute_balance(x1, x2, (u1 + u2) * 0.5)
        squared *= _compute_balance(y1, y2, (v1 + v2) * 0.5)
        weight = tl.exp2(tl.log2(tl.maximum(squared, 1e-30)) * (POWER / 2))
        eiou = tl.where(squared > 0, iou * weight, 0.0)
    return iou, eiou
