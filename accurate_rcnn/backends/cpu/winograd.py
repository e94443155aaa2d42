"""Winograd's F(4x4, 3x3) convolution in fp32, which needs a quarter of the multiplications.

A tile is 6x6 input cells, for 4x4 output cells. Its transforms are sparse sums of rows of
channels, which `embedding_bag` gathers and adds in one pass. Between them are 36 matrix products.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..conv import ConvShape

_TILES_PER_THREAD = 384  # of a chunk, whose intermediate results should stay in the cache
# With fewer channels the transforms cost more than they save, and with fewer cells the weight's.
_MIN_CHANNELS, _MIN_CELLS = 64, 1024


def _build_transforms() -> tuple[Tensor, Tensor, Tensor]:
    """Toom-Cook's matrices for the points 0, 1, -1, 2, -2 and infinity, along both axes."""
    points = torch.tensor([0, 1, -1, 2, -2], dtype=torch.float64, device="cpu")

    def evaluate_powers(count: int) -> Tensor:
        finite = torch.linalg.vander(points, N=count)
        return torch.cat([finite, torch.eye(count, dtype=points.dtype, device="cpu")[-1:]])

    interpolation = (evaluate_powers(6).inverse().T * 24).round() / 24
    matrices = interpolation, evaluate_powers(3), evaluate_powers(4).T.contiguous()
    first, second, third = (torch.kron(m.contiguous(), m.contiguous()).float() for m in matrices)
    return first, second, third


# [36, 36], [36, 9] and [16, 36]
_INPUT_TRANSFORM, _WEIGHT_TRANSFORM, _OUTPUT_TRANSFORM = _build_transforms()


def supports_winograd(weight: Tensor, shape: ConvShape) -> bool:
    """Return whether the algorithm applies to `weight` and `shape`, and saves time."""
    return (
        weight.shape[2:] == (3, 3)
        and shape == ((1, 1), (1, 1), (1, 1), 1)
        and min(weight.shape[:2]) >= _MIN_CHANNELS
    )


def amortizes_weight_transform(x: Tensor) -> bool:
    """Return whether Tensor[N, C, H, W] `x` is large enough to amortise `transform_weight`."""
    return x.numel() >= _MIN_CELLS * x.shape[1]


def transform_weight(weight: Tensor) -> Tensor:
    """Tensor[C_out, C_in, 3, 3] -> Tensor[36, C_in, C_out]"""
    taps = weight.permute(2, 3, 1, 0).reshape(9, -1)
    return (_WEIGHT_TRANSFORM @ taps).view(36, weight.shape[1], len(weight))


def run_winograd_conv(x: Tensor, transformed: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """Convolve Tensor[N, C, H, W] `x` with `transform_weight`'s result, without a gradient.

    Returns:
        Tensor[N, C_out, H, W], channels-last.
    """
    count, _, height, width = x.shape
    rows, columns, channels = -(-height // 4), -(-width // 4), transformed.shape[2]
    output = x.new_empty(count, rows * 4, columns * 4, channels)
    by_tile = output.view(-1, 4, columns, 4, channels).transpose(1, 2)
    bias = x.new_zeros(channels) if bias is None else bias
    start = 0
    for tiles in _transform_tiles(x, 1, _INPUT_TRANSFORM):
        products, tile_count = torch.bmm(tiles, transformed), tiles.shape[1]
        origins, offsets = torch.arange(tile_count), torch.arange(36) * tile_count
        cells = _combine_rows(products.view(-1, channels), origins, offsets, _OUTPUT_TRANSFORM)
        destination = by_tile[start : (start := start + tile_count // columns)]
        torch.add(cells.view_as(destination), bias, out=destination)
        if relu:
            destination.relu_()
    return output[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def _transform_tiles(x: Tensor, border: int, matrix: Tensor) -> Iterator[Tensor]:
    """Yield Tensor[36, tiles, C] for whole rows of tiles, each 4x4 cells and `border` around."""
    channels, height, width = x.shape[1:]
    padding = 0, 0, border, border + -width % 4, border, border + -height % 4
    padded = F.pad(x.detach().permute(0, 2, 3, 1), padding).contiguous()
    indices = torch.arange(padded.numel() // channels).view(padded.shape[:3])
    origins = indices[:, :height:4, :width:4].flatten(0, 1)
    offsets = indices[0, : 4 + 2 * border, : 4 + 2 * border].flatten()
    chunk_count = -(-origins.numel() // (_TILES_PER_THREAD * torch.get_num_threads()))
    for chunk in origins.chunk(chunk_count):
        tiles = _combine_rows(padded.view(-1, channels), chunk.flatten(), offsets, matrix)
        yield tiles.transpose(0, 1)


def _combine_rows(table: Tensor, origins: Tensor, offsets: Tensor, matrix: Tensor) -> Tensor:
    """Return `matrix @ table[origin + offsets]` for each of `origins`, without the zero terms."""
    outputs, inputs = matrix.nonzero().unbind(1)
    starts = torch.searchsorted(outputs.contiguous(), torch.arange(len(matrix)))
    sums = F.embedding_bag(
        (origins.int()[:, None] + offsets[inputs].int()).flatten(),
        table,
        (torch.arange(len(origins))[:, None] * len(inputs) + starts).int().flatten(),
        mode="sum",
        per_sample_weights=matrix[outputs, inputs].repeat(len(origins)),
    )
    return sums.view(len(origins), len(matrix), -1)


class WinogradConvFunction(torch.autograd.Function):
    """`relu(conv2d(x, weight, bias, padding=1))`. Both gradients use the algorithm too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        output = run_winograd_conv(x, transform_weight(weight), bias, relu)
        ctx.save_for_backward(x, weight, output if relu else None)
        return output.detach()  # autograd forbids modifying a view that a Function returns

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, output = ctx.saved_tensors
        if output is not None:
            grad = torch.ops.aten.threshold_backward(grad, output, 0)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            mirrored = transform_weight(weight.transpose(0, 1).flip(2, 3))
            grad_x = run_winograd_conv(grad, mirrored, None, False)
        if ctx.needs_input_grad[1]:
            total = x.new_zeros(36, *weight.shape[:2])
            for tiles, grad_tiles in zip(
                _transform_tiles(x, 1, _INPUT_TRANSFORM),
                _transform_tiles(grad, 0, _OUTPUT_TRANSFORM.T),
            ):
                total.baddbmm_(grad_tiles.transpose(1, 2), tiles)
            taps = (_WEIGHT_TRANSFORM.T @ total.flatten(1)).view(3, 3, *weight.shape[:2])
            grad_weight = taps.permute(2, 3, 0, 1)
        return grad_x, grad_weight, grad.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None, None
