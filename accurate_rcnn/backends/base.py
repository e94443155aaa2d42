"""The torch backend, which needs only torch and torchvision. The others override its methods.

Glossary:
    N: images in the batch
    M: ground-truth slots of an image. Boxes in the padding are zero.
    B: boxes to match in an image
    G, K: groups of boxes in an image, and the boxes in a group
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.geometry import get_geometry
from .conv import ConvShape
from .sampler import Sampler

_PAIRS_PER_CHUNK = 2**23

RowFunction = Callable[..., Sequence[Tensor]]


class Overlaps(NamedTuple):
    iou: Tensor  # [N, B] each box's highest IoU with an object
    eiou: Tensor  # [N, B] each box's highest EIoU
    is_best: Tensor  # [N, B] whether some object that the box overlaps has no box of higher IoU


class Backend:
    name = "torch"
    sampler_class = Sampler

    def check_device(self, device: torch.device) -> None:
        """Raise UserError if this backend cannot run on `device`."""

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        shape: ConvShape,
        relu: bool,
    ) -> Tensor:
        """Return `relu(conv2d(x, weight, bias) + residual)`. The sum and the ReLU are optional."""
        output = F.conv2d(x, weight, bias, *shape)
        if residual is not None:
            output = output.add_(residual)
        return output.relu_() if relu else output

    def fold_norm(
        self, weight: Tensor, bias: Tensor | None, norm: nn.BatchNorm2d
    ) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of a convolution that includes the frozen `norm`."""
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if bias is None else norm.running_mean - bias
        return weight * scale.view(-1, 1, 1, 1), norm.bias - mean * scale

    def max_pool(self, x: Tensor) -> Tensor:
        """The ResNet stem's 3x3 pooling with stride 2."""
        return F.max_pool2d(x, kernel_size=3, stride=2, padding=1)

    def clear_margin(self, x: Tensor, canvas_sizes: Tensor, stride: int) -> Tensor:
        """Return Tensor[N, C, H, W] `x` with zeros beyond Tensor[N, 2] `canvas_sizes / stride`.

        A backend may overwrite `x`.
        """
        return x * compute_region_mask(canvas_sizes, x.shape[2:], stride)

    def find_overlaps(
        self, gt_boxes: Tensor, gt_counts: Tensor, boxes: Tensor, power: float, floor: float
    ) -> Overlaps:
        """Reduce the [N, M, B] matrices of IoU and EIoU, in bounded memory.

        Args:
            gt_boxes: Tensor[N, M, 4]
            gt_counts: Tensor[N], the number of objects in each image.
            boxes: Tensor[N, B, 4]
            power: the exponent of the centerness in EIoU.
            floor: a backend may understate values below this.

        Returns:
            The reductions over the objects, each Tensor[N, B].
        """
        geometry = get_geometry(boxes)
        max_iou = max_eiou = boxes.new_zeros(boxes.shape[:2])
        is_best = torch.zeros_like(max_iou, dtype=torch.bool)
        for chunk in gt_boxes[:, :, None].split(max(_PAIRS_PER_CHUNK // max_iou.numel(), 1), 1):
            eious = ious = geometry.compute_iou(chunk, boxes[:, None])
            if power:
                eious = ious * geometry.compute_centerness(chunk, boxes[:, None], power)
            max_iou, max_eiou = max_iou.maximum(ious.amax(1)), max_eiou.maximum(eious.amax(1))
            is_best = is_best | ((ious == ious.amax(2, keepdim=True)) & (ious > 0)).any(1)
        return Overlaps(max_iou, max_eiou, is_best)

    def assign_objects(self, gt_boxes: Tensor, gt_counts: Tensor, boxes: Tensor) -> Tensor:
        """Return Tensor[N, B]: for each box, the index of the first object of highest IoU."""
        chunks = boxes.split(max(_PAIRS_PER_CHUNK // gt_boxes.shape[:2].numel(), 1), 1)
        compute_iou, objects = get_geometry(boxes).compute_iou, gt_boxes[:, None]
        return torch.cat([compute_iou(objects, x[:, :, None]).argmax(2) for x in chunks], 1)

    def select_by_nms(
        self, boxes: Tensor, scores: Tensor, threshold: float, power: float, limit: int
    ) -> tuple[Tensor, Tensor]:
        """Greedy NMS by EIoU within each group, then the best boxes of each image.

        Args:
            boxes: Tensor[N, G, K, 4]
            scores: Tensor[N, G, K], which is -inf for a box that is no candidate.
            power: the exponent of the centerness. 0 compares by IoU.

        Returns:
            indices: Tensor[N, limit] into the flattened G and K, best first.
            is_valid: Tensor[N, limit]
        """
        indices = _select_by_nms(boxes.detach(), scores.detach(), threshold, power, limit)
        return indices.clamp(min=0), indices >= 0

    def map_rows(self, function: RowFunction, is_valid: Tensor, *inputs: Tensor) -> list[Tensor]:
        """Apply `function`, which treats each row on its own, to padded rows.

        Args:
            is_valid: Tensor[N, R]. A backend may skip the other rows, whose output is arbitrary.
            inputs: each Tensor[N, R, ...], which `function` receives as Tensor[rows, ...].

        Returns:
            Each output of `function` as Tensor[N, R, ...].
        """
        outputs = function(*(tensor.flatten(0, 1) for tensor in inputs))
        return [output.unflatten(0, is_valid.shape) for output in outputs]


def map_valid_rows(function: RowFunction, is_valid: Tensor, *inputs: Tensor) -> list[Tensor]:
    """`Backend.map_rows` for the valid rows alone. It synchronises with the host."""
    flags = is_valid.flatten()
    # One row at least, so that every parameter has a gradient and no operator gets an empty batch.
    rows = torch.cat([flags[:1] | ~flags.any(), flags[1:]]).nonzero()[:, 0]
    torch._check(rows.shape[0] > 0)  # for torch.export
    outputs = function(*(tensor.flatten(0, 1).index_select(0, rows) for tensor in inputs))
    positions = (flags.long().cumsum(0) - 1).clamp(min=0).view_as(is_valid)
    return [output[positions] for output in outputs]


def compute_region_mask(sizes: Tensor, shape: Sequence[int], stride: int = 1) -> Tensor:
    """Return bool Tensor[N, 1, *shape]: whether each cell starts within Tensor[N, 2] `sizes`."""
    rows, columns = (
        torch.arange(side, device=sizes.device) * stride < sizes[:, axis, None]
        for axis, side in enumerate(shape)
    )
    return rows[:, None, :, None] & columns[:, None, None, :]


# A custom operator with a static output shape. It contains this backend's only synchronisation
# with the host, which greedy NMS in torch's operators cannot avoid.
@torch.library.custom_op("accurate_rcnn::select_by_nms", mutates_args=())
def _select_by_nms(
    boxes: Tensor, scores: Tensor, threshold: float, power: float, limit: int
) -> Tensor:
    suppress = get_geometry(boxes).suppress
    indices = scores.new_full((len(scores), limit), -1, dtype=torch.long)
    for image, flat_scores in enumerate(scores.flatten(1)):
        candidates = (flat_scores > -math.inf).nonzero()[:, 0]
        groups, selected = candidates // scores.shape[2], boxes[image].flatten(0, 1)[candidates]
        kept = suppress(selected, flat_scores[candidates], threshold, power, groups, limit)
        indices[image, : len(kept)] = candidates[kept]
    return indices
