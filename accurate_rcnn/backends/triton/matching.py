"""Box matching that never stores the matrix of objects by boxes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..base import Overlaps
from .launch import launch_kernel
from .overlap import compute_overlaps, load_boxes

_BLOCK = 512


@triton.jit(do_not_specialize=["box_count", "gt_capacity", "image_stride"])
def _match_kernel(
    gt_boxes: tensor,
    gt_counts: tensor,
    boxes: tensor,
    box_count: tensor,
    gt_capacity: tensor,
    image_stride: tensor,
    gt_best_ious: tensor,
    ious: tensor,
    eious: tensor,
    gt_indices: tensor,
    best_flags: tensor,
    POWER: constexpr,
    SECOND_PASS: constexpr,
    BLOCK: constexpr,
) -> None:
    """The first pass finds each object's highest IoU, and the second the boxes that reach it."""
    image = tl.program_id(1)
    box = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_range = box < box_count
    corners = load_boxes(boxes + image * image_stride + box * 4, in_range)
    max_iou, max_eiou = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    gt_index, is_best = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int1)
    gt, gt_count = 0, tl.load(gt_counts + image)
    while gt < gt_count:
        slot = image * gt_capacity + gt
        iou, eiou = compute_overlaps(load_boxes(gt_boxes + slot * 4, gt >= 0), corners, POWER)
        if SECOND_PASS:
            is_best |= (iou == tl.load(gt_best_ious + slot)) & (iou > 0)
        else:
            gt_index = tl.where(iou > max_iou, gt, gt_index)
            max_iou, max_eiou = tl.maximum(max_iou, iou), tl.maximum(max_eiou, eiou)
            tl.atomic_max(gt_best_ious + slot, tl.max(iou), sem="relaxed")
        gt += 1
    offset = image * box_count + box
    if SECOND_PASS:
        tl.store(best_flags + offset, is_best, in_range)
    else:
        tl.store(ious + offset, max_iou, in_range)
        tl.store(eious + offset, max_eiou, in_range)
        tl.store(gt_indices + offset, gt_index, in_range)


def match_boxes(
    gt_boxes: Tensor, gt_counts: Tensor, boxes: Tensor, power: float, find_best: bool
) -> tuple[Overlaps, Tensor]:
    """Return the results of `Backend.find_overlaps` and `Backend.assign_objects`.

    Args:
        find_best: without it, `is_best` is uninitialised.
    """
    image_count, box_count = boxes.shape[:2]
    boxes = boxes if boxes[0].is_contiguous() else boxes.contiguous()  # images may share them
    iou, eiou, gt_index, is_best = (
        boxes.new_empty(image_count, box_count, dtype=dtype)
        for dtype in (torch.float32, torch.float32, torch.int64, torch.bool)
    )
    inputs = gt_boxes.contiguous(), gt_counts, boxes, box_count, gt_boxes.shape[1], boxes.stride(0)
    outputs = gt_boxes.new_zeros(gt_boxes.shape[:2]), iou, eiou, gt_index, is_best
    grid = triton.cdiv(box_count, _BLOCK), image_count
    launch_kernel(_match_kernel, grid, *inputs, *outputs, float(power), False, _BLOCK)
    if find_best:
        launch_kernel(_match_kernel, grid, *inputs, *outputs, 0.0, True, _BLOCK)
    return Overlaps(iou, eiou, is_best), gt_index
