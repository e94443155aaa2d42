"""Buckets, the input shapes for which graphs are captured. A batch is padded to a bucket."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...structures.padded import MIN_GT_CAPACITY, PaddedBatch, round_up

# A bucket is reused if it has at most this many times a batch's pixels. The bound grows from the
# minimum to the maximum as the list fills, which reserves the last buckets for unusual shapes.
_MIN_OVERHEAD, _MAX_OVERHEAD = 1.06, 1.6


class Bucket(NamedTuple):
    image_count: int
    height: int
    width: int
    gt_capacity: int  # 0 for inference

    @classmethod
    def from_batch(cls, batch: PaddedBatch) -> "Bucket":
        image_count, _, height, width = batch.images.shape
        gt_capacity = 0 if batch.gt_classes is None else batch.gt_classes.shape[1]
        return cls(image_count, height, width, gt_capacity)

    @property
    def pixel_count(self) -> int:
        return self.image_count * self.height * self.width

    def can_hold(self, other: "Bucket") -> bool:
        # A padding image would change the losses. In inference, its detections are discarded.
        fits_images = self.image_count == other.image_count or not other.gt_capacity
        return fits_images and all(own >= size for own, size in zip(self, other))


class BucketList:
    """Creates up to `limit` buckets on demand, so it does not depend on the augmentations.

    Args:
        is_exact: a bucket holds only batches of its own height and width.
    """

    def __init__(self, limit: int, is_exact: bool = False) -> None:
        self.limit, self.is_exact, self.buckets = limit, is_exact, list[Bucket]()

    def select(self, shape: Bucket) -> Bucket | None:
        """Return a bucket that holds `shape`, or None if there is none and the list is full."""
        candidates = [
            bucket
            for bucket in self.buckets
            if bucket.can_hold(shape) and (not self.is_exact or bucket[1:3] == shape[1:3])
        ]
        best = min(candidates, key=lambda b: (b.pixel_count, b.gt_capacity), default=None)
        used_fraction = len(self.buckets) / self.limit
        overhead = _MIN_OVERHEAD + (_MAX_OVERHEAD - _MIN_OVERHEAD) * used_fraction**2
        new = _round_shape(shape)
        if used_fraction >= 1 or (best and best.pixel_count <= overhead * new.pixel_count):
            return best
        if best is None and used_fraction >= 0.5 and not self.is_exact:
            new = self._extend(new)
        self.buckets.append(new)
        return new

    def _extend(self, shape: Bucket) -> Bucket:
        """Return a bucket that also holds every earlier one of `shape`'s orientation."""
        is_wide = shape.width >= shape.height
        similar = [
            bucket
            for bucket in self.buckets
            if (bucket.width >= bucket.height) == is_wide
            and bucket.image_count == shape.image_count
        ]
        return Bucket(*map(max, zip(shape, *similar)))


def _round_shape(shape: Bucket) -> Bucket:
    if shape.gt_capacity:
        return shape._replace(gt_capacity=round_up(shape.gt_capacity, MIN_GT_CAPACITY))
    return shape._replace(image_count=1 << (shape.image_count - 1).bit_length())


def allocate_batch(template: PaddedBatch, bucket: Bucket, has_margin: bool = True) -> PaddedBatch:
    """Return a batch of `bucket`'s shape, with the fields, dtypes and device of `template`."""
    count, height, width, gt_capacity = bucket
    images = template.images.new_zeros(count, height, width, template.images.shape[1])
    image_sizes = template.image_sizes.new_zeros(count, 2)
    canvas_sizes = image_sizes.clone() if has_margin else None
    ground_truth = [
        None if field is None else field.new_zeros(count, gt_capacity, *field.shape[2:])
        for field in template[3:]
    ]
    return PaddedBatch(images.permute(0, 3, 1, 2), image_sizes, canvas_sizes, *ground_truth)


def load_batch(destination: PaddedBatch, source: PaddedBatch) -> None:
    """Copy `source` into `destination`. The model ignores stale data in the margin."""
    if destination.gt_boxes is not None and destination.gt_classes is not None:
        destination.gt_boxes.zero_()
        destination.gt_classes.fill_(-1)
    if source.canvas_sizes is None and destination.canvas_sizes is not None:
        for column, side in zip(destination.canvas_sizes.unbind(1), source.images.shape[2:]):
            column.fill_(side)
    for buffer, field in zip(destination, source):
        if isinstance(buffer, Tensor) and isinstance(field, Tensor):
            buffer[tuple(map(slice, field.shape))].copy_(field)


def get_field_dtypes(batch: PaddedBatch) -> tuple[torch.dtype | None, ...]:
    """Return the dtype of the images and of each ground-truth field, which a graph fixes."""
    return tuple(None if field is None else field.dtype for field in (batch.images, *batch[3:]))
