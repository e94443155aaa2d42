"""Types and the autograd function for the backends' fused convolutions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class ConvShape(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @classmethod
    def from_conv(cls, conv: Any) -> "ConvShape":
        return cls(conv.stride, conv.padding, conv.dilation, conv.groups)


POINTWISE = ConvShape((1, 1), (0, 0), (1, 1), 1)


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which autocast would convolve `x`."""
    device_type = x.device.type
    is_autocast = torch.is_autocast_enabled(device_type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device_type) if is_autocast else x.dtype


def to_channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).contiguous(memory_format=torch.channels_last)


class FusedConvFunction(torch.autograd.Function):
    """The gradient of `kernel(x, weight, bias, residual, shape, relu)`, which has none itself."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        shape: ConvShape,
        relu: bool,
        kernel: Callable[..., Tensor],
    ) -> Tensor:
        output = kernel(x, weight, bias, residual, shape, relu)
        ctx.save_for_backward(x, weight, output if relu else None)
        ctx.shape = shape
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, output = ctx.saved_tensors
        stride, padding, dilation, groups = ctx.shape
        grad = to_channels_last(grad, x.dtype)
        if output is not None:
            grad = torch.ops.aten.threshold_backward(grad, output, 0)
        mask = ctx.needs_input_grad[:3]
        grads = torch.ops.aten.convolution_backward(
            grad, x, weight, [len(weight)], stride, padding, dilation, False, [0, 0], groups, mask
        )
        grads = [value if is_needed else None for value, is_needed in zip(grads, mask)]
        return *grads, grad if ctx.needs_input_grad[3] else None, None, None, None
