"""The mask branch on plain tensors, for B RoIs with masks of side S."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead
from torch import Tensor, nn

from ...backends import get_backend
from ...backends.conv import POINTWISE
from ...ops.geometry import AXIS_ALIGNED
from ...runtime.capabilities import is_unmodified
from ...runtime.fusion import FusedConv
from ...structures.padded import TrainingOutputs

_STANDARD_LAYERS = FusedConv, FrozenBatchNorm2d, nn.GroupNorm, nn.ConvTranspose2d, nn.ReLU


def predict_mask_logits(head: Any, features: Tensor, classes: Tensor) -> Tensor:
    """Return Tensor[B, S, S], the logits of each RoI's class in Tensor[B] `classes`."""
    if not is_unmodified(head, MaskRCNNConvUpsampleHead, *_STANDARD_LAYERS):
        logits = head.layers(features)
        rows = torch.arange(logits.shape[0], device=logits.device)
        return logits[rows, classes.clamp(0, int(logits.shape[1]) - 1)].float()

    for conv in head.conv_norm_relus:
        features = conv(features)
    # A 2x2 deconvolution of stride 2 is a 1x1 convolution with four times the channels.
    weight = head.deconv.weight.permute(2, 3, 1, 0).flatten(0, 2)[:, :, None, None]
    convolve = get_backend(features.device).convolve
    hidden = convolve(features, weight, head.deconv.bias.repeat(4), None, POINTWISE, True)
    hidden = hidden.permute(0, 2, 3, 1)
    # The other classes' logits are never computed. One-hot rows need no sort in the backward pass.
    predictor, (height, width) = head.predictor, features.shape[2:]
    all_classes = torch.arange(predictor.out_channels, device=classes.device)
    one_hot = (classes.clamp(0, predictor.out_channels - 1)[:, None] == all_classes).float()
    weights = one_hot @ predictor.weight.flatten(1)
    logits = hidden.reshape(-1, height * width * 4, predictor.in_channels) @ weights[..., None]
    logits = logits.float() + (one_hot * predictor.bias).sum(1).view(-1, 1, 1)
    return logits.view(-1, height, width, 2, 2).transpose(2, 3).reshape(-1, 2 * height, 2 * width)


@torch.no_grad()
def resample_masks(gt_masks: Tensor, gt_boxes: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Return bool Tensor[B, side, side], each object's mask within its RoI.

    Args:
        gt_masks: bool Tensor[B, H, W], each cropped to its box in `gt_boxes`.
        gt_boxes, boxes: Tensor[B, 4]
    """
    origin = gt_boxes[:, :2].repeat(1, 2)
    size = (gt_boxes[:, 2:] - gt_boxes[:, :2]).clamp(min=1e-6).repeat(1, 2)
    y, x = AXIS_ALIGNED.compute_grid_points((boxes - origin) / size * 2 - 1, (side, side))
    grid = torch.stack(torch.broadcast_tensors(x, y), 3)
    return F.grid_sample(gt_masks[:, None].float(), grid, align_corners=False)[:, 0] >= 0.5


def compute_mask_loss(logits: Tensor, targets: Tensor, is_valid: Tensor) -> TrainingOutputs:
    """Stock's loss and statistics for Tensor[B, S, S] `logits`, over the rows in `is_valid`."""
    is_valid = is_valid[:, None, None]
    losses = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
    is_misclassified = ((logits > 0) != targets) & is_valid
    pixel_count, positive_count = is_valid.sum() * logits[0].numel(), (targets & is_valid).sum()
    error_count, missed_count = is_misclassified.sum(), (is_misclassified & targets).sum()
    negative_count = (pixel_count - positive_count).clamp(min=1)
    return TrainingOutputs(
        {"loss_mask": torch.where(is_valid, losses, 0.0).sum() / pixel_count.clamp(min=1)},
        {
            "mask_rcnn/accuracy": 1 - error_count / pixel_count.clamp(min=1),
            "mask_rcnn/false_positive": (error_count - missed_count) / negative_count,
            "mask_rcnn/false_negative": missed_count / positive_count.clamp(min=1),
        },
    )
