"""Non-maximum suppression by EIoU, equal to the greedy loop without looping over boxes."""

import torch
from torch import Tensor

from .eiou import at_least_fp32, eiou

# Boxes are processed in blocks, which bounds the memory and allows an early exit.
_BLOCK_SIZE = 768


def eiou_nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    power: float = 1.0,
    groups: Tensor | None = None,
    limit: int | None = None,
) -> Tensor:
    """Drop each box whose EIoU with a kept, higher-scoring reference box exceeds `threshold`.

    Args:
        boxes: Tensor[N, 4]
        scores: Tensor[N]. Of equal scores, the first ranks higher.
        power: the exponent of the centerness. 0 compares by IoU.
        groups: Tensor[N] of integers. Boxes in different groups never suppress each other.
        limit: the maximum number of boxes to keep.

    Returns:
        Tensor[K], the indices of the kept boxes, by descending score.
    """
    boxes = at_least_fp32(boxes.detach())
    groups = torch.zeros_like(scores, dtype=torch.long) if groups is None else groups
    blocks = scores.argsort(descending=True, stable=True).split(_BLOCK_SIZE)
    kept = blocks[0][:0]
    for block in blocks:
        ranked = torch.cat([kept, block])
        pairs = _find_suppressing_pairs(boxes[ranked], groups[ranked], len(kept), threshold, power)
        kept = ranked[_compute_keep_mask(*pairs, torch.ones_like(ranked)) > 0]
        if limit is not None and len(kept) >= limit:
            break
    return kept[:limit]


def _find_suppressing_pairs(
    boxes: Tensor, groups: Tensor, start: int, threshold: float, power: float
) -> tuple[Tensor, Tensor]:
    """Return the pairs (i, j), i < j and `start` <= j, where box i would suppress box j."""
    source, target = could_overlap(boxes, boxes[start:], threshold).nonzero().unbind(1)
    target = target + start
    ordered = ((source < target) & (groups[source] == groups[target])).nonzero()[:, 0]
    source, target = source[ordered], target[ordered]
    overlaps = eiou(boxes.index_select(0, source), boxes.index_select(0, target), power)
    is_suppressing = overlaps > threshold
    return source[is_suppressing], target[is_suppressing]


def could_overlap(reference: Tensor, boxes: Tensor, threshold: float) -> Tensor:
    """A cheap superset of the pairs with IoU > threshold, as a bool Tensor[..., M, N].

    Such boxes differ, in units of the reference's width and height, by less than
    1 / threshold - 1 over their four sides. That squared distance is one matrix product.
    """
    reference, boxes = reference.double(), boxes.double()
    sizes = (reference[..., 2:] - reference[..., :2]).clamp(min=1e-12)
    scale = torch.cat([sizes, sizes], -1) ** -2
    reference_term = (scale * reference * reference).sum(-1, keepdim=True)
    radius = 1 / threshold - 1 if threshold > 0 else float("inf")
    sides = torch.stack(boxes.unbind(-1), -2)  # ONNX Runtime has no transposed product of doubles
    powers = torch.cat([sides * sides, sides], -2)
    cross_terms = torch.cat([scale, -2 * scale * reference], -1) @ powers
    # The margin covers rounding, in this sum and in the fp32 IoU.
    return cross_terms <= radius**2 + 1e-3 - reference_term * (1 - 1e-12)


def _compute_keep_mask(source: Tensor, target: Tensor, initial_mask: Tensor) -> Tensor:
    """The fixed point of "a box is kept unless a kept box suppresses it", as 0 or 1 per box.

    Edges point from higher to lower scores, so each iteration finalises at least one more box.
    """
    kept, previous = initial_mask, torch.zeros_like(initial_mask)
    while not torch.equal(kept, previous):
        previous, is_source_kept = kept, kept.index_select(0, source)
        suppressor_counts = torch.zeros_like(kept).scatter_add(0, target, is_source_kept)
        kept = (suppressor_counts == 0).long()
    return kept
