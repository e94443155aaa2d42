"""The calls to CUDA: streams, capture, and the memory pool that a model's graphs share."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch

from ...structures.padded import PaddedBatch


class CapturedGraph:
    """`replay` runs the captured kernels again, which rewrites `outputs`."""

    def __init__(self, graph: torch.cuda.CUDAGraph, outputs: Any) -> None:
        self.graph, self.outputs = graph, outputs

    def replay(self) -> Any:
        self.graph.replay()
        return self.outputs


class CaptureContext:
    """One model's streams and pool. A graph's outputs are valid until any graph in it replays."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._capture_stream, self._copy_stream = (torch.cuda.Stream(device) for _ in range(2))
        self._graphs: WeakSet[CapturedGraph] = WeakSet()

    def upload(self, batch: PaddedBatch) -> PaddedBatch:
        """Copy `batch` to the device while the device still works on the previous one."""
        if batch.images.is_cuda:
            return batch.to(self.device)
        with torch.cuda.stream(self._copy_stream):
            batch = batch.to(self.device)
        stream = torch.cuda.current_stream(self.device)
        stream.wait_stream(self._copy_stream)
        for field in batch:
            if field is not None:
                field.record_stream(stream)
        return batch

    def warm_up(self, function: Callable[[], Any]) -> Any:
        """Run `function` on the capture stream, so that cuDNN and cuBLAS allocate their state."""
        torch.cuda.empty_cache()
        with self._use_capture_stream():
            return function()

    def capture(self, function: Callable[[], Any]) -> CapturedGraph:
        """Record the kernels of `function` without running them."""
        pool = next((captured.graph.pool() for captured in self._graphs), None)
        pool, graph = pool or torch.cuda.graph_pool_handle(), torch.cuda.CUDAGraph()
        with self._use_capture_stream(), _disable_garbage_collector():
            torch.cuda.empty_cache()  # the pool cannot use the allocator's cached memory
            # thread_local lets the loader's pinning thread and NCCL's watchdog run meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = function()
            except BaseException:
                self._abort_capture(graph, pool)
                raise
            graph.capture_end()
        captured = CapturedGraph(graph, outputs)
        self._graphs.add(captured)
        return captured

    def _abort_capture(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        """`capture_end` raises for an invalid capture, before it resets torch's own state."""
        with suppress(RuntimeError):
            graph.capture_end()
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._capture_stream.device_index, pool)
        # The random generator leaves capture mode only when a capture completes.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            torch.zeros((), device=self.device)

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._capture_stream):
            yield
        torch.cuda.synchronize(self.device)


@contextmanager
def _disable_garbage_collector() -> Iterator[None]:
    """Destroying another graph during a capture would invalidate that capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
