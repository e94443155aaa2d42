"""Bilinear sampling on a CPU, in the maps' own dtype."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.eiou import at_least_fp32
from ..sampler import RoIs, Sampler

_ROWS_PER_CHUNK = 4096


class CpuSampler(Sampler):
    def _prepare_table(self, table: Tensor) -> Tensor:
        return table

    def _sum_rows(self, rows: Tensor, weights: Tensor) -> Tensor:
        return _WeightedRows.apply(self.table, rows.flatten(0, -2), weights.flatten(0, -2))

    def pool_adaptively(self, rois: RoIs, bins: tuple[int, int]) -> Tensor:
        """RoIs that need the same number of points are pooled together."""
        if len(rois.boxes) == 0:
            return self.pool(rois, bins, (1, 1))
        corners = rois.boxes - 0.5  # rounds as the stock kernel does
        sizes = (corners[:, 2:] - corners[:, :2]).flip(1).nan_to_num(0, 0, 0)
        ratios = (sizes / sizes.new_tensor(bins)).ceil().clamp(min=1).long()
        unique_ratios, groups, counts = ratios.unique(
            dim=0, return_inverse=True, return_counts=True
        )
        order = groups.argsort(stable=True)
        pooled = [
            self.pool(RoIs(*(field[indices] for field in rois)), bins, tuple(ratio))
            for ratio, indices in zip(unique_ratios.tolist(), order.split(counts.tolist()))
        ]
        rows = torch.cat(pooled).permute(0, 2, 3, 1).index_select(0, order.argsort())
        return rows.permute(0, 3, 1, 2)


class _WeightedRows(torch.autograd.Function):
    """`(table[rows] * weights[..., None]).sum(1)`.

    embedding_bag's own backward pass sums a bf16 gradient in bf16, where 1,000 x 0.25 gives 64.
    Its forward pass sums in fp32 and is far faster, so the gradient is one more forward pass.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(table, rows, weights)
        sample_weights = weights.detach().to(table.dtype)
        # Detached, the kernel skips the book-keeping for its own backward pass.
        return F.embedding_bag(rows, table.detach(), mode="sum", per_sample_weights=sample_weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        table, rows, weights = (saved.detach() for saved in ctx.saved_tensors)
        grad = grad.detach().contiguous()
        # The same reads, ordered by row instead of by bag.
        sorted_rows, order = rows.reshape(-1).sort(stable=True)
        bags = order.int() // rows.shape[1]
        starts = F.pad(torch.bincount(sorted_rows, minlength=len(table)).cumsum(0), (1, 0)).int()
        grad_table = grad_weights = None
        if ctx.needs_input_grad[0]:
            sample_weights = weights.reshape(-1).index_select(0, order).to(grad.dtype)
            grad_table = F.embedding_bag(
                bags, grad, starts[:-1], mode="sum", per_sample_weights=sample_weights
            )
        if ctx.needs_input_grad[2]:
            products = _compute_row_products(table, at_least_fp32(grad), sorted_rows, bags, starts)
            grad_weights = torch.empty_like(products).scatter_(0, order, products).view_as(weights)
        return grad_table, None, grad_weights


def _compute_row_products(
    table: Tensor, grad: Tensor, rows: Tensor, bags: Tensor, starts: Tensor
) -> Tensor:
    """`(table[rows] * grad[bags]).sum(1)` for sorted `rows`, of which row i begins at `starts[i]`.

    In fp32, because a coordinate's gradient is a small difference between these products. The
    table is converted in chunks that fit in the cache.
    """
    kernel, products = torch.ops.aten._embedding_bag_per_sample_weights_backward, []
    for first_row in range(0, len(table), _ROWS_PER_CHUNK):
        chunk = at_least_fp32(table[first_row : first_row + _ROWS_PER_CHUNK])
        reads = slice(int(starts[first_row]), int(starts[first_row + len(chunk)]))
        products.append(kernel(grad, chunk, rows[reads] - first_row, starts[:1], bags[reads], 0))
    return torch.cat(products)
