"""Masking that keeps a batch's margin from changing any result. `structures` defines the terms.

A convolution at the canvas's edge must read zeros beyond it, anchors there must not exist, and
RoIAlign must apply its edge rule at the canvas.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import get_backend
from ..backends.base import compute_region_mask
from ..backends.sampler import Sampler


class Canvas(NamedTuple):
    sizes: Tensor  # [N, 2] in pixels
    stride: int = 1  # of the current feature map

    def with_stride(self, stride: int) -> "Canvas":
        return Canvas(self.sizes, stride)

    def clear_margin(self, x: Tensor) -> Tensor:
        """Return the feature map `x` with zeros in its margin."""
        return get_backend(x.device).clear_margin(x, self.sizes, self.stride)

    def compute_mask(self, x: Tensor) -> Tensor:
        """Return bool Tensor[N, 1, H, W], which is False in the margin of the feature map `x`."""
        return compute_region_mask(self.sizes, x.shape[2:], self.stride)


class FeaturePyramid:
    """A backbone's output, with one sampler for the RPN and the poolers.

    Args:
        features: Tensor[N, C, H, W] by name, with zeros in any margin.
        canvases: each feature map's canvas, if the batch has a margin.
    """

    def __init__(
        self, features: dict[str, Tensor], canvases: dict[str, Canvas] | None = None
    ) -> None:
        self.features, self.canvases = features, canvases
        self._samplers: dict[tuple[str, ...], Sampler] = {}

    def get_levels(self, names: Sequence[str]) -> list[Tensor]:
        return [self.features[name] for name in names]

    def compute_extents(self, names: Sequence[str]) -> Tensor | None:
        """Return Tensor[levels, N, 2], the maps' sizes without their margin, if they have one."""
        if self.canvases is None:
            return None
        canvases = [self.canvases[name] for name in names]
        return torch.stack([(sizes + (stride - 1)) // stride for sizes, stride in canvases])

    def get_sampler(self, names: Sequence[str]) -> Sampler:
        """Return a sampler whose first levels are `names`."""
        key = tuple(names)
        for known_names, sampler in self._samplers.items():
            if known_names[: len(key)] == key:
                return sampler
        levels = self.get_levels(names)
        sampler_class = get_backend(levels[0].device).sampler_class
        self._samplers[key] = sampler_class(levels, extents=self.compute_extents(names))
        return self._samplers[key]
