"""`Instances` whose masks are stored within their boxes until `pred_masks` is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import Instances
from torch import Tensor

from ...ops.pasting import MaskPatch, paste_masks_locally


@dataclass
class LocalMasks:
    """A field of `Instances` with one box-local mask for each instance."""

    patches: list[MaskPatch]
    device: torch.device

    def __len__(self) -> int:
        return len(self.patches)

    def __getitem__(self, selection: Any) -> "LocalMasks":
        indices = torch.arange(len(self), device=self.device)[selection].tolist()
        return LocalMasks([self.patches[index] for index in indices], self.device)

    def to(self, *args: Any, **kwargs: Any) -> "LocalMasks":
        device = torch.empty(0, device=self.device).to(*args, **kwargs).device
        return LocalMasks([(x, y, pixels.to(device)) for x, y, pixels in self.patches], device)

    def build_full_masks(self, image_size: Sequence[int]) -> Tensor:
        """Return bool Tensor[D, *image_size]."""
        masks = torch.zeros(len(self), *image_size, dtype=torch.bool, device=self.device)
        for mask, (x, y, pixels) in zip(masks, self.patches):
            mask[y : y + pixels.shape[0], x : x + pixels.shape[1]] = pixels
        return masks


class LazyMaskInstances(Instances):
    """Replaces a `LocalMasks` field by full-size masks when it is first read.

    Those take 1.2 GB for 100 objects in 12 megapixels, and RLE and drawing do not need them.
    """

    def get_local_masks(self) -> LocalMasks | None:
        """Return the box-local `pred_masks`, or None once they have been read or replaced."""
        masks = self._fields.get("pred_masks")
        return masks if isinstance(masks, LocalMasks) else None

    def get(self, name: str) -> Any:
        if isinstance(value := self._fields[name], LocalMasks):
            value = self._fields[name] = value.build_full_masks(self.image_size)
        return value

    def get_fields(self) -> dict[str, Any]:
        for name in self._fields:
            self.get(name)
        return self._fields

    def __getattr__(self, name: str) -> Any:
        super().__getattr__(name)  # raises AttributeError for a missing field
        return self.get(name)

    def __getitem__(self, selection: Any) -> "LazyMaskInstances":
        return LazyMaskInstances(self.image_size, **super().__getitem__(selection).get_fields())

    def to(self, *args: Any, **kwargs: Any) -> "LazyMaskInstances":
        return LazyMaskInstances(self.image_size, **super().to(*args, **kwargs).get_fields())

    def __repr__(self) -> str:
        return str(Instances(self.image_size, **self.get_fields()))

    __str__ = __repr__


def postprocess_instances(raw: Instances, image_size: Sequence[int]) -> Instances:
    """Detectron2's `detector_postprocess`, with masks that are pasted only into their boxes.

    Args:
        raw: in the pixels of the model's input. `pred_masks` is Tensor[D, 1, S, S] probabilities.
        image_size: the height and width of the original image.
    """
    if not raw.has("pred_masks"):
        return detector_postprocess(raw, *image_size)
    fields = dict(raw.get_fields())
    # Under another name, so that Detectron2 filters the masks without pasting them.
    fields["_probabilities"] = fields.pop("pred_masks")[:, 0]
    fields = detector_postprocess(Instances(raw.image_size, **fields), *image_size).get_fields()
    masks, boxes = fields.pop("_probabilities"), fields["pred_boxes"].tensor
    fields["pred_masks"] = LocalMasks(paste_masks_locally(masks, boxes, image_size), boxes.device)
    return LazyMaskInstances(tuple(image_size), **fields)
