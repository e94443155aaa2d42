"""The whole detector as one exportable module, from an image's bytes to boxes in its pixels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor, nn

from ..backends import use_backend
from ..backends.onnx import FixedShapeOnnxBackend, OnnxBackend, call_function
from ..ops.geometry import get_geometry
from ..ops.pasting import paste_masks
from ..ops.resize import resize_like_pillow
from ..structures.limits import DetectionLimits
from ..structures.padded import PaddedBatch, PaddedDetections, round_up

# `resize_like_pillow` and the padding. torch cannot export a size that depends on a value.
RESIZE_FUNCTION = """ResizeAndPad (pixels, first_shape, second_shape, pads) => (padded) {
    half = Constant <value_float = 0.5> ()
    narrow = Resize <mode = "linear", antialias = 1, exclude_outside = 1> (pixels, , , first_shape)
    narrow_raised = Add (narrow, half)
    rounded = Floor (narrow_raised)
    small = Resize <mode = "linear", antialias = 1, exclude_outside = 1> (rounded, , , second_shape)
    small_raised = Add (small, half)
    resized = Floor (small_raised)
    padded = Pad (resized, pads)
}"""


class WholeDetector(nn.Module):
    """Preprocessing, `model.detect` and postprocessing, for an RGB image Tensor[H, W, 3].

    Args:
        paste_masks: output masks of the image's size. Otherwise, probabilities within each box.
        size: the image's height and width, if they are fixed. The outputs then keep their padding.
    """

    def __init__(
        self, model: Any, cfg: CfgNode, paste_masks: bool, size: tuple[int, int] | None
    ) -> None:
        super().__init__()
        self.model, self.paste_masks = model, paste_masks
        self.min_size, self.max_size = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self.is_bgr, self.pixel_range = cfg.INPUT.FORMAT == "BGR", cfg.INPUT.PIXEL_RANGE
        self.cell_size = max(model.backbone.size_divisibility, 1)
        self.fixed_size = size and self._compute_resized_size(torch.tensor(size)).tolist()

    def forward(self, image: Tensor, score_threshold: Tensor, cells: Tensor) -> tuple[Tensor, ...]:
        """
        Args:
            score_threshold: a scalar.
            cells: supplies only its shape, which is the canvas's in cells of `cell_size`. As an
                input's shape it has symbols that `torch.export` can reason about.

        Returns:
            The shape that `cells` must have; then boxes, scores and classes; then any masks within
            their boxes, and pasted.
        """
        size = torch.stack([torch.scalar_tensor(x, dtype=torch.long) for x in image.shape[:2]])
        if self.fixed_size:
            resized, backend = torch.tensor(self.fixed_size), FixedShapeOnnxBackend()
        else:
            resized, backend = self._compute_resized_size(size), OnnxBackend()
        cell_counts = (resized + (self.cell_size - 1)) // self.cell_size
        pixels = self._convert_pixels(image)
        if self.fixed_size:
            pixels = self._resize_to_fixed_size(pixels)
        else:
            pixels = self._resize(pixels, size, resized, cell_counts, cells)
        limits = DetectionLimits(score_threshold)
        with use_backend(backend):
            detections = self.model.detect(PaddedBatch(pixels, resized[None]), limits)
        return cell_counts, *self._postprocess(detections, size, resized, image.shape[:2])

    def _compute_resized_size(self, size: Tensor) -> Tensor:
        """Detectron2's `ResizeShortestEdge`, with the same rounding."""
        if self.min_size == 0:
            return size
        sides = size.double()
        sides = sides * (torch.tensor(self.min_size).double() / sides.min())
        sides = sides * (torch.tensor(self.max_size).double() / sides.max()).clamp(max=1)
        return (sides + 0.5).long().clamp(min=1)

    def _convert_pixels(self, image: Tensor) -> Tensor:
        """Return float Tensor[1, 3, H, W] of 8-bit values, in the model's channel order."""
        pixels = image.float().permute(2, 0, 1)[None]
        if self.pixel_range:  # as `convert_to_8_bits`
            low, high = self.pixel_range
            pixels = ((pixels.clamp(low, high) - low) * (255 / (high - low))).round()
        return pixels.index_select(1, torch.tensor([2, 1, 0])) if self.is_bgr else pixels

    def _resize(
        self, pixels: Tensor, size: Tensor, resized: Tensor, cell_counts: Tensor, cells: Tensor
    ) -> Tensor:
        leading = torch.tensor([1, 3])
        shapes = torch.cat([leading, size[:1], resized[1:]]), torch.cat([leading, resized])
        pads = F.pad(cell_counts * self.cell_size - resized, (6, 0))
        shape = 1, 3, *(count * self.cell_size for count in cells.shape)
        return call_function("ResizeAndPad", pixels, *shapes, pads, shape=shape, dtype=pixels.dtype)

    def _resize_to_fixed_size(self, pixels: Tensor) -> Tensor:
        assert self.fixed_size
        pixels = resize_like_pillow(pixels, self.fixed_size, _resize_by_taps)
        height, width = (round_up(side, self.cell_size) - side for side in self.fixed_size)
        return F.pad(pixels, (0, width, 0, height))

    def _postprocess(
        self, detections: PaddedDetections, size: Tensor, resized: Tensor, shape: torch.Size
    ) -> list[Tensor]:
        geometry, factors = get_geometry(detections.boxes), (size.float() / resized.float()).flip(0)
        boxes = geometry.clip(geometry.scale(detections.boxes, factors), size[None])[0]
        is_valid = detections.is_valid[0] & geometry.is_nonempty(boxes)
        if self.fixed_size:
            scores, rows = torch.where(is_valid, detections.scores[0], 0.0).topk(len(boxes))
            boxes = torch.where(is_valid[:, None], boxes, 0.0)
        else:
            rows = is_valid.nonzero()[:, 0]
            scores = detections.scores[0][rows]
        outputs = [boxes[rows], scores, detections.classes[0][rows]]
        if detections.masks is None:
            return outputs
        masks = detections.masks[0][rows]
        if not self.paste_masks:
            return [*outputs, masks]
        if self.fixed_size:
            return [*outputs, masks, paste_masks(masks, outputs[0], shape)]
        # One extra row, because ONNX Runtime cannot multiply a batch of no matrices.
        rows = F.pad(rows, (0, 1))
        return [*outputs, masks, paste_masks(detections.masks[0][rows], boxes[rows], shape)[:-1]]


def _resize_by_taps(pixels: Tensor, height: int, width: int) -> Tensor:
    """Pillow's bilinear filter as weighted sums. TensorRT has no antialiased `Resize`."""
    for dim, length in ((2, height), (3, width)):
        if (source_length := pixels.shape[dim]) == length:
            continue
        scale = source_length / length
        support = max(scale, 1.0)
        centres = (torch.arange(length, dtype=torch.float64)[:, None] + 0.5) * scale
        taps = (centres - support + 0.5).floor() + torch.arange(math.ceil(2 * support))
        inside = taps.clamp(0, source_length - 1)
        weights = (1 - (taps + 0.5 - centres).abs() / support).clamp(min=0) * (inside == taps)
        weights = (weights / weights.sum(1, keepdim=True)).float()
        lines = pixels.transpose(0, dim)
        sums = weights[:, None] @ lines.flatten(1)[inside.long()]
        pixels = sums.view(length, *lines.shape[1:]).transpose(0, dim)
    return pixels
