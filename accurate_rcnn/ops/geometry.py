"""The box geometry contract: the operations that depend on a box's coordinates.

Methods import torch themselves, because `check` draws boxes without loading it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from PIL.ImageDraw import ImageDraw
    from torch import Tensor


class BoxGeometry:
    """Axis-aligned boxes, as (x1, y1, x2, y2) in the last dimension.

    Apart from `suppress`, no method on tensors synchronises with the host.
    """

    coordinate_count = 4

    def encode(self, sources: Tensor, targets: Tensor, coder: Any) -> Tensor:
        """Return the deltas that move `sources` onto `targets`, all Tensor[..., 4].

        This is `coder.get_deltas` without its assertion, which synchronises with the host.
        """
        import torch

        sizes, target_sizes = (boxes[..., 2:] - boxes[..., :2] for boxes in (sources, targets))
        shift = (targets[..., :2] - sources[..., :2] + (target_sizes - sizes) / 2) / sizes
        deltas = *shift.unbind(-1), *(target_sizes / sizes).log().unbind(-1)
        return torch.stack([delta * weight for delta, weight in zip(deltas, coder.weights)], -1)

    def decode(self, deltas: Tensor, sources: Tensor, coder: Any) -> Tensor:
        """Apply Tensor[..., K * 4] `deltas` to Tensor[..., 4] `sources`: Tensor[..., K * 4]."""
        return coder.apply_deltas(deltas.flatten(0, -2), sources.flatten(0, -2)).view_as(deltas)

    def compute_iou(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the IoU of corresponding boxes. The leading dimensions broadcast."""
        from .eiou import iou

        return iou(first, second)

    def compute_centerness(self, reference: Tensor, boxes: Tensor, power: float) -> Tensor:
        """Return the factor that turns the IoU of corresponding boxes into their EIoU."""
        from .eiou import centerness_weight

        return centerness_weight(reference, boxes, power)

    def suppress(
        self,
        boxes: Tensor,
        scores: Tensor,
        threshold: float,
        power: float,
        groups: Tensor,
        limit: int | None = None,
    ) -> Tensor:
        """Return the indices that NMS keeps, best first. The arguments are `eiou_nms`'s."""
        from torchvision.ops import batched_nms

        from .nms import eiou_nms

        if not power and limit is None:  # faster when there is no early exit
            return batched_nms(boxes, scores, groups, threshold)
        return eiou_nms(boxes, scores, threshold, power, groups, limit)

    def clip(self, boxes: Tensor, image_sizes: Tensor) -> Tensor:
        """Clip Tensor[N, ..., 4] `boxes` to Tensor[N, 2] `image_sizes`, as (height, width)."""
        limits = image_sizes.flip(1).repeat(1, 2).to(boxes.dtype)
        return boxes.clamp(min=0).minimum(limits.view(-1, *[1] * (boxes.dim() - 2), 4))

    def is_nonempty(self, boxes: Tensor, min_size: float = 0.0) -> Tensor:
        """Return whether both sides of each of Tensor[..., 4] `boxes` exceed `min_size`."""
        return (boxes[..., 2:] - boxes[..., :2] > min_size).all(-1)

    def scale(self, boxes: Tensor, factors: Tensor) -> Tensor:
        """Return `boxes` in an image that is resized by Tensor[2] `factors`, as (x, y)."""
        return boxes * factors.repeat(2)

    def translate(self, boxes: np.ndarray, x: int, y: int) -> np.ndarray:
        """Return `boxes` shifted by (`x`, `y`) pixels."""
        return boxes + (x, y, x, y)

    def get_bounds[Array](self, boxes: Array) -> Array:
        """Return the (x1, y1, x2, y2) that encloses each of `boxes`."""
        return boxes

    def enclose(self, boxes: np.ndarray) -> np.ndarray:
        """Return the smallest box that contains all of [N, 4] `boxes`, as [1, 4]."""
        import numpy as np

        return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])[None]

    def compute_grid_points(
        self, boxes: Tensor, grid: tuple[int, int], shift: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the y and x of each box's sampling grid, which broadcast to [R, *grid].

        Args:
            boxes: Tensor[R, 4]
            shift: Tensor[R, 2, *grid], (dy, dx) in cells of the grid.
        """
        import torch

        x1, y1, x2, y2 = boxes[:, :, None, None].unbind(1)
        rows = torch.arange(grid[0], device=boxes.device)[:, None] + 0.5
        columns = torch.arange(grid[1], device=boxes.device) + 0.5
        if shift is not None:
            rows, columns = rows + shift[:, 0], columns + shift[:, 1]
        return y1 + rows * ((y2 - y1) / grid[0]), x1 + columns * ((x2 - x1) / grid[1])

    def draw_outline(self, image_draw: ImageDraw, box: list[float], **style: Any) -> None:
        """Draw one `box`. `style` has Pillow's `outline` and `width`."""
        image_draw.rectangle(box, **style)


AXIS_ALIGNED = BoxGeometry()
_GEOMETRIES = {AXIS_ALIGNED.coordinate_count: AXIS_ALIGNED}


def get_geometry(boxes: Tensor | np.ndarray) -> BoxGeometry:
    """Return the geometry whose `coordinate_count` is the last dimension of `boxes`."""
    return _GEOMETRIES[int(boxes.shape[-1])]
