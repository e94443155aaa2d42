"""Detectron2's mask pasting. Bilinear sampling is separable, so it is two matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_THRESHOLD = 0.5
_MASKS_PER_CHUNK = 32

# The x and y of a mask's top left pixel in the image, and its bool Tensor[height, width].
MaskPatch = tuple[int, int, Tensor]


def paste_masks(masks: Tensor, boxes: Tensor, size: Any) -> Tensor:
    """Paste Tensor[B, S, S] probabilities into Tensor[B, 4] `boxes`: bool Tensor[B, *size]."""
    rows, columns = _compute_factors(masks, boxes, size)
    return rows @ columns >= _THRESHOLD


def paste_masks_locally(masks: Tensor, boxes: Tensor, size: Sequence[int]) -> list[MaskPatch]:
    """`paste_masks`, but only into the pixels of an image of `size` that each box touches."""
    origins = boxes[:, :2].floor().clamp(min=0)
    ends = boxes[:, 2:].ceil().minimum(boxes.new_tensor([size[1], size[0]]))
    regions = torch.cat([origins, (ends - origins).clamp(min=0)], 1).long().tolist()
    boxes, patches = boxes - origins.repeat(1, 2), []
    with torch.autocast(boxes.device.type, enabled=False):
        for start in range(0, len(masks), _MASKS_PER_CHUNK):
            chunk = slice(start, start + _MASKS_PER_CHUNK)
            *_, max_width, max_height = map(max, zip(*regions[chunk]))
            factors = _compute_factors(masks[chunk], boxes[chunk], (max_height, max_width))
            for (x, y, width, height), rows, columns in zip(regions[chunk], *factors):
                patches.append((x, y, rows[:height] @ columns[:, :width] >= _THRESHOLD))
    return patches


def _compute_factors(masks: Tensor, boxes: Tensor, size: Any) -> tuple[Tensor, Tensor]:
    """Return Tensor[B, height, S] and Tensor[B, S, width], whose product is the probabilities."""
    side, device = masks.shape[1], masks.device

    def compute_weights(low: Tensor, high: Tensor, length: Any) -> Tensor:
        centres = torch.arange(length, device=device) + 0.5
        position = (centres - low) / (high - low).clamp(min=1e-6) * side - 0.5
        return (1 - (position[:, :, None] - torch.arange(side, device=device)).abs()).clamp(min=0)

    x1, y1, x2, y2 = boxes[:, :, None].unbind(1)
    columns = compute_weights(x1, x2, size[1]).transpose(1, 2)
    return compute_weights(y1, y2, size[0]) @ masks, columns
