"""Pillow's bilinear resizing, which Detectron2's models are trained on, in torch."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def interpolate(pixels: Tensor, height: Any, width: Any) -> Tensor:
    return F.interpolate(pixels, (int(height), int(width)), mode="bilinear", antialias=True)


def resize_like_pillow(
    pixels: Tensor, size: Any, resize: Callable[[Tensor, Any, Any], Tensor] = interpolate
) -> Tensor:
    """Resize the width and then the height, and round after each, as Pillow does.

    Args:
        pixels: float Tensor[N, C, H, W] of integer values.
        size: the new height and width.
        resize: an antialiased bilinear filter.

    Returns:
        Tensor[N, C, *size] of integer values.
    """
    for height in (pixels.shape[2], size[0]):
        pixels = (resize(pixels, height, size[1]) + 0.5).floor()
    return pixels
