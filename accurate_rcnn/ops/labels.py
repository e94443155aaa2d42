"""Random sampling of labelled anchors or proposals, with static shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_labels(labels: Tensor, count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Draw from the distribution of Detectron2's `subsample_labels`, for a whole batch.

    Args:
        labels: Tensor[N, B] of 1 (positive), 0 (negative) or -1 (ignored).
        count: the number of slots for each image.
        positive_fraction: the largest fraction of the slots that positives fill.

    Returns:
        indices: Tensor[N, count] into B: positives, then negatives, then padding.
        labels: Tensor[N, count], which is -1 in the padding.
    """
    box_count = labels.shape[1]
    labels = F.pad(labels, (0, max(count - box_count, 0)), value=-1)
    # Keys from 1 to 2 for negatives, from 4 to 8 for the drawn positives, and 0 for the rest.
    noise = torch.rand(labels.shape, device=labels.device) + 1
    positive_count = int(count * positive_fraction)
    positive_keys, positives = (noise * (labels == 1)).topk(positive_count, sorted=False)
    keys = (noise * (labels == 0)).scatter_add_(1, positives, positive_keys * 4)
    keys, indices = keys.topk(count)
    return indices.clamp(max=box_count - 1), torch.where(keys > 0, labels.gather(1, indices), -1)
