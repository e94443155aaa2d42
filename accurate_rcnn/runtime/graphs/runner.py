"""Captures a function of a model as one CUDA graph per input bucket, and replays it."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils._pytree import tree_map_only

from ...structures.padded import PaddedBatch
from ...utils.log import logger
from ..bottom_up import can_ignore_margin
from ..capabilities import get_capture_blocker, is_padded_rcnn
from ..comparison import check_errors
from ..verification import preserve_random_state
from .buckets import Bucket, BucketList, allocate_batch, get_field_dtypes, load_batch
from .cuda import CaptureContext, CapturedGraph
from .signature import ModelSignature

# Per model. Inference may use the part of the total that training has not used. Once the limit is
# reached, a batch that fits no bucket runs eagerly.
_MAX_GRAPH_COUNT, _MAX_TRAINING_GRAPH_COUNT = 16, 12
_EXACT_GRAPH_COUNT_FACTOR = 4  # without margins, each shape needs a graph of its own
_TRAINING_MEMORY_FACTOR = 4  # approximate memory per pixel, relative to inference
# A stale replay and a lazily initialised attribute each cost one attempt.
_MAX_REPLAY_ATTEMPTS = 4


@dataclass
class _SharedState:
    """The memory pool of one model, and the runners whose graphs use it."""

    context: CaptureContext
    runners: WeakSet["GraphRunner"] = field(default_factory=WeakSet)

    def release_graphs(self) -> None:
        for runner in self.runners:
            runner.graphs.clear()


_shared_states: WeakKeyDictionary[torch.nn.Module, _SharedState] = WeakKeyDictionary()


def has_graph_backend(model: Any) -> bool:
    """Return whether `model` runs on the triton backend on a GPU."""
    is_on_gpu = is_padded_rcnn(model) and model.device.type == "cuda"
    return is_on_gpu and model.backend.name == "triton"


class GraphRunner:
    """Manages the graphs of `model`. A subclass implements `_compute` and `_compare`."""

    training: bool

    def __init__(self, model: Any) -> None:
        self.model = model
        self.graphs: dict[tuple[Bucket, Any], tuple[PaddedBatch, CapturedGraph]] = {}
        self._signature: ModelSignature | None = None  # None while the model cannot be captured
        self._blocker: str | None = None
        self._is_verified = self._is_disabled = False
        self.buckets = self._create_buckets()

    def _create_buckets(self) -> BucketList:
        shared, is_exact = _shared_states.get(self.model), self._needs_exact_shapes()
        others = [runner for runner in shared.runners if runner is not self] if shared else []
        used_count = sum(len(runner.buckets.buckets) for runner in others)
        factor = _EXACT_GRAPH_COUNT_FACTOR if is_exact else 1
        if self.training:
            return BucketList(factor * _MAX_TRAINING_GRAPH_COUNT, is_exact)
        return BucketList(max(factor * _MAX_GRAPH_COUNT - used_count, 1), is_exact)

    def _needs_exact_shapes(self) -> bool:
        return not can_ignore_margin(getattr(self.model, "backbone", None))

    def _compute(self, batch: PaddedBatch) -> Any:
        """The function to capture. It must not synchronise with the host."""
        raise NotImplementedError

    def _compare(self, actual: Any, expected: Any) -> dict[str, float]:
        """Return the errors between two results of `_compute`, as fractions of their tolerance."""
        raise NotImplementedError

    def is_usable(self) -> bool:
        """Return whether the model can run as a graph. A replay detects later changes to it."""
        if self._is_disabled or not has_graph_backend(self.model):
            return False
        if self._signature is None:
            self._update_signature()
        return self._signature is not None

    def _update_signature(self) -> bool:
        """Return whether the model has changed, in which case its graphs are released."""
        previous = self._signature
        if previous and previous.is_current():
            return False
        blocker = get_capture_blocker(self.model)
        if blocker and blocker != self._blocker:
            logger.info(f"The model runs without CUDA graphs, because {blocker}.")
        self._blocker, self._signature = blocker, None if blocker else ModelSignature(self.model)
        if previous and self._signature and previous.constants == self._signature.constants:
            return False
        self.graphs.clear()
        if not blocker and self.buckets.is_exact != self._needs_exact_shapes():
            self.buckets = self._create_buckets()
        return True

    def _replay(self, batch: PaddedBatch) -> Any:
        """Return `_compute(batch)`, valid until the next replay, or None if there is no graph."""
        for _ in range(_MAX_REPLAY_ATTEMPTS):
            bucket = self.buckets.select(Bucket.from_batch(batch)) if self.is_usable() else None
            if bucket is None:
                return None
            try:
                outputs = self._replay_bucket(batch, bucket)
            except Exception as error:  # Triton, cuDNN and a capture raise many types
                self.graphs.clear()
                self.model.backend_selector.fall_back(error)
                return None
            # The signature is checked after the launch, so that the check overlaps with the GPU.
            if outputs is not None and not self._update_signature():
                return outputs
        logger.info("The model runs without CUDA graphs, because each call changes its attributes.")
        self._is_disabled = True
        return None

    def _replay_bucket(self, batch: PaddedBatch, bucket: Bucket) -> Any:
        """Replay `bucket`'s graph, captured if necessary. Returns None if the model has changed."""
        if self.model not in _shared_states:
            _shared_states[self.model] = _SharedState(CaptureContext(self.model.device))
        shared, key = _shared_states[self.model], (bucket, get_field_dtypes(batch))
        shared.runners.add(self)
        if key not in self.graphs and self._update_signature():
            return None
        batch = shared.context.upload(batch)
        if key not in self.graphs:
            # Not inference tensors, which a later call outside inference mode could not write to.
            with torch.inference_mode(False), torch.no_grad():
                inputs = allocate_batch(batch, bucket, not self.buckets.is_exact)
                load_batch(inputs, batch)
                self.graphs[key] = inputs, self._capture(shared, inputs)
        inputs, graph = self.graphs[key]
        load_batch(inputs, batch)
        return graph.replay()

    def _capture(self, shared: _SharedState, inputs: PaddedBatch) -> CapturedGraph:
        """Capture `_compute(inputs)`. The first graph is compared with the eager result."""
        context, function = shared.context, partial(self._compute, inputs)
        # A graph can reuse the pool's blocks only if it is no larger than an earlier graph. A new
        # largest graph releases the others, which are captured again on their next use.
        costs = [r._estimate_memory(key[0]) for r in shared.runners for key in r.graphs]
        if self._estimate_memory(Bucket.from_batch(inputs)) > 1.1 * max(costs, default=0):
            shared.release_graphs()
        if self._is_verified:
            # Try without a warm-up first, because a warm-up doubles the peak memory. cuDNN's
            # benchmark mode requires one: it cannot time algorithms during a capture.
            if not torch.backends.cudnn.benchmark:
                with suppress(RuntimeError):
                    return context.capture(function)
            shared.release_graphs()

        self.model.verify_backend_once(inputs, self.training)
        with preserve_random_state(context.device):
            expected = tree_map_only(torch.Tensor, torch.clone, context.warm_up(function))
        graph = context.capture(function)
        with preserve_random_state(context.device):
            check_errors(self._compare(graph.replay(), expected))
        self._is_verified = True
        return graph

    def _estimate_memory(self, bucket: Bucket) -> int:
        return bucket.pixel_count * (_TRAINING_MEMORY_FACTOR if self.training else 1)
