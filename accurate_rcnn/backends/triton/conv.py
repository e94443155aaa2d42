"""The passes around cuDNN's convolutions: folding a norm, the epilogue, pooling and margins."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..conv import ConvShape, to_channels_last
from .launch import launch_kernel

_BLOCK = 1024


def run_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    shape: ConvShape,
    relu: bool,
) -> Tensor:
    """`Backend.convolve` without a gradient, for channels-last tensors of one dtype."""
    # cuDNN's fused kernels are made for tensor cores, which take channels in multiples of 8.
    is_aligned = shape.groups == 1 and weight.shape[0] % 8 == weight.shape[1] % 8 == 0
    if relu and x.is_cuda and x.dtype != torch.float32 and is_aligned:
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *shape)
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1.0, bias, *shape)
    output = to_channels_last(F.conv2d(x, weight, None, *shape), x.dtype)
    grid = (triton.cdiv(output.numel(), _BLOCK),)
    launch_kernel(
        _epilogue_kernel, grid, output, bias, residual, output.numel(), len(bias), relu, _BLOCK
    )
    return output


@triton.jit
def _epilogue_kernel(
    output: tensor,
    bias: tensor,
    residual: tensor,
    count: tensor,
    CHANNELS: constexpr,
    RELU: constexpr,
    BLOCK: constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    in_range = offset < count
    value = tl.load(output + offset, in_range, 0.0).to(tl.float32)
    value += tl.load(bias + offset % CHANNELS).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + offset, in_range, 0.0).to(tl.float32)
    if RELU:
        value = tl.where(value < 0, 0.0, value)  # keeps NaN, as torch does
    tl.store(output + offset, value, in_range)


@triton.jit(do_not_specialize=["row_length"])
def _fold_kernel(
    weight: tensor,
    gamma: tensor,
    beta: tensor,
    mean: tensor,
    variance: tensor,
    epsilon: tensor,
    folded_weight: tensor,
    folded_bias: tensor,
    scales: tensor,
    row_length: tensor,
    BLOCK: constexpr,
) -> None:
    channel, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(gamma + channel) * tl.rsqrt(tl.load(variance + channel) + epsilon)
    offset, in_range = channel * row_length + column, column < row_length
    tl.store(folded_weight + offset, tl.load(weight + offset, in_range, 0.0) * scale, in_range)
    if tl.program_id(1) == 0:
        tl.store(scales + channel, scale)
        tl.store(folded_bias + channel, tl.load(beta + channel) - tl.load(mean + channel) * scale)


class FoldNorm(torch.autograd.Function):
    """`Backend.fold_norm` and the casts to `dtype` in one launch, where torch needs eight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        weight = to_channels_last(weight, weight.dtype)
        channel_count, row_length = len(weight), weight[0].numel()
        folded_weight = torch.empty_like(weight, dtype=dtype)
        bias, ctx.scales = folded_weight.new_empty(channel_count), weight.new_empty(channel_count)
        statistics = norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps
        outputs = folded_weight, bias, ctx.scales
        grid = channel_count, triton.cdiv(row_length, _BLOCK)
        launch_kernel(_fold_kernel, grid, weight, *statistics, *outputs, row_length, _BLOCK)
        ctx.mark_non_differentiable(bias)
        ctx.set_materialize_grads(False)
        return folded_weight, bias

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _grad_bias: None) -> tuple[Tensor, None, None]:
        return grad * ctx.scales.view(-1, 1, 1, 1), None, None


@triton.jit(do_not_specialize=["height", "width"])
def _max_pool_kernel(
    x: tensor, output: tensor, height: tensor, width: tensor, CHANNELS: constexpr, BLOCK: constexpr
) -> None:
    output_height, output_width = (height + 1) // 2, (width + 1) // 2
    image, row = tl.program_id(0) // output_height, tl.program_id(0) % output_height
    offset = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    column, channel = offset // CHANNELS, offset % CHANNELS
    maximum = tl.full((BLOCK,), float("-inf"), tl.float32)
    for tap in tl.static_range(9):
        # Reading an edge twice leaves the maximum as it is.
        source_row = tl.minimum(tl.maximum(2 * row + tap // 3 - 1, 0), height - 1)
        source_column = tl.minimum(tl.maximum(2 * column + tap % 3 - 1, 0), width - 1)
        line = x + (image * height + source_row).to(tl.int64) * width * CHANNELS
        value = tl.load(line + source_column * CHANNELS + channel)
        maximum = tl.maximum(maximum, value.to(tl.float32), tl.PropagateNan.ALL)
    line = output + tl.program_id(0).to(tl.int64) * output_width * CHANNELS
    tl.store(line + offset, maximum, column < output_width)


def run_max_pool(x: Tensor) -> Tensor:
    """`Backend.max_pool` without a gradient. torch's kernel also writes an int64 index a value."""
    count, channels, height, width = x.shape
    output = x.new_empty(count, (height + 1) // 2, (width + 1) // 2, channels)
    grid = count * output.shape[1], triton.cdiv(output.shape[2] * channels, _BLOCK)
    x = to_channels_last(x, x.dtype)
    launch_kernel(_max_pool_kernel, grid, x, output, height, width, channels, _BLOCK)
    return output.permute(0, 3, 1, 2)


@triton.jit(do_not_specialize=["stride", "height", "width"])
def _margin_kernel(
    x: tensor,
    canvas_sizes: tensor,
    stride: tensor,
    height: tensor,
    width: tensor,
    CHANNELS: constexpr,
    BLOCK: constexpr,
) -> None:
    image, row = tl.program_id(0) // height, tl.program_id(0) % height
    canvas_width = tl.cdiv(tl.load(canvas_sizes + 2 * image + 1).to(tl.int32), stride)
    is_within_canvas = row * stride < tl.load(canvas_sizes + 2 * image)
    start = tl.where(is_within_canvas, canvas_width, 0) * CHANNELS
    line = x + tl.program_id(0).to(tl.int64) * width * CHANNELS
    while start < width * CHANNELS:
        offset = start + tl.arange(0, BLOCK)
        tl.store(line + offset, 0.0, offset < width * CHANNELS)
        start += BLOCK


class ClearMargin(torch.autograd.Function):
    """Writes only the margin, in place, of a feature map and later of its gradient.

    Other readers of either then see zeros there too, which is just as right for them.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, canvas_sizes: Tensor, stride: int) -> Tensor:
        ctx.canvas = canvas_sizes.contiguous(), stride
        return _clear_margin(x, *ctx.canvas).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _clear_margin(grad, *ctx.canvas), None, None


def _clear_margin(x: Tensor, canvas_sizes: Tensor, stride: int) -> Tensor:
    x = to_channels_last(x, x.dtype)
    count, channels, height, width = x.shape
    grid = (count * height,)
    launch_kernel(_margin_kernel, grid, x, canvas_sizes, stride, height, width, channels, _BLOCK)
    return x
