"""oneDNN's fused convolution."""

import torch
from torch import Tensor

from ..conv import ConvShape


def run_onednn_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    shape: ConvShape,
    relu: bool,
) -> Tensor:
    """`Backend.convolve` without a gradient, for channels-last `x` and `weight` of one dtype."""
    operands = (x, weight, bias, shape.padding, shape.stride, shape.dilation, shape.groups)
    if residual is None:
        return torch.ops.mkldnn._convolution_pointwise(
            *operands, "relu" if relu else "none", [], ""
        )
    # Summing into a copy is twice as fast as the kernel that does not modify its operand.
    output = residual.to(x.dtype, memory_format=torch.channels_last, copy=True)
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        output, *operands, "add", 1.0, "relu" if relu else None, [], ""
    )
