"""The anchors of `DefaultAnchorGenerator`, computed from their indices on the device.

Anchors are ordered by level, row, column and shape.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from torch import Tensor

from ...backends.sampler import build_integers


class AnchorPositions(NamedTuple):
    level: Tensor
    row: Tensor
    column: Tensor
    shape: Tensor  # the index among a cell's anchors


class AnchorGrid:
    """Maps anchor indices to positions and boxes.

    Args:
        generator: has the same number of shapes on every level.
        levels: the feature maps, each Tensor[N, C, H, W].
    """

    def __init__(self, generator: DefaultAnchorGenerator, levels: Sequence[Tensor]) -> None:
        self.offset, self.shape_count = generator.offset, generator.num_anchors[0]
        self.cell_anchors = torch.stack(list(generator.cell_anchors)).float()
        counts = [level.shape[2] * level.shape[3] * self.shape_count for level in levels]
        *starts, self.anchor_count = 0, *accumulate(counts)
        widths = [level.shape[3] for level in levels]
        integers = build_integers([*starts, *widths, *generator.strides], levels[0].device)
        self.starts, self.widths, self.strides = integers.view(3, -1).unbind()

    def locate(self, indices: Tensor) -> AnchorPositions:
        """Return the positions of the anchors `indices`, with fields of the same shape."""
        level = (indices[..., None] >= self.starts[1:]).sum(-1)
        index_in_level, width = indices - self.starts[level], self.widths[level]
        cell = index_in_level // self.shape_count
        return AnchorPositions(level, cell // width, cell % width, indices % self.shape_count)

    def compute_boxes(self, positions: AnchorPositions) -> Tensor:
        """Return Tensor[..., 4], the anchors at `positions`."""
        level, row, column, shape = positions
        cells = torch.stack([column, row, column, row], -1).float()
        shifts = (cells + self.offset) * self.strides[level][..., None]
        return shifts + self.cell_anchors.flatten(0, 1)[level * self.shape_count + shape]
