"""Detectron2's mask pasting. Bilinear sampling is separable, so it is two matrix products."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_THRESHOLD = 0.5
_MASKS_PER_CHUNK = 32


def paste_masks(masks: Tensor, boxes: Tensor, size: Any) -> Tensor:
    """Paste Tensor[B, S, S] probabilities into Tensor[B, 4] `boxes`: bool Tensor[B, *size]."""
    rows, columns = _compute_factors(masks, boxes, size)
    return rows @ columns >= _THRESHOLD


def paste_masks_locally(masks: Tensor, boxes: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    """Yield the x, y and pixels of each mask, pasted only into the pixels that its box touches."""
    for start in range(0, len(masks), _MASKS_PER_CHUNK):
        chunk = slice(start, start + _MASKS_PER_CHUNK)
        origins = boxes[chunk, :2].floor()
        sizes = (boxes[chunk, 2:].ceil() - origins).flip(1).long()
        local_boxes = boxes[chunk] - origins.repeat(1, 2)
        factors = _compute_factors(masks[chunk], local_boxes, sizes.amax(0).tolist())
        corners = origins.long().tolist()
        for (x, y), (height, width), rows, columns in zip(corners, sizes.tolist(), *factors):
            yield x, y, rows[:height] @ columns[:, :width] >= _THRESHOLD


def _compute_factors(masks: Tensor, boxes: Tensor, size: Any) -> tuple[Tensor, Tensor]:
    """Return Tensor[B, height, S] and Tensor[B, S, width], whose product is the probabilities."""
    side = masks.shape[1]

    def compute_weights(low: Tensor, high: Tensor, length: Any) -> Tensor:
        position = (torch.arange(length) + 0.5 - low) / (high - low).clamp(min=1e-6) * side - 0.5
        return (1 - (position[:, :, None] - torch.arange(side)).abs()).clamp(min=0)

    x1, y1, x2, y2 = boxes[:, :, None].unbind(1)
    return compute_weights(y1, y2, size[0]) @ masks, compute_weights(x1, x2, size[1]).transpose(
        1, 2
    )
