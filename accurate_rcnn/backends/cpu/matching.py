"""The pairs of objects and anchors that can affect a label, without the dense matrix.

2,000 objects and 270,000 anchors make half a billion pairs, and nearly all are too far apart or
too different in size to matter. Anchors come in raster order, so a run of consecutive anchors is
compact, and its hull bounds the IoU of all its members. Any other order is slower but still exact.
"""

import torch
from torch import Tensor

from ...ops.eiou import area, centerness_weight, intersection, iou, safe_divide
from ..base import Overlaps

_RUN_LENGTH = 24
_OBJECTS_PER_CHUNK = 128
_RUNS_PER_CHUNK = 8192


def find_overlaps(objects: Tensor, anchors: Tensor, power: float, floor: float) -> Overlaps:
    """Reduce the [M, N] matrices of IoU and EIoU; see `Backend.find_overlaps`.

    Args:
        objects: Tensor[M, 4]
        anchors: Tensor[N, 4], where N is at least 1.

    Returns:
        The reductions over the objects, each Tensor[N].
    """
    count = len(anchors)
    padding = anchors[-1:].expand(-count % _RUN_LENGTH, 4)
    runs = torch.cat([anchors, padding]).view(-1, _RUN_LENGTH, 4)
    search = _OverlapSearch(runs, power, floor)
    for start in range(0, len(objects), _OBJECTS_PER_CHUNK):
        search.add_objects(objects[start : start + _OBJECTS_PER_CHUNK])
    reductions = (search.iou, search.eiou, search.is_best)
    return Overlaps(*(values.view(-1)[:count] for values in reductions))


class _OverlapSearch:
    def __init__(self, runs: Tensor, power: float, floor: float) -> None:
        # Each coordinate is contiguous, which the elementwise kernels need to vectorise.
        self.runs = runs.permute(2, 0, 1).contiguous()
        self.hulls = torch.cat([self.runs[:2].amin(2), self.runs[2:].amax(2)]).T
        self.min_areas, self.max_areas = area(self.runs.permute(1, 2, 0)).aminmax(dim=1)
        self.power, self.floor = power, floor
        self.iou = runs.new_zeros(runs.shape[:2])
        self.eiou = torch.zeros_like(self.iou)
        self.is_best = torch.zeros_like(self.iou, dtype=torch.bool)

    def add_objects(self, objects: Tensor) -> None:
        """Update `iou`, `eiou` and `is_best` with Tensor[M, 4] `objects`."""
        max_intersection = torch.minimum(intersection(objects[:, None], self.hulls), self.max_areas)
        union = area(objects)[:, None] + (self.min_areas - max_intersection).clamp(min=0)
        bound = safe_divide(max_intersection, union) * 1.001  # above any rounding in the exact IoU

        # The likely runs give a lower bound on each object's IoU, which prunes the other runs.
        is_likely = bound > (bound.amax(1, keepdim=True) / 2).clamp(max=self.floor)
        pairs = self._measure_pairs(objects, is_likely)
        max_iou = self._compute_max_iou(len(objects), pairs[0], pairs[2])
        remaining_pairs = self._measure_pairs(objects, (bound > max_iou[:, None]) & ~is_likely)
        object_indices, run, pair_ious, pair_eious = map(torch.cat, zip(pairs, remaining_pairs))
        max_iou = self._compute_max_iou(len(objects), object_indices, pair_ious)
        max_iou = max_iou[object_indices, None]

        slots = run[:, None].expand_as(pair_ious)
        self.iou.scatter_reduce_(0, slots, pair_ious, "amax")
        self.eiou.scatter_reduce_(0, slots, pair_eious, "amax")
        pair, member = ((pair_ious == max_iou) & (max_iou > 0)).nonzero().unbind(1)
        self.is_best[run[pair], member] = True

    def _measure_pairs(self, objects: Tensor, is_selected: Tensor) -> tuple[Tensor, ...]:
        """Return each selected pair's object and run index, and its anchors' IoU and EIoU."""
        object_indices, run = is_selected.nonzero().unbind(1)
        iou_chunks, eiou_chunks = [], []
        chunks = zip(object_indices.split(_RUNS_PER_CHUNK), run.split(_RUNS_PER_CHUNK))
        for object_chunk, runs in chunks:
            reference = objects[object_chunk, None]
            anchors = self.runs.index_select(1, runs).permute(1, 2, 0)
            iou_chunks.append(iou(reference, anchors))
            weight = centerness_weight(reference, anchors, self.power) if self.power else 1.0
            eiou_chunks.append(iou_chunks[-1] * weight)
        return object_indices, run, torch.cat(iou_chunks), torch.cat(eiou_chunks)

    @staticmethod
    def _compute_max_iou(count: int, object_indices: Tensor, pair_ious: Tensor) -> Tensor:
        maxima = pair_ious.new_zeros(count)
        return maxima.scatter_reduce_(0, object_indices, pair_ious.amax(1), "amax")
