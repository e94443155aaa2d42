"""The Feature Reassignment Module: from a RoI's features to a shift for each of its points."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Size = tuple[int, int]


class FeatureReassignment(nn.Module):
    """Predicts the shifts, initially 0. `reduce` runs on each level, and `forward` on each RoI.

    Args:
        in_channels: channels of the feature maps.
        channels: channels of the output of `reduce`.
        grid: the rows and columns of a RoI's sampling points.
    """

    def __init__(self, in_channels: int, channels: int, grid: Size) -> None:
        super().__init__()
        rows, columns = grid
        width = channels // 2
        self.reduce = nn.Conv2d(in_channels, channels, 1)
        self.local = nn.Conv2d(channels, width, 3, padding=1)
        # For each path: the size after pooling, and the kernel.
        sizes = ((rows, 1), (3, 1)), ((1, columns), (1, 3)), ((2, 2), (3, 3)), ((5, 5), (3, 3))
        self.paths = nn.ModuleList(_PooledPath(channels, width, grid, *x) for x in sizes)
        self.offset = nn.Conv2d(5 * width, 2, 3, padding=1)
        for parameter in self.offset.parameters():
            nn.init.zeros_(parameter)

    def supports_capture(self) -> bool:
        return True

    def forward(self, reduced: Tensor) -> Tensor:
        """Tensor[R, channels, *grid] -> Tensor[R, 2, *grid]: (dy, dx) in cells of the grid."""
        branch_outputs = [F.relu(self.local(reduced)), *(path(reduced) for path in self.paths)]
        return self.offset(torch.cat(branch_outputs, 1))


class _PooledPath(nn.Module):
    """Adaptive average pooling, a convolution, and bilinear upsampling back to the grid.

    Both resizings are constant matrices, because adaptive pooling does not export to ONNX.
    """

    pool: Tensor
    spread: Tensor

    def __init__(self, channels: int, width: int, grid: Size, pooled: Size, kernel: Size) -> None:
        super().__init__()
        self.grid, self.pooled = grid, pooled
        self.conv = nn.Conv2d(channels, width, kernel, padding=(kernel[0] // 2, kernel[1] // 2))
        pool = F.adaptive_avg_pool2d(_build_impulses(grid), pooled)
        spread = F.interpolate(_build_impulses(pooled), grid, mode="bilinear")
        self.register_buffer("pool", pool[0].flatten(1), persistent=False)
        self.register_buffer("spread", spread[0].flatten(1), persistent=False)

    def forward(self, reduced: Tensor) -> Tensor:
        context = F.relu(self.conv(_resize(reduced, self.pool, self.pooled)))
        return _resize(context, self.spread, self.grid)


def _build_impulses(size: Size) -> Tensor:
    return torch.eye(size[0] * size[1]).view(1, -1, *size)


def _resize(features: Tensor, matrix: Tensor, size: Size) -> Tensor:
    count, channels = features.shape[:2]
    return (features.flatten(2) @ matrix).reshape(count, channels, *size)
