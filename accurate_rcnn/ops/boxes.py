"""Operations on padded (x1, y1, x2, y2) boxes that read no value back to the host."""

import torch
from torch import Tensor


def encode_boxes(sources: Tensor, targets: Tensor, weights: tuple[float, ...]) -> Tensor:
    """`Box2BoxTransform.get_deltas`, without its assertion, which synchronises with the host.

    Args:
        sources, targets: Tensor[..., 4] of positive size.
        weights: the factors of (dx, dy, dw, dh).

    Returns:
        Tensor[..., 4], the deltas that move `sources` onto `targets`.
    """
    sizes, target_sizes = (boxes[..., 2:] - boxes[..., :2] for boxes in (sources, targets))
    shift = (targets[..., :2] - sources[..., :2] + (target_sizes - sizes) / 2) / sizes
    deltas = *shift.unbind(-1), *(target_sizes / sizes).log().unbind(-1)
    return torch.stack([delta * weight for delta, weight in zip(deltas, weights)], -1)


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip Tensor[N, ..., 4] `boxes` to Tensor[N, 2] `image_sizes`, as (height, width)."""
    limits = image_sizes.flip(1).repeat(1, 2).to(boxes.dtype)
    return torch.minimum(boxes.clamp(min=0), limits.view(-1, *[1] * (boxes.dim() - 2), 4))


def gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """Select Tensor[..., K] `indices` from Tensor[..., B, 4] `boxes`: Tensor[..., K, 4]."""
    return boxes.gather(-2, indices[..., None].expand(*indices.shape, 4))


def is_nonempty(boxes: Tensor, min_size: float = 0.0) -> Tensor:
    """Return whether both sides of each of Tensor[..., 4] `boxes` exceed `min_size`."""
    return (boxes[..., 2:] - boxes[..., :2] > min_size).all(-1)
