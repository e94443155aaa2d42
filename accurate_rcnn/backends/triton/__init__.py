"""The Triton backend. No operator synchronises with the host, so a CUDA graph can hold them all."""

import math

import torch
import torch.nn.functional as F
import triton
from torch import Tensor, nn

from ...errors import UserError
from ...ops.boxes import gather_boxes
from ..base import Backend, Overlaps
from ..conv import ConvShape, FusedConvFunction, get_compute_dtype, to_channels_last
from .conv import ClearMargin, FoldNorm, run_conv, run_max_pool
from .matching import match_boxes
from .nms import compute_nms_mask
from .sampler import TritonSampler

_IS_INTERPRETED = triton.knobs.runtime.interpret


class TritonBackend(Backend):
    name = "triton"
    sampler_class = TritonSampler

    def check_device(self, device: torch.device) -> None:
        if device.type != "cuda" and not _IS_INTERPRETED:
            raise UserError(
                f"MODEL.BACKEND triton needs a GPU, and the device is {device}. Use auto, or set "
                "TRITON_INTERPRET=1 to run the kernels slowly on a CPU."
            )

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        shape: ConvShape,
        relu: bool,
    ) -> Tensor:
        if bias is None or not x.numel():
            return super().convolve(x, weight, bias, residual, shape, relu)
        dtype = get_compute_dtype(x)
        x, weight = to_channels_last(x, dtype), to_channels_last(weight, dtype)
        residual = None if residual is None else to_channels_last(residual, dtype)
        return FusedConvFunction.apply(x, weight, bias.to(dtype), residual, shape, relu, run_conv)

    def fold_norm(
        self, weight: Tensor, bias: Tensor | None, norm: nn.BatchNorm2d
    ) -> tuple[Tensor, Tensor]:
        if bias is not None or weight.dtype != torch.float32:
            return super().fold_norm(weight, bias, norm)
        return FoldNorm.apply(weight, norm, get_compute_dtype(weight))

    def max_pool(self, x: Tensor) -> Tensor:
        return super().max_pool(x) if x.requires_grad else run_max_pool(x)

    def clear_margin(self, x: Tensor, canvas_sizes: Tensor, stride: int) -> Tensor:
        return ClearMargin.apply(x, canvas_sizes, stride)

    def find_overlaps(
        self, gt_boxes: Tensor, gt_counts: Tensor, boxes: Tensor, power: float, floor: float
    ) -> Overlaps:
        return match_boxes(gt_boxes, gt_counts, boxes, power, find_best=True)[0]

    def assign_objects(self, gt_boxes: Tensor, gt_counts: Tensor, boxes: Tensor) -> Tensor:
        return match_boxes(gt_boxes, gt_counts, boxes, 0.0, find_best=False)[1]

    def select_by_nms(
        self, boxes: Tensor, scores: Tensor, threshold: float, power: float, limit: int
    ) -> tuple[Tensor, Tensor]:
        group_size = scores.shape[2]
        scores, order = scores.contiguous().sort(descending=True, stable=True)
        counts = (scores > -math.inf).sum(2)
        keep = compute_nms_mask(gather_boxes(boxes, order), counts, threshold, power)
        scores = torch.where(keep, scores, -math.inf).flatten(1)
        slot_count = scores.shape[1]
        scores, slots = F.pad(scores, (0, max(limit - slot_count, 0)), value=-math.inf).topk(limit)
        slots = slots.clamp(max=slot_count - 1)
        indices = slots // group_size * group_size + order.flatten(1).gather(1, slots)
        return indices, scores > -math.inf
