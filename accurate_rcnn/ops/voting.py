"""Box voting: the boxes that NMS suppresses refine the position of the box that it keeps."""

import torch
from torch import Tensor

from .geometry import get_geometry

_PAIRS_PER_CHUNK = 2**20


def vote_boxes(
    boxes: Tensor, classes: Tensor, candidates: Tensor, scores: Tensor, threshold: float
) -> Tensor:
    """Move each box to a weighted mean of the candidates that overlap it.

    Args:
        boxes: Tensor[N, D, 4], each of which is among the candidates of its class.
        classes: Tensor[N, D]
        candidates: Tensor[N, classes, R, 4]
        scores: Tensor[N, classes, R]
        threshold: a candidate's weight is its score times the amount by which its IoU exceeds this.

    Returns:
        Tensor[N, D, 4]
    """
    image = torch.arange(len(boxes), device=boxes.device)[:, None]

    def vote_chunk(chunk: Tensor, chunk_classes: Tensor) -> Tensor:
        voters = candidates[image, chunk_classes]
        # The weight is continuous, so that a rounding error cannot move a box by a whole vote.
        excess = get_geometry(boxes).compute_iou(chunk[:, :, None], voters) - threshold
        weights = torch.where(excess > 0, excess * scores[image, chunk_classes], 0.0)[..., None]
        displacements = torch.where(weights > 0, voters - chunk[:, :, None], 0.0)
        # The weights of a box without area sum to 0.
        return chunk + (weights * displacements).sum(2) / weights.sum(2).clamp(min=1e-30)

    chunk_size = max(_PAIRS_PER_CHUNK // int(scores.shape[2]), 1)
    if boxes.shape[1] <= chunk_size:
        return vote_chunk(boxes, classes)
    chunks = map(vote_chunk, boxes.split(chunk_size, 1), classes.split(chunk_size, 1))
    return torch.cat(list(chunks), 1)
