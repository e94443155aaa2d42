"""Batched, asynchronous inference from decoded images to `Instances` on the host."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Instances
from torch import Tensor

from ..data.mapper import Mapper
from ..modeling import PaddedDetector
from ..modeling.adapters.masks import postprocess_instances
from ..ops.resize import resize_like_pillow
from ..runtime.capabilities import can_bypass, can_run_padded
from ..runtime.graphs import GraphedDetections
from ..structures.limits import MODEL_LIMITS, DetectionLimits, copy_with_limits, get_score_threshold
from ..structures.padded import PaddedBatch, collate_examples, round_up
from ..utils.transfer import HostCopy

_GPU_BATCH_SIZE = 8
# Beyond these, resizing on the GPU needs too much memory or exceeds its kernel's filter width.
_MAX_DEVICE_RESIZE_PIXELS, _MAX_DEVICE_RESIZE_FACTOR = 50_000_000, 32

# By model. A lock as an attribute would prevent copying and pickling.
_locks: WeakKeyDictionary[Any, threading.Lock] = WeakKeyDictionary()

PendingResults = Callable[[], list[Instances]]
# For each image: its raw result on the host, and its mask probabilities on the model's device.
_PendingBatch = Callable[[], list[tuple[Instances, Tensor | None]]]


class Predictor:
    """Resizes, batches and runs a model in evaluation mode. No image changes another's result.

    Threads may share one. They run the model one at a time.
    """

    def __init__(self, model: Any, cfg: CfgNode) -> None:
        self.model, self.graphs = model, GraphedDetections(model)
        self.threshold = get_score_threshold(model)
        self._mapper = Mapper(cfg, is_train=False)
        self._resize = T.ResizeShortestEdge(
            cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST, "choice"
        )

    @property
    def batch_size(self) -> int:
        """1 on a CPU, which one image saturates: a larger batch would only overflow its cache."""
        return _GPU_BATCH_SIZE if self.model.device.type == "cuda" else 1

    def predict_stream[Source](
        self,
        sources: Iterable[Source],
        get_pixels: Callable[[Source], np.ndarray | None],
        limits: DetectionLimits = MODEL_LIMITS,
    ) -> Iterator[tuple[Source, Instances | None]]:
        """Predict on `sources` in order. On a GPU, the next batch runs while the caller uses one.

        Args:
            get_pixels: returns a source's uint8 [H, W, 3] RGB image, or None.
            limits: see `submit`.

        Yields:
            Each source with its result, or with None if it has no pixels.
        """
        queue: list[tuple[Sequence[Source], list[bool], PendingResults]] = []

        def drain(remaining_count: int) -> Iterator[tuple[Source, Instances | None]]:
            while len(queue) > remaining_count:
                batch, has_pixels, collect = queue.pop(0)
                results = iter(collect())
                for source, is_present in zip(batch, has_pixels):
                    yield source, next(results) if is_present else None

        for batch in batched(sources, self.batch_size):
            images = list(map(get_pixels, batch))
            collect = self.submit([x for x in images if x is not None], limits)
            queue.append((batch, [x is not None for x in images], collect))
            yield from drain(1 if self._is_asynchronous() else 0)
        yield from drain(0)

    def _is_asynchronous(self) -> bool:
        return self.graphs.is_usable()

    @torch.no_grad()
    def submit(
        self, images: Sequence[np.ndarray], limits: DetectionLimits = MODEL_LIMITS
    ) -> PendingResults:
        """Start inference on `images`.

        Args:
            images: each uint8 [H, W, 3], RGB.
            limits: replace the model's own for this call.

        Returns:
            A function that waits for each image's `Instances`, on the CPU and at its original size.
            The masks stay box-local until `pred_masks` is read.
        """
        sizes = list(map(self._get_resized_size, images))
        threshold = limits.get_score_threshold(self.threshold)
        # A graph has the model's own limits as constants, so its results can only be filtered.
        fits_graph = threshold >= self.threshold and not limits.detection_count
        with _locks.setdefault(self.model, threading.Lock()):
            uses_graphs = fits_graph and self.graphs.is_usable()
            groups: dict[Hashable, list[int]] = defaultdict(list)
            for index, size in enumerate(sizes):
                groups[self._get_graph_group(size) if uses_graphs else size].append(index)
            run_batch: Any = (
                self._replay_graph if uses_graphs else partial(self._run_eagerly, limits=limits)
            )
            pending = [
                (indices, run_batch([images[i] for i in indices], [sizes[i] for i in indices]))
                for group in groups.values()
                for indices in batched(group, self.batch_size)
            ]
        original_sizes = [pixels.shape[:2] for pixels in images]

        def collect() -> list[Instances]:
            results = {i: x for indices, wait in pending for i, x in zip(indices, wait())}
            return [
                postprocess_instances(results[i][0], size, limits.score_threshold, results[i][1])
                for i, size in enumerate(original_sizes)
            ]

        return collect

    def _get_resized_size(self, pixels: np.ndarray) -> tuple[int, int]:
        transform = self._resize.get_transform(pixels)
        is_resized = isinstance(transform, T.ResizeTransform)
        return (transform.new_h, transform.new_w) if is_resized else pixels.shape[:2]

    def _get_graph_group(self, size: tuple[int, int]) -> Hashable:
        """Images share a batch if margins isolate them, or else if their canvases are equal."""
        if self.graphs.buckets.is_exact:
            return tuple(round_up(side, self.model.backbone.size_divisibility) for side in size)
        return size[0] > size[1]

    def _replay_graph(
        self, images: list[np.ndarray], sizes: list[tuple[int, int]]
    ) -> _PendingBatch:
        if self.graphs.is_usable():
            batch = self._build_batch(images, sizes)
            detections = self.graphs(batch)
            if detections is None and self.graphs.is_usable():  # the bucket limit is reached
                detections = self.model.detect(batch)
            if detections is not None:
                copy, masks = HostCopy(detections), detections.masks
                device_masks = [None] * len(sizes) if masks is None else masks[:, :, None].unbind()
                return lambda: list(zip(copy.wait().to_instances(sizes), device_masks))
        return self._run_eagerly(images, sizes)

    def _run_eagerly(
        self,
        images: list[np.ndarray],
        sizes: list[tuple[int, int]],
        limits: DetectionLimits = MODEL_LIMITS,
    ) -> _PendingBatch:
        """Images of different `sizes` run one at a time, so that no padding changes a result."""
        examples = [{"image": self._mapper.prepare(pixels)[0]} for pixels in images]
        results = [
            (result.to("cpu"), result.get_fields().get("pred_masks"))
            for batch in batched(examples, len(examples) if len(set(sizes)) == 1 else 1)
            for result in self._run_model(list(batch), limits)
        ]
        return lambda: results

    def _run_model(
        self, examples: list[dict[str, Any]], limits: DetectionLimits
    ) -> list[Instances]:
        model = self.model
        if can_bypass(model, PaddedDetector, "inference", "detect") and can_run_padded(model):
            batch = collate_examples(examples, **model.get_collate_options())
            detections = model.detect(batch, limits)
            return detections.to_instances([tuple(x["image"].shape[1:]) for x in examples])
        model = copy_with_limits(model, limits)
        if isinstance(model, GeneralizedRCNN):
            return model.inference(examples, do_postprocess=False)
        return [result["instances"] for result in model(examples)]

    def _build_batch(self, images: list[np.ndarray], sizes: list[tuple[int, int]]) -> PaddedBatch:
        """Pad `images` on the device. Each has the canvas that it would have in a batch of one."""
        image_sizes = torch.tensor(sizes)
        canvas_sizes = round_up(image_sizes, self.model.backbone.size_divisibility)
        shape = len(images), *canvas_sizes.amax(0).tolist(), 3
        padded = torch.empty(shape, dtype=torch.uint8, device=self.model.device).permute(0, 3, 1, 2)
        for destination, pixels, size in zip(padded, images, sizes):
            destination[:, : size[0], : size[1]] = self._resize_on_device(pixels, size)
        image_sizes, canvas_sizes = self._upload(torch.stack([image_sizes, canvas_sizes]).numpy())
        is_exact = self.graphs.buckets.is_exact
        return PaddedBatch(padded, image_sizes, None if is_exact else canvas_sizes)

    def _resize_on_device(self, pixels: np.ndarray, size: tuple[int, int]) -> Tensor:
        """`Mapper.prepare`, apart from the rounding of a few pixels."""
        height, width = pixels.shape[:2]
        factor = max(height / size[0], width / size[1])
        if height * width > _MAX_DEVICE_RESIZE_PIXELS or factor > _MAX_DEVICE_RESIZE_FACTOR:
            return self._mapper.prepare(pixels)[0]
        # A view of a BGR array is copied in its own order, which is ten times as fast.
        is_bgr = pixels.strides[2] < 0
        image = self._upload(pixels[:, :, ::-1] if is_bgr else pixels).permute(2, 0, 1)
        if is_bgr != (self._mapper.image_format == "BGR"):
            image = image.flip(0)
        return (
            image if size == (height, width) else resize_like_pillow(image[None].float(), size)[0]
        )

    def _upload(self, array: np.ndarray) -> Tensor:
        """Copy through pinned memory, because a copy from pageable memory blocks the host."""
        device, dtype = self.model.device, getattr(torch, array.dtype.name)
        staging = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
        staging.numpy()[...] = array
        return staging.to(device, non_blocking=True)
