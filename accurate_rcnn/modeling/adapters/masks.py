"""`Instances` whose masks are stored within their boxes until `pred_masks` is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import Instances
from torch import Tensor

from ...ops.pasting import MaskPatch, paste_masks, paste_masks_locally
from ...utils.transfer import HostCopy

_PIXELS_PER_CHUNK = 2**26  # bounds the GPU memory of pasting


@dataclass
class PatchMasks:
    """A field of `Instances` on the CPU: binary masks, each cropped to a region of the image."""

    patches: list[MaskPatch]
    image_size: Sequence[int]

    def __len__(self) -> int:
        return len(self.patches)

    def __getitem__(self, selection: Any) -> "PatchMasks":
        rows = torch.arange(len(self))[selection].tolist()
        return replace(self, patches=[self.patches[row] for row in rows])

    def to(self, *args: Any, **kwargs: Any) -> "PatchMasks | Tensor":
        is_cpu = torch.empty(0).to(*args, **kwargs).is_cpu
        return self if is_cpu else self.build_full_masks().to(*args, **kwargs)

    def build_full_masks(self) -> Tensor:
        """Return bool Tensor[D, *image_size]."""
        masks = torch.zeros(len(self), *self.image_size, dtype=torch.bool)
        for mask, (x, y, pixels) in zip(masks, self.patches):
            mask[y : y + pixels.shape[0], x : x + pixels.shape[1]] = pixels
        return masks


@dataclass
class BoxMasks:
    """A field of `Instances`: the mask head's probabilities, not yet pasted into the image."""

    probabilities: Tensor  # [R, S, S]
    rows: Tensor  # [D] each instance's index into R
    boxes: Tensor  # [D, 4]
    image_size: Sequence[int]
    # `probabilities` on the GPU that computed them, where full-size masks are pasted faster.
    gpu_probabilities: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: Any) -> "BoxMasks":
        return replace(self, rows=self.rows[selection], boxes=self.boxes[selection])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"probabilities": self.probabilities.cpu(), "gpu_probabilities": None}

    def to(self, *args: Any, **kwargs: Any) -> "BoxMasks":
        boxes = self.boxes.to(*args, **kwargs)
        return replace(self, rows=self.rows.to(boxes.device), boxes=boxes)

    @property
    def patches(self) -> list[MaskPatch]:
        """The masks, pasted on the CPU and only into their boxes."""
        probabilities = self.probabilities.cpu()[self.rows.cpu()]
        return paste_masks_locally(probabilities, self.boxes.cpu(), self.image_size)

    def build_full_masks(self) -> Tensor:
        """Return bool Tensor[D, *image_size], on the device of `boxes`."""
        size, source = self.image_size, self.gpu_probabilities
        if source is None:
            return PatchMasks(self.patches, size).build_full_masks().to(self.boxes.device)
        masks = self.boxes.new_empty(len(self), *size, dtype=torch.bool)
        inputs = masks, source[self.rows], self.boxes.to(source.device)
        chunk_size = max(_PIXELS_PER_CHUNK // (size[0] * size[1]), 1)
        for destination, probabilities, boxes in zip(*(x.split(chunk_size) for x in inputs)):
            with torch.autocast(source.device.type, enabled=False):
                pasted = paste_masks(probabilities, boxes, size)
            # `HostCopy` downloads into pinned memory, which the allocator then reuses.
            destination.copy_(HostCopy(pasted).wait() if masks.is_cpu else pasted)
        return masks


class LazyMaskInstances(Instances):
    """Replaces a box-local field by full-size masks when it is first read.

    Those take 1.2 GB for 100 objects in 12 megapixels, and RLE and drawing do not need them.
    """

    def get_local_masks(self) -> BoxMasks | PatchMasks | None:
        """Return the box-local `pred_masks`, or None once they have been read or replaced."""
        masks = self._fields.get("pred_masks")
        return masks if isinstance(masks, BoxMasks | PatchMasks) else None

    def get(self, name: str) -> Any:
        if isinstance(value := self._fields[name], BoxMasks | PatchMasks):
            value = self._fields[name] = value.build_full_masks()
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


def postprocess_instances(
    raw: Instances,
    image_size: Sequence[int],
    threshold: float | Tensor | None = None,
    device_masks: Tensor | None = None,
) -> Instances:
    """Detectron2's `detector_postprocess`, without pasting the masks.

    Args:
        raw: in the pixels of the model's input. `pred_masks` is Tensor[D, 1, S, S] probabilities.
        image_size: the height and width of the original image.
        threshold: only instances with a higher score are kept.
        device_masks: `raw.pred_masks` on the model's device, if `raw` was copied from there.

    Returns:
        The instances in the pixels of the original image, on the device of `raw`.
    """
    fields = dict(raw.get_fields())
    if (masks := fields.pop("pred_masks", None)) is not None:
        fields["_rows"] = torch.arange(len(masks), device=masks.device)
    raw = Instances(raw.image_size, **fields)
    raw = raw if threshold is None else raw[raw.scores > threshold]
    result = detector_postprocess(raw, *image_size)
    if masks is None:
        return result
    fields, source = result.get_fields(), masks if device_masks is None else device_masks
    fields["pred_masks"] = BoxMasks(
        masks.detach()[:, 0].to(torch.float32, copy=True),  # releases a pinned buffer
        fields.pop("_rows"),
        result.pred_boxes.tensor.detach().clone(),
        result.image_size,
        source.detach()[:, 0].float() if source.is_cuda else None,
    )
    return LazyMaskInstances(result.image_size, **fields)
