from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from torch import Tensor

from ...backends import get_backend
from ...backends.sampler import RoIs, Sampler
from ...layers import FeatureReassignment
from ...layers.canvas import FeaturePyramid
from ...ops.eiou import area
from ...ops.geometry import get_geometry
from ...runtime.capabilities import can_capture_children, can_run_padded

# From Tensor[R, 4] boxes and Tensor[R] image indices to Tensor[R, C, *output_size].
PoolFunction = Callable[[Tensor, Tensor], Tensor]


class FRMPooler(ROIPooler):
    """Aligned RoIAlign whose sampling points each RoI shifts to suit its own geometry.

    Args:
        sampling_ratio: points along each side of a bin. 0 adapts it to each RoI, as stock does;
            FRM needs a fixed grid and takes 0 as 2.
        in_channels: channels of the feature maps.
        frm_channels: width of FRM's reduced features. With 0, this is plain RoIAlign.
    """

    supports_capture = can_capture_children

    def __init__(
        self,
        output_size: int | tuple[int, int],
        scales: Sequence[float],
        sampling_ratio: int,
        in_channels: int,
        frm_channels: int = 16,
    ) -> None:
        super().__init__(output_size, scales, sampling_ratio, "ROIAlignV2")
        self.ratio = sampling_ratio or (2 if frm_channels else 0)
        self.grid = (self.output_size[0] * self.ratio, self.output_size[1] * self.ratio)
        self.frm = (
            FeatureReassignment(in_channels, frm_channels, self.grid) if frm_channels else None
        )

    def supports_padding(self) -> bool:
        return True

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        sampler = get_backend(x[0].device).sampler_class(x)
        return self.bind_features(sampler)(*concatenate_boxes(box_lists))

    def bind_features(self, sampler: Sampler) -> PoolFunction:
        """Return the function that pools from `sampler`, whose first levels are this pooler's."""
        reduced = self._reduce_features(sampler)

        def pool(boxes: Tensor, image: Tensor) -> Tensor:
            rois = self._assign_levels(boxes, image)
            if self.ratio == 0:
                return sampler.pool_adaptively(rois, self.output_size)
            ratio = self.ratio, self.ratio
            return sampler.pool(rois, self.output_size, ratio, self._predict_shift(reduced, rois))

        return pool

    def compute_sampling_points(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        """Where the boxes are sampled: Tensor[R, *grid, 2], (x, y) in the boxes' pixels."""
        boxes, image = concatenate_boxes(box_lists)
        reduced = self._reduce_features(get_backend(boxes.device).sampler_class(x))
        shift = self._predict_shift(reduced, self._assign_levels(boxes, image))
        rows, columns = get_geometry(boxes).compute_grid_points(boxes, self.grid, shift)
        return torch.stack(torch.broadcast_tensors(columns, rows), -1)

    def _assign_levels(self, boxes: Tensor, image: Tensor) -> RoIs:
        """Equation 1 of the FPN paper, as in stock. A box with a negative area has no level."""
        scale = (area(boxes).sqrt() / self.canonical_box_size + 1e-8).log2()
        level = (self.canonical_level + scale).floor().nan_to_num(0)
        level = level.clamp(self.min_level, self.max_level)
        return RoIs(boxes / 2.0 ** level[:, None], level.long() - self.min_level, image)

    def _reduce_features(self, sampler: Sampler) -> Sampler | None:
        if self.frm is None:
            return None
        maps = [self.frm.reduce(level) for level in sampler.maps[: len(self.level_poolers)]]
        return type(sampler)(maps, extents=sampler.extents)

    def _predict_shift(self, reduced: Sampler | None, rois: RoIs) -> Tensor | None:
        if self.frm is None or reduced is None:
            return None
        return self.frm(reduced.pool(rois, self.grid, (1, 1)))


def bind_pooler(pooler: Any, pyramid: FeaturePyramid, names: Sequence[str]) -> PoolFunction:
    """Return the function that pools from the levels `names`, for boxes ordered by image."""
    if can_run_padded(pooler):
        return pooler.bind_features(pyramid.get_sampler(names))
    levels = pyramid.get_levels(names)
    image_indices = range(len(levels[0]))
    return lambda boxes, image: pooler(levels, [Boxes(boxes[image == i]) for i in image_indices])


def concatenate_boxes(box_lists: list[Boxes]) -> tuple[Tensor, Tensor]:
    """Return all boxes, Tensor[R, 4], and the index of each one's image, Tensor[R]."""
    tensors = [boxes.tensor for boxes in box_lists]
    images = [torch.full_like(t[:, 0], index, dtype=torch.long) for index, t in enumerate(tensors)]
    return torch.cat(tensors), torch.cat(images)
