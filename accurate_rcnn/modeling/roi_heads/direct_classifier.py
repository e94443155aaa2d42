"""A RoI classifier on the frozen ViT's tokens, which have more channels than a narrow FPN."""

import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...backends.sampler import RoIs, Sampler
from ...runtime.capabilities import can_capture_children

_POINTS_PER_SIDE = 4
# With Adam, this multiplies the layer's learning rate.
_LOGIT_SCALE = 2.5
# The weight of the box head's log-scores. They separate classes that differ only in size.
_BOX_HEAD_WEIGHT = 0.5


class DirectClassifier(nn.Module):
    """One linear layer, which starts at zero, on the normalised mean token under a RoI."""

    supports_capture = can_capture_children

    def __init__(self, input_shape: ShapeSpec, class_count: int) -> None:
        super().__init__()
        self.stride = input_shape.stride
        self.class_logits = nn.Linear(input_shape.channels, class_count)
        for parameter in self.class_logits.parameters():
            nn.init.zeros_(parameter)

    def forward(self, sampler: Sampler, boxes: Tensor, image: Tensor) -> Tensor:
        """Return Tensor[R, K] logits for Tensor[R, 4] `boxes` in the images Tensor[R] `image`."""
        rois = RoIs(boxes / self.stride, torch.zeros_like(image), image)
        means = sampler.pool(rois, (1, 1), (_POINTS_PER_SIDE, _POINTS_PER_SIDE)).flatten(1).float()
        with torch.autocast(boxes.device.type, enabled=False):
            normalised = F.layer_norm(means, (self.class_logits.in_features,))
            return _LOGIT_SCALE * self.class_logits(normalised)


def compute_direct_loss(logits: Tensor, classes: Tensor) -> dict[str, Tensor]:
    """Return the mean cross-entropy of the foreground RoIs.

    Args:
        logits: Tensor[B, K]
        classes: Tensor[B], K for the background and -1 in the padding.
    """
    classes = torch.where(classes < logits.shape[1], classes, -1)
    loss = F.cross_entropy(logits, classes, ignore_index=-1, reduction="sum")
    return {"loss_direct_cls": loss / (classes >= 0).sum().clamp(min=1)}


def combine_scores(scores: Tensor, logits: Tensor) -> Tensor:
    """Divide each RoI's total foreground score among the classes, by both classifiers.

    Args:
        scores: Tensor[..., K + 1], from the box head.
        logits: Tensor[..., K], from the direct classifier.
    """
    foreground, background = scores[..., :-1], scores[..., -1:]
    shares = (logits + _BOX_HEAD_WEIGHT * foreground.clamp(min=1e-20).log()).softmax(-1)
    return torch.cat([foreground.sum(-1, keepdim=True) * shares, background], -1)
