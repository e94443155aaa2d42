"""Bilinear sampling by Triton kernels, in the maps' own dtype with sums in fp32."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from ..sampler import RoIs, Sampler
from .launch import launch_kernel
from .sampling_kernels import adaptive_pool_kernel, sample_kernel

_VALUES_PER_PROGRAM = 1024

# Called with (table, output or its gradient, grad_table, grad_y, grad_x).
Launcher = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None], None]


class TritonSampler(Sampler):
    """All readers add their gradient to one fp32 buffer. Autograd would give each its own."""

    def _prepare_table(self, table: Tensor) -> Tensor:
        self._buffers: list[Tensor] = []
        self._token = _CollectGradient.apply(table, self._buffers)
        return table.detach()

    def _get_layouts(self, level: Tensor, image: Tensor) -> Tensor:
        return torch.cat([self._first_cells[level, image, None], self.sizes[level]], 1)

    def _get_block_shape(self) -> tuple[int, int]:
        block_channels = triton.next_power_of_2(self.channels)
        return max(_VALUES_PER_PROGRAM // block_channels, 1), block_channels

    def sample(
        self, y: Tensor, x: Tensor, level: Tensor, image: Tensor, weight: float = 1.0
    ) -> Tensor:
        y, x = (axis.float().contiguous() for axis in torch.broadcast_tensors(y, x))
        bag_count, block_shape = y.shape[:-1].numel(), self._get_block_shape()
        arguments = (
            *(y.detach(), x.detach(), self._get_layouts(level, image)),
            *(bag_count, y.shape[1:-1].numel(), float(weight)),
            *(y.shape[-1], self.planes, self.channels, *block_shape),
        )

        def launch(*tensors: Tensor | None) -> None:
            grid = (triton.cdiv(bag_count, block_shape[0]),)
            launch_kernel(sample_kernel, grid, *tensors, *arguments)

        shape = *y.shape[:-1], self.channels
        return _Sample.apply(self._token, y, x, self.table, self._buffers, launch, shape)

    def pool_adaptively(self, rois: RoIs, bins: tuple[int, int]) -> Tensor:
        roi_count, block_shape = len(rois.boxes), self._get_block_shape()
        arguments = (
            *(rois.boxes.float().contiguous(), self.get_extents(rois).contiguous()),
            *(self._get_layouts(rois.level, rois.image), *bins, self.channels, *block_shape),
        )

        def launch(*tensors: Tensor | None) -> None:
            grid = roi_count, triton.cdiv(bins[0] * bins[1], block_shape[0])
            launch_kernel(adaptive_pool_kernel, grid, *tensors[:3], *arguments)

        shape = roi_count, *bins, self.channels
        pooled = _Sample.apply(self._token, None, None, self.table, self._buffers, launch, shape)
        return pooled.permute(0, 3, 1, 2)


class _CollectGradient(torch.autograd.Function):
    """Returns a token that each reader depends on, so that its backward pass runs after theirs."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, buffers: list[Tensor]) -> Tensor:
        ctx.buffers, ctx.dtype = buffers, table.dtype
        ctx.set_materialize_grads(False)
        return table.new_empty(())

    @staticmethod
    def backward(ctx: Any, _grad: None) -> tuple[Tensor | None, None]:
        return ctx.buffers.pop().to(ctx.dtype) if ctx.buffers else None, None


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _token: Tensor,
        y: Tensor | None,
        _x: Tensor | None,
        table: Tensor,
        buffers: list[Tensor],
        launch: Launcher,
        shape: tuple[int, ...],
    ) -> Tensor:
        output = table.new_empty(shape)
        if output.numel():
            launch(table, output, None, None, None)
        ctx.save_for_backward(table, y)
        ctx.buffers, ctx.launch = buffers, launch
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, y = ctx.saved_tensors
        # Without a gradient for the table, the kernel still needs memory to write it to.
        buffers = ctx.buffers if ctx.needs_input_grad[0] else []
        if not buffers:
            buffers.append(torch.zeros_like(table, dtype=torch.float32))
        grad_y = grad_x = None
        if any(ctx.needs_input_grad[1:3]):
            grad_y, grad_x = torch.empty_like(y), torch.empty_like(y)
        if grad.numel():
            ctx.launch(table, grad.contiguous(), buffers[0], grad_y, grad_x)
        return None, grad_y, grad_x, None, None, None, None
