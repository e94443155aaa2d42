"""Runs a function of a model as a graph for each bucket, and knows when it must not."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils._pytree import tree_map_only

from ..log import logger
from ..modeling import AccurateRCNN
from ..modeling.comparison import check_errors
from ..modeling.verification import preserve_random_state
from ..structures import PaddedBatch
from .buckets import Bucket, BucketList, allocate_batch, describe_fields, load_batch
from .cuda import CaptureContext, CapturedGraph
from .eligibility import compute_signature, find_obstacle, get_tensors, needs_exact_shapes

# A batch that fits none of the buckets then gets no graph. Validation has what training leaves.
_MAX_GRAPH_COUNT, _MAX_TRAINING_GRAPH_COUNT = 16, 12
_EXACT_GRAPH_COUNT_FACTOR = 4  # without margins, each shape needs a graph of its own
_TRAINING_MEMORY_FACTOR = 4  # about how much more memory a pixel takes than in inference


@dataclass
class _SharedState:
    context: CaptureContext
    runners: WeakSet["GraphRunner"] = field(default_factory=WeakSet)

    def release_graphs(self) -> None:
        for runner in self.runners:
            runner.graphs.clear()


_shared_states: WeakKeyDictionary[AccurateRCNN, _SharedState] = WeakKeyDictionary()


def has_graph_backend(model: Any) -> bool:
    """Return whether `model` runs on the triton backend on a GPU."""
    is_on_gpu = isinstance(model, AccurateRCNN) and model.device.type == "cuda"
    return is_on_gpu and model.backend.name == "triton"


class GraphRunner:
    """A subclass gives the function to capture, and how to compare two of its results."""

    training: bool

    def __init__(self, model: Any) -> None:
        self.model = model
        self.graphs: dict[tuple[Bucket, Any], tuple[PaddedBatch, CapturedGraph]] = {}
        self._signature: list[Any] | None = None
        self._is_eligible = self._is_verified = False
        self.buckets = self._create_buckets()

    def _create_buckets(self) -> BucketList:
        shared, is_exact = _shared_states.get(self.model), needs_exact_shapes(self.model)
        others = [runner for runner in shared.runners if runner is not self] if shared else []
        used_count = sum(len(runner.buckets.buckets) for runner in others)
        factor = _EXACT_GRAPH_COUNT_FACTOR if is_exact else 1
        if self.training:
            return BucketList(factor * _MAX_TRAINING_GRAPH_COUNT, is_exact)
        return BucketList(max(factor * _MAX_GRAPH_COUNT - used_count, 1), is_exact)

    def _compute(self, batch: PaddedBatch) -> Any:
        raise NotImplementedError

    def _compare(self, actual: Any, expected: Any) -> dict[str, float]:
        raise NotImplementedError

    def is_usable(self) -> bool:
        """Return whether the model, as last seen, can run as a graph."""
        if not has_graph_backend(self.model):
            return False
        if not self._is_eligible:
            self._update_signature()
        return self._is_eligible

    def _update_signature(self) -> bool:
        """Return whether the model has changed, in which case its graphs are dropped."""
        if (signature := compute_signature(self.model)) == self._signature:
            return False
        self.graphs.clear()
        # A graph that is about to prove stale must not read freed memory.
        self._signature, self._tensors = signature, get_tensors(self.model)
        obstacle = find_obstacle(self.model)
        self._is_eligible = obstacle is None
        if self._is_eligible and self.buckets.is_exact != needs_exact_shapes(self.model):
            self.buckets = self._create_buckets()
        if obstacle:
            logger.info(f"The model runs without CUDA graphs, because {obstacle}.")
        return True

    def _replay(self, batch: PaddedBatch) -> Any:
        """Return `_compute(batch)`, valid until the next replay, or None if there is no graph."""
        while self.is_usable():
            if (bucket := self.buckets.select(Bucket.measure(batch))) is None:
                return None
            try:
                outputs = self._replay_bucket(batch, bucket)
            except Exception as error:  # Triton, cuDNN and a capture raise many types
                self.graphs.clear()
                self.model.backend_selector.fall_back(error)
                return None
            # After the launch, so that the GPU does not wait for this check.
            if outputs is not None and not self._update_signature():
                return outputs
        return None

    def _replay_bucket(self, batch: PaddedBatch, bucket: Bucket) -> Any:
        if self.model not in _shared_states:
            _shared_states[self.model] = _SharedState(CaptureContext(self.model.device))
        shared, key = _shared_states[self.model], (bucket, describe_fields(batch))
        shared.runners.add(self)
        if key not in self.graphs and self._update_signature():
            return None
        batch = shared.context.upload(batch)
        if key not in self.graphs:
            # Ordinary tensors, which a call outside of inference mode may overwrite too.
            with torch.inference_mode(False), torch.no_grad():
                inputs = allocate_batch(batch, bucket, not self.buckets.is_exact)
                load_batch(inputs, batch)
                self.graphs[key] = inputs, self._capture(shared, inputs)
        inputs, graph = self.graphs[key]
        load_batch(inputs, batch)
        return graph.replay()

    def _capture(self, shared: _SharedState, inputs: PaddedBatch) -> CapturedGraph:
        context, function = shared.context, partial(self._compute, inputs)
        # A graph reuses a larger one's memory, but not a smaller one's. So the largest goes first,
        # and the others are captured again.
        costs = [r._estimate_memory(key[0]) for r in shared.runners for key in r.graphs]
        if self._estimate_memory(Bucket.measure(inputs)) > 1.1 * max(costs, default=0):
            shared.release_graphs()
        if self._is_verified:
            # A warm-up needs as much memory again outside of the pool, so it is the second choice.
            if not torch.backends.cudnn.benchmark:  # which cannot time algorithms in a capture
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
