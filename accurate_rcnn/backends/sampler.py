"""Bilinear sampling and aligned RoIAlign, shared by the deformable FPN, the RPN and the poolers.

Glossary:
    level: one tensor in the list of maps, [N, planes * C, H, W]
    planes: maps that share a tensor. With more than one, point k of a bag reads plane k.
    bag: the K points whose samples are summed into one output row
    G: groups of bags. The bags of a group read one level of one image.
    R: the number of RoIs
    grid: the points of one RoI, `ratio` times as many as its bins along each axis
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from ..ops.eiou import at_least_fp32
from ..ops.geometry import AXIS_ALIGNED, get_geometry


class RoIs(NamedTuple):
    boxes: Tensor  # [R, 4] in cells of each RoI's level, where 0 is the first cell's edge
    level: Tensor  # [R]
    image: Tensor  # [R]


class Sampler:
    """The torch backend's sampler: one fp32 table with a row a cell, read by `embedding_bag`.

    `grid_sample` normalises its coordinates, and the rounding moves a point that is exactly on a
    cell to either side of it. Its gradient is then wrong at zero offsets, where training starts.

    Args:
        maps: the levels.
        planes: see the glossary.
        extents: Tensor[levels, N, 2], each map's height and width without its margin, if any.
    """

    def __init__(
        self, maps: Sequence[Tensor], planes: int = 1, extents: Tensor | None = None
    ) -> None:
        self.maps, self.planes, self.extents = list(maps), planes, extents
        self.dtype, self.device = maps[0].dtype, maps[0].device
        self.channels = maps[0].shape[1] // planes
        sides = [side for level in maps for side in level.shape[2:]]
        self.sizes = build_integers(sides, self.device).view(-1, 2)
        # Not lazily, because the first caller of `sample` may run under `no_grad`.
        self.table = self._build_table()

    def _build_table(self) -> Tensor:
        tables = [level.permute(0, 2, 3, 1).reshape(-1, self.channels) for level in self.maps]
        return self._prepare_table(torch.cat(tables) if len(tables) > 1 else tables[0].contiguous())

    def _prepare_table(self, table: Tensor) -> Tensor:
        return at_least_fp32(table)  # embedding_bag sums a gradient in the table's dtype

    @cached_property
    def _first_cells(self) -> Tensor:
        """Tensor[levels, N], the index of each map's first cell in the table."""
        cell_counts = self.sizes[:, :1] * self.sizes[:, 1:]
        cell_counts = cell_counts.expand(-1, len(self.maps[0]))
        return cell_counts.flatten().cumsum(0).view_as(cell_counts) - cell_counts

    def sample(
        self, y: Tensor, x: Tensor, level: Tensor, image: Tensor, weight: float = 1.0
    ) -> Tensor:
        """Sum each bag's bilinear samples. A map is zero beyond its edges.

        Args:
            y, x: cell coordinates, where 0 is the first cell's centre. They broadcast to
                [G, ..., K].
            level, image: Tensor[G], the map that each group reads.
            weight: a factor for the sums.

        Returns:
            Tensor[G, ..., C]
        """
        group_shape = -1, *[1] * (y.dim() - 1)
        height, width = (side.view(group_shape) for side in self.sizes[level].int().unbind(1))
        first_row = self._first_cells[level, image].view(group_shape) * self.planes
        first_row = (first_row + torch.arange(self.planes, device=self.device)).int()
        lines = [
            (first_row + cell * (width * self.planes), cell_weight * weight)
            for cell, cell_weight in _find_neighbours(y, height)
        ]
        columns = [(cell * self.planes, share) for cell, share in _find_neighbours(x, width)]
        rows = torch.cat([line + column for line, _ in lines for column, _ in columns], -1)
        weights = torch.cat([a * b for _, a in lines for _, b in columns], -1)
        return self._sum_rows(rows, weights).view(*rows.shape[:-1], self.channels).to(self.dtype)

    def _sum_rows(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Sum the table's weighted rows along the last axis of Tensor[G, ..., K] `rows`."""
        rows, weights = rows.flatten(0, -2), weights.flatten(0, -2).to(self.table.dtype)
        return F.embedding_bag(rows, self.table, mode="sum", per_sample_weights=weights)

    def get_extents(self, rois: RoIs) -> Tensor:
        """Return Tensor[R, 2], the height and width of each RoI's map without its margin."""
        if self.extents is None:
            return self.sizes[rois.level]
        return self.extents[rois.level, rois.image]

    def pool(
        self, rois: RoIs, bins: tuple[int, int], ratio: tuple[int, int], shift: Tensor | None = None
    ) -> Tensor:
        """RoIAlign with `ratio` points along each side of a bin.

        Args:
            shift: Tensor[R, 2, *grid], added to the points as in `BoxGeometry.compute_grid_points`.

        Returns:
            Tensor[R, C, *bins], channels-last.
        """
        grid = bins[0] * ratio[0], bins[1] * ratio[1]
        y, x = get_geometry(rois.boxes).compute_grid_points(rois.boxes, grid, shift)
        height, width = self.get_extents(rois)[:, :, None, None].to(y.dtype).unbind(1)
        y, x = _apply_edge_rule(y, height), _apply_edge_rule(x, width)
        if ratio == (1, 1):
            y, x = y[..., None], x[..., None]
        else:
            y, x = (_group_by_bin(axis, bins, ratio) for axis in (y, x))
        pooled = self.sample(y, x, rois.level, rois.image, 1 / (ratio[0] * ratio[1]))
        return pooled.permute(0, 3, 1, 2)

    def pool_adaptively(self, rois: RoIs, bins: tuple[int, int]) -> Tensor:
        """RoIAlign with about one point for each cell, which is stock's sampling ratio 0."""
        pooled, corners = [], rois.boxes.nan_to_num(0, 0, 0)  # torchvision sizes buffers by them
        unit_box = (torch.arange(4, device=self.device) >= 2).to(corners.dtype)
        for index, level in enumerate(self.maps):
            if self.extents is not None:
                level = _replicate_into_margin(level, self.extents[index])
            # Every RoI is pooled on every level, which keeps the shapes static. On other levels
            # than its own it is one cell. OpenVINO returns NaN for an empty box.
            is_used = ((rois.level == index) & AXIS_ALIGNED.is_nonempty(corners))[:, None]
            boxes = torch.where(is_used, corners, unit_box)
            boxes = torch.cat([rois.image[:, None].to(boxes.dtype), boxes], 1)
            features = torchvision.ops.roi_align(level.to(boxes.dtype), boxes, bins, 1, 0, True)
            pooled.append(features * is_used[:, :, None, None])
        return sum(pooled[1:], pooled[0]).to(self.dtype)


def build_integers(values: Sequence[int], device: torch.device) -> Tensor:
    """`torch.tensor(values)`, without the copy from the host that a CUDA graph cannot record."""
    zero = torch.zeros((), dtype=torch.long, device=device)
    return torch.stack([zero + value for value in values])


def _find_neighbours(coordinate: Tensor, size: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The cell on each side of a coordinate, with its weight: 0 for a cell beyond the map."""
    floor = coordinate.detach().floor()
    fraction = coordinate - floor
    neighbours = []
    for cell, cell_weight in ((floor.int(), 1 - fraction), (floor.int() + 1, fraction)):
        inside = torch.minimum(cell.clamp(min=0), size - 1)
        neighbours.append((inside, cell_weight * (inside == cell)))
    return neighbours


def _apply_edge_rule(coordinate: Tensor, size: Tensor) -> Tensor:
    """RoIAlign's rule: within a cell of the map a point reads the edge, and beyond it zero."""
    coordinate = coordinate - 0.5
    nearest = torch.minimum(coordinate.clamp(min=0), size - 1)
    return torch.where((coordinate < -1) | (coordinate > size), -2.0, nearest)


def _group_by_bin(points: Tensor, bins: tuple[int, int], ratio: tuple[int, int]) -> Tensor:
    """[R, *grid] -> [R, *bins, points in a bin]"""
    points = points.expand(-1, bins[0] * ratio[0], bins[1] * ratio[1])
    points = points.reshape(-1, bins[0], ratio[0], bins[1], ratio[1])
    return points.transpose(2, 3).reshape(-1, *bins, ratio[0] * ratio[1])


def _replicate_into_margin(level: Tensor, extents: Tensor) -> Tensor:
    for dim, extent in zip((2, 3), extents.unbind(1)):
        indices = torch.arange(level.shape[dim], device=level.device).minimum(extent[:, None] - 1)
        level = level.gather(dim, indices[:, None, None].movedim(3, dim).expand_as(level))
    return level
