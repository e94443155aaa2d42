"""Batches as padded tensors, whose shapes do not depend on their values.

Glossary:
    N: images in the batch
    M: ground-truth slots of an image
    R: proposal slots of an image
    D: detection slots of an image
    canvas: the size to which Detectron2 would pad an image. Its result depends on that size.
    margin: padding beyond the canvas, which lets batches share a CUDA graph and changes no result
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor

from ..errors import UserError

GT_MASK_SIDE = 112
MIN_GT_CAPACITY = 128


class GroundTruth(NamedTuple):
    """The fields of a training batch, and `counts`, Tensor[N], its images' numbers of objects."""

    boxes: Tensor
    classes: Tensor
    counts: Tensor
    masks: Tensor
    has_mask: Tensor


class PaddedBatch(NamedTuple):
    """The model's input. The ground truth is None for inference."""

    images: Tensor  # [N, 3, H, W], channels-last, not normalised
    image_sizes: Tensor  # [N, 2] int64 height and width
    canvas_sizes: Tensor | None = None  # [N, 2] int64, where `images` may have a margin
    gt_boxes: Tensor | None = None  # [N, M, 4], zero in the padding
    gt_classes: Tensor | None = None  # [N, M], -1 in the padding, which comes last
    gt_masks: Tensor | None = None  # [N, M, 112, 112] bool, each cropped to its box
    gt_has_mask: Tensor | None = None  # [N, M] bool

    def to(self, device: torch.device | str) -> "PaddedBatch":
        """Return the batch on `device`. A copy to a GPU does not block the host."""
        non_blocking = torch.device(device).type == "cuda"
        return self._map_fields(lambda field: field.to(device, non_blocking=non_blocking))

    def get_ground_truth(self) -> GroundTruth:
        """Raises UserError for a batch without any. Without `gt_masks`, no object has a mask."""
        if self.gt_boxes is None or self.gt_classes is None:
            raise UserError("Losses need ground truth: give each example its `instances`.")
        masks, has_mask = self.gt_masks, self.gt_has_mask
        if masks is None or has_mask is None:
            has_mask = torch.zeros_like(self.gt_classes, dtype=torch.bool)
            masks = has_mask[:, :, None, None]
        counts = (self.gt_classes >= 0).sum(1)
        return GroundTruth(self.gt_boxes, self.gt_classes, counts, masks, has_mask)

    def take_images(self, count: int) -> "PaddedBatch":
        """Return the first `count` images with their ground truth."""
        return self._map_fields(lambda field: field[:count])

    def _map_fields(self, function: Callable[[Tensor], Tensor]) -> "PaddedBatch":
        fields: list[Any] = [None if field is None else function(field) for field in self]
        return PaddedBatch(*fields)


class PaddedProposals(NamedTuple):
    """The RPN's output, best first."""

    boxes: Tensor  # [N, R, 4]
    logits: Tensor  # [N, R]
    is_valid: Tensor  # [N, R]

    def to_instances(self, image_sizes: Sequence[tuple[int, int]]) -> list[Instances]:
        """Return each image's `proposal_boxes` and `objectness_logits`."""
        return [
            Instances(size, proposal_boxes=Boxes(boxes[valid]), objectness_logits=logits[valid])
            for size, boxes, logits, valid in zip(image_sizes, *self)
        ]


class PaddedDetections(NamedTuple):
    """The model's output in the pixels of its input, best first. The padding comes last."""

    boxes: Tensor  # [N, D, 4]
    scores: Tensor  # [N, D], 0 in the padding
    classes: Tensor  # [N, D]
    is_valid: Tensor  # [N, D]
    masks: Tensor | None = None  # [N, D, 28, 28] probabilities within each box

    @classmethod
    def from_instances(cls, results: Sequence[Instances]) -> "PaddedDetections":
        """Pad the output of `model.inference(..., do_postprocess=False)`."""
        scores, is_valid = pad_with_flags([result.scores for result in results])
        boxes = pad_tensors([result.pred_boxes.tensor for result in results])
        classes, masks = pad_tensors([result.pred_classes for result in results]), None
        if results[0].has("pred_masks"):
            masks = pad_tensors([result.pred_masks[:, 0] for result in results])
        return cls(boxes, scores, classes, is_valid, masks)

    def to_instances(self, image_sizes: Sequence[tuple[int, int]]) -> list[Instances]:
        """Return the `Instances` of the first `len(image_sizes)` images, without pasting masks."""
        results = []
        for index, (size, count) in enumerate(zip(image_sizes, self.is_valid.sum(1).tolist())):
            result = Instances(size, pred_boxes=Boxes(self.boxes[index, :count]))
            result.scores = self.scores[index, :count]
            result.pred_classes = self.classes[index, :count]
            if self.masks is not None:
                result.pred_masks = self.masks[index, :count, None]
            results.append(result)
        return results


class TrainingOutputs(NamedTuple):
    """Scalars on the model's device, by the names under which Detectron2 logs them."""

    losses: dict[str, Tensor]
    statistics: dict[str, Tensor]

    def merge(self, other: "TrainingOutputs") -> "TrainingOutputs":
        return TrainingOutputs(self.losses | other.losses, self.statistics | other.statistics)

    def log_statistics(self) -> dict[str, Tensor]:
        """Put the statistics into Detectron2's event storage, and return the losses."""
        if self.statistics:
            values = torch.stack(list(self.statistics.values())).tolist()
            get_event_storage().put_scalars(**dict(zip(self.statistics, values)))
        return self.losses


def collate_examples(
    examples: Sequence[dict[str, Any]],
    size_divisibility: int = 32,
    with_masks: bool | None = None,
    min_gt_capacity: int = MIN_GT_CAPACITY,
) -> PaddedBatch:
    """Pad Detectron2's list of dicts.

    Args:
        examples: each has an `image`, Tensor[3, H, W], and for training its `instances`.
        size_divisibility: the batch's height and width are rounded up to a multiple of this.
        with_masks: whether to collate `gt_masks`. By default, if any example has them.
        min_gt_capacity: M is this or, for images with more objects, a power of two.

    Returns:
        A batch on the images' device.
    """
    batch = collate_images([example["image"] for example in examples], size_divisibility)
    if "instances" not in examples[0]:
        return batch
    targets = [example["instances"] for example in examples]
    capacity = max(min_gt_capacity, *(1 << (len(target) - 1).bit_length() for target in targets))
    batch = batch._replace(
        gt_boxes=pad_tensors([target.gt_boxes.tensor for target in targets], capacity),
        gt_classes=pad_tensors([target.gt_classes for target in targets], capacity, -1),
    )
    if with_masks is None:
        with_masks = any(target.has("gt_masks") for target in targets)
    if not with_masks:
        return batch
    shape, device = (len(targets), capacity), targets[0].gt_classes.device
    masks = torch.zeros(*shape, GT_MASK_SIDE, GT_MASK_SIDE, dtype=torch.bool, device=device)
    has_mask = torch.zeros(shape, dtype=torch.bool, device=device)
    for index, target in enumerate(targets):
        if count := len(target):
            crops = target.gt_masks.crop_and_resize(target.gt_boxes.tensor, GT_MASK_SIDE)
            masks[index, :count] = crops
            has_mask[index, :count] = target.get_fields().get("gt_has_mask", True)
    return batch._replace(gt_masks=masks, gt_has_mask=has_mask)


def collate_images(images: Sequence[Tensor], size_divisibility: int) -> PaddedBatch:
    """Pad each Tensor[C, H, W] with zeros at the bottom and the right."""
    sizes = [image.shape[1:] for image in images]
    height, width = (round_up(max(sides), size_divisibility) for sides in zip(*sizes))
    padded = images[0].new_zeros(len(images), height, width, len(images[0])).permute(0, 3, 1, 2)
    for destination, image in zip(padded, images):
        destination[:, : image.shape[1], : image.shape[2]] = image
    return PaddedBatch(padded, torch.tensor(sizes)).to(padded.device)


def pad_tensors(tensors: Sequence[Tensor], capacity: int = 1, value: float = 0) -> Tensor:
    """Stack each Tensor[count, ...], padded with `value` to at least `capacity` rows."""
    capacity = max(capacity, *map(len, tensors))
    padded = tensors[0].new_full((len(tensors), capacity, *tensors[0].shape[1:]), value)
    for index, tensor in enumerate(tensors):
        padded[index, : len(tensor)] = tensor
    return padded


def pad_with_flags(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return `pad_tensors(tensors)`, and bool Tensor[N, rows], which is False in the padding."""
    flags = [tensor.new_ones(len(tensor), dtype=torch.bool) for tensor in tensors]
    return pad_tensors(tensors), pad_tensors(flags)


def pad_gt_boxes(targets: Sequence[Instances]) -> tuple[Tensor, Tensor]:
    """Return the `gt_boxes` of `targets` as Tensor[N, M, 4], and their counts, Tensor[N]."""
    boxes, is_valid = pad_with_flags([target.gt_boxes.tensor for target in targets])
    return boxes, is_valid.sum(1)


def round_up(value: Any, multiple: int) -> Any:
    """Round an integer or an integer tensor up. A `multiple` of 0 means 1, as in Detectron2."""
    multiple = max(multiple, 1)
    return (value + multiple - 1) // multiple * multiple
