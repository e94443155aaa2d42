"""The backends that `torch.export` records, for inference on one image. They cannot run eagerly."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..ops.eiou import eiou
from ..ops.nms import could_overlap
from .base import Backend, RowFunction, map_valid_rows
from .sampler import Sampler, build_integers

FUNCTION_DOMAIN = "accurate_rcnn"
_MAX_GRID_CHANNELS = 32  # a matrix product costs too much for one point of so few channels

# Loops and operators that torch does not export, in ONNX's text format. The export inlines them.
FUNCTIONS = (
    # A slice at a time, so that the gathered rows stay in the cache. `Flatten` changes nothing:
    # ONNX Runtime 1.32 aborts if it can propagate a `DequantizeLinear` as far as a loop.
    """SumRows (table, rows, weights) => (sums) {
        matrix = Flatten (table)
        sums = Scan <num_scan_inputs = 2, body = slice (slice_rows, slice_weights) => (slice_sums) {
            gathered = Gather (matrix, slice_rows)
            slice_sums = MatMul (slice_weights, gathered)
        }> (rows, weights)
    }""",
    # As `ops.nms._compute_keep_mask`, with a matrix of edges.
    """KeepUnsuppressed (candidates, edges, limit) => (kept) {
        zero = Constant <value_float = 0.0> ()
        start = Constant <value = bool {1}> ()
        kept = Loop <body = step (int64 index, bool proceed, previous) => (bool changed, current) {
            suppressor_counts = MatMul (previous, edges)
            is_suppressed = Greater (suppressor_counts, zero)
            current = Where (is_suppressed, zero, candidates)
            difference = Sub (current, previous)
            distance = ReduceSumSquare <keepdims = 0> (difference)
            changed = Greater (distance, zero)
        }> (limit, start, candidates)
    }""",
    # Pads the selected rows of (group, 0, box), so that their shape does not depend on the data.
    """SelectByIou (boxes, scores, limit, threshold, padding, row_count) => (rows) {
        lowest_score = Constant <value_floats = [-3e38]> ()
        start = Constant <value_ints = [0]> ()
        selected = NonMaxSuppression (boxes, scores, limit, threshold, lowest_score)
        padded = Concat <axis = 0> (selected, padding)
        sliced = Slice (padded, start, row_count, start)
        shape = Shape (padding)
        rows = Reshape (sliced, shape)
    }""",
)


def call_function(name: str, *inputs: Tensor, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """Record a call of the ONNX function `name`, whose output has `shape` and `dtype`."""
    return torch.onnx.ops.symbolic(
        f"{FUNCTION_DOMAIN}::{name}", inputs, dtype=dtype, shape=shape, version=1
    )


class GatherSampler(Sampler):
    """ONNX Runtime's `GridSample` reads one channel at a time, and takes three times as long."""

    def sample(
        self, y: Tensor, x: Tensor, level: Tensor, image: Tensor, weight: float = 1.0
    ) -> Tensor:
        if y.shape[-1] == 1 and self.channels <= _MAX_GRID_CHANNELS:
            return GridSampler(self.maps).sample(y, x, level, image, weight)
        return super().sample(y, x, level, image, weight)

    def _sum_rows(self, rows: Tensor, weights: Tensor) -> Tensor:
        # A slice is one RoI, or a part of one line of a whole map.
        if statically_known_true(rows.shape[0] == 1) and rows.dim() == 4:
            width = rows.shape[2]
            part_count = next(n for n in (8, 4, 2, 1) if statically_known_true(width % n == 0))
            rows, weights = (
                x.reshape(-1, width // part_count, x.shape[3]) for x in (rows, weights)
            )
        else:
            rows, weights = rows.flatten(1, -2), weights.flatten(1, -2)
        shape = *rows.shape[:2], 1, self.channels
        inputs = self.table, rows, weights[:, :, None]
        return call_function("SumRows", *inputs, shape=shape, dtype=self.dtype)


class GridSampler(Sampler):
    """All maps stacked into one tall image a plane, for runtimes with a fast `GridSample`."""

    def __init__(
        self, maps: Sequence[Tensor], planes: int = 1, extents: Tensor | None = None
    ) -> None:
        super().__init__(maps, planes, extents)
        heights = (level.shape[2] + 1 for level in maps[:-1])
        self.tops = build_integers([0, *accumulate(heights)], self.device)

    def _build_table(self) -> Tensor:
        # The row of zeros under each map keeps it from its neighbour. The first level is widest.
        width, (*upper, last) = self.maps[0].shape[3], self.maps
        padded = [F.pad(level, (0, width - level.shape[3], 0, 1)) for level in upper]
        table = torch.cat([*padded, F.pad(last, (0, width - last.shape[3]))], 2) if upper else last
        return table.reshape(self.planes, self.channels, *table.shape[2:])

    def sample(
        self, y: Tensor, x: Tensor, level: Tensor, image: Tensor, weight: float = 1.0
    ) -> Tensor:
        group_shape = -1, *[1] * (y.dim() - 1)
        height, top = (v[level].view(group_shape).float() for v in (self.sizes[:, 0], self.tops))
        y = torch.minimum(y.clamp(min=-1), height) + top
        row_count, column_count = self.table.shape[2:]
        y, x = (2 * y + 1) / row_count - 1, (2 * x + 1) / column_count - 1
        grid = torch.stack(torch.broadcast_tensors(x, y), -1)
        # A bag's points are on the batch axis if they read different planes, and else in a column.
        points = grid.flatten(0, -3).transpose(0, 1).unflatten(0, (self.planes, -1))
        samples = F.grid_sample(self.table, points, align_corners=False)
        total = samples.sum(0 if self.planes > 1 else 2).view(self.channels, -1).T * weight
        return total.reshape(*grid.shape[:-2], self.channels)


class FixedShapeOnnxBackend(Backend):
    """No tensor's shape depends on a value, apart from the output of `NonMaxSuppression`."""

    name = "onnx"
    sampler_class: type[Sampler] = GridSampler

    def select_by_nms(
        self, boxes: Tensor, scores: Tensor, threshold: float, power: float, limit: int
    ) -> tuple[Tensor, Tensor]:
        if power:
            indices, is_kept = self._suppress_by_eiou(boxes[0], scores[0], threshold, power)
        else:
            indices, is_kept = _suppress_by_iou(boxes[0], scores[0], threshold, limit)
        kept_scores = torch.where(is_kept, scores.flatten()[indices], -math.inf)
        padding = 0, max(limit - len(indices), 0)
        best_scores, best = F.pad(kept_scores, padding, value=-math.inf).topk(limit)
        return F.pad(indices, padding)[best][None], (best_scores > -math.inf)[None]

    def _suppress_by_eiou(
        self, boxes: Tensor, scores: Tensor, threshold: float, power: float
    ) -> tuple[Tensor, Tensor]:
        """Return indices into the flattened Tensor[G, K] `scores`, and whether each is kept."""
        group_count, box_count = scores.shape
        scores, order = scores.topk(box_count)
        indices = (order + torch.arange(group_count)[:, None] * box_count).flatten()
        is_candidate, boxes = scores > -math.inf, boxes.flatten(0, 1)[indices].view_as(boxes)
        # Padding boxes are identical. As NaN they overlap no box, so they add no edges.
        boxes = torch.where(is_candidate[..., None], boxes, math.nan)
        candidates, edges = is_candidate.float()[:, None], self._find_edges(boxes, threshold, power)
        inputs = candidates, edges, torch.tensor(box_count)
        kept = call_function("KeepUnsuppressed", *inputs, shape=candidates.shape, dtype=edges.dtype)
        return indices, kept.flatten() > 0

    def _find_edges(self, boxes: Tensor, threshold: float, power: float) -> Tensor:
        """Return Tensor[G, K, K], which is 1 where box i would suppress the later box j."""
        return (eiou(boxes[:, :, None], boxes[:, None], power) > threshold).float().triu(1)


class OnnxBackend(FixedShapeOnnxBackend):
    """For ONNX Runtime on a CPU, where skipping the padded rows is faster."""

    sampler_class = GatherSampler

    def map_rows(self, function: RowFunction, is_valid: Tensor, *inputs: Tensor) -> list[Tensor]:
        return map_valid_rows(function, is_valid, *inputs)

    def _find_edges(self, boxes: Tensor, threshold: float, power: float) -> Tensor:
        is_close, box_count = could_overlap(boxes, boxes, threshold), boxes.shape[1]
        pairs = is_close.flatten().nonzero()[:, 0]
        source = pairs // box_count
        target = source // box_count * box_count + (pairs - source * box_count)
        boxes = boxes.flatten(0, 1)
        overlaps = eiou(boxes.index_select(0, source), boxes.index_select(0, target), power)
        values = ((overlaps > threshold) & (source < target)).float()
        return is_close.flatten().float().scatter(0, pairs, values).view_as(is_close)


def _suppress_by_iou(
    boxes: Tensor, scores: Tensor, threshold: float, limit: int
) -> tuple[Tensor, Tensor]:
    """Return indices into the flattened Tensor[G, K] `scores`, and whether each is kept."""
    group_count, box_count = scores.shape
    row_count = group_count * min(limit, box_count)
    padding = torch.full((row_count, 3), -1)
    limits = torch.tensor([limit]), torch.tensor([float(threshold)])
    inputs = boxes, scores[:, None], *limits, padding, torch.tensor([row_count])
    rows = call_function("SelectByIou", *inputs, shape=padding.shape, dtype=torch.long)
    is_kept = rows[:, 0] >= 0
    return torch.where(is_kept, rows[:, 0] * box_count + rows[:, 2], 0), is_kept
