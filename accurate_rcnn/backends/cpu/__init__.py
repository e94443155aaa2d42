"""The CPU backend. Reading values is free on a CPU, so it skips padded rows."""

import torch
from torch import Tensor

from ...errors import UserError
from ..base import Backend, Overlaps, RowFunction, map_valid_rows
from ..conv import ConvShape, FusedConvFunction, get_compute_dtype, to_channels_last
from .conv import run_onednn_conv
from .matching import find_overlaps
from .sampler import CpuSampler
from .winograd import WinogradConvFunction, amortizes_weight_transform, supports_winograd


class CpuBackend(Backend):
    """With `uses_winograd`, large 3x3 convolutions in fp32 are faster, and differ by about 1e-5."""

    name = "cpu"
    sampler_class = CpuSampler

    def __init__(self, uses_winograd: bool = False) -> None:
        self.uses_winograd = uses_winograd

    def check_device(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise UserError(f"MODEL.BACKEND cpu cannot run on the device {device}. Use auto.")

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        shape: ConvShape,
        relu: bool,
    ) -> Tensor:
        dtype = get_compute_dtype(x)
        uses_winograd = self.uses_winograd and dtype == torch.float32
        if uses_winograd and supports_winograd(weight, shape) and amortizes_weight_transform(x):
            if residual is None:
                return WinogradConvFunction.apply(x, weight, bias, relu)
            output = WinogradConvFunction.apply(x, weight, bias, False) + residual
            return output.relu_() if relu else output
        if not (dtype == torch.bfloat16 and x.numel() and _has_bf16_kernels()):
            return super().convolve(x, weight, bias, residual, shape, relu)
        x, weight = to_channels_last(x, dtype), to_channels_last(weight, dtype)
        bias = None if bias is None else bias.to(dtype)
        return FusedConvFunction.apply(x, weight, bias, residual, shape, relu, run_onednn_conv)

    def max_pool(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return super().max_pool(x)
        # torch's kernel also finds each maximum's index, which takes most of its time.
        for dim in (2, 3):
            x = x.movedim(dim, 0)
            pooled, odd = x[0::2].clone(memory_format=torch.preserve_format), x[1::2]
            pooled[: len(odd)].clamp_(min=odd)
            pooled[1:].clamp_(min=odd[: len(pooled) - 1])
            x = pooled.movedim(0, dim)
        return x

    def find_overlaps(
        self, gt_boxes: Tensor, gt_counts: Tensor, boxes: Tensor, power: float, floor: float
    ) -> Overlaps:
        overlaps = [
            find_overlaps(objects[:count], image_boxes, power, floor)
            for objects, count, image_boxes in zip(gt_boxes, gt_counts.tolist(), boxes)
        ]
        return Overlaps(*map(torch.stack, zip(*overlaps)))

    def assign_objects(self, gt_boxes: Tensor, gt_counts: Tensor, boxes: Tensor) -> Tensor:
        return super().assign_objects(gt_boxes[:, : max(1, *gt_counts.tolist())], gt_counts, boxes)

    def map_rows(self, function: RowFunction, is_valid: Tensor, *inputs: Tensor) -> list[Tensor]:
        return map_valid_rows(function, is_valid, *inputs)


def _has_bf16_kernels() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()
