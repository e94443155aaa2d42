"""Indexing of padded boxes, with any number C of coordinates."""

from torch import Tensor


def gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """Select Tensor[..., K] `indices` from Tensor[..., B, C] `boxes`: Tensor[..., K, C]."""
    return boxes.gather(-2, indices[..., None].expand(*indices.shape, boxes.shape[-1]))
