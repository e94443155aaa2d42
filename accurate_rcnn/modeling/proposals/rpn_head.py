"""Faster equivalents of an unmodified `StandardRPNHead` with one hidden convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from torch import Tensor, nn

from ...backends.sampler import Sampler
from ...ops.boxes import gather_boxes
from ...runtime.capabilities import is_unmodified
from ...runtime.fusion import FusedConv
from .anchors import AnchorPositions


def is_standard_head(head: nn.Module) -> bool:
    classes = StandardRPNHead, FusedConv, nn.Conv2d, nn.ReLU
    return is_unmodified(head, *classes) and isinstance(head.conv, FusedConv)


def predict_all_anchors(head: Any, levels: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return for each level the logits, Tensor[N, anchors], and deltas, Tensor[N, anchors, 4]."""
    if not is_standard_head(head):
        logits, deltas = ([x.permute(0, 2, 3, 1) for x in outputs] for outputs in head(levels))
    else:
        predictions = [_apply_predictors(head, head.conv(x).permute(0, 2, 3, 1)) for x in levels]
        logits, deltas = map(list, zip(*predictions))
    return [x.flatten(1) for x in logits], [x.reshape(x.shape[0], -1, 4) for x in deltas]


def predict_sampled_anchors(
    head: Any, sampler: Sampler, positions: AnchorPositions
) -> tuple[Tensor, Tensor]:
    """Run a standard head only on the 3x3 patches under the anchors at Tensor[N, S] `positions`.

    Only these have a gradient, so this avoids a backward pass over the whole pyramid.

    Returns:
        logits: Tensor[N * S]
        deltas: Tensor[N * S, 4]
    """
    image = torch.arange(len(positions.level), device=sampler.device)
    image = image[:, None].expand_as(positions.level).flatten()
    level, row, column, shape = (field.flatten() for field in positions)
    tap = torch.arange(9, device=sampler.device)[:, None]
    y, x = row.view(-1, 1, 1) + (tap // 3 - 1.0), column.view(-1, 1, 1) + (tap % 3 - 1.0)
    patches = sampler.sample(y, x, level, image).flatten(1)
    hidden = F.linear(patches, head.conv.weight.permute(0, 2, 3, 1).flatten(1), head.conv.bias)
    logits, deltas = _apply_predictors(head, hidden.relu())
    shape = shape[:, None]
    return logits.gather(1, shape)[:, 0], gather_boxes(deltas.unflatten(1, (-1, 4)), shape)[:, 0]


def _apply_predictors(head: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Both 1x1 convolutions of Tensor[..., C] `hidden`, as one matrix product."""
    convs = head.objectness_logits, head.anchor_deltas
    logit_count, delta_count = (conv.out_channels for conv in convs)
    padding = -(logit_count + delta_count) % 8  # tensor cores need a multiple of 8 columns
    weight = F.pad(torch.cat([conv.weight.flatten(1) for conv in convs]), (0, 0, 0, padding))
    output = F.linear(hidden, weight, F.pad(torch.cat([conv.bias for conv in convs]), (0, padding)))
    return output[..., :logit_count], output[..., logit_count : logit_count + delta_count]
