import pytest
import torch
from helpers import DEVICES
from torch.utils._pytree import tree_leaves

from accurate_rcnn import UserError
from accurate_rcnn.graphs import runner


class EmulatedGraph:
    """Like a CUDA graph, it reads the captured inputs and overwrites the same outputs."""

    def __init__(self, function):
        self.function, self.outputs = function, None

    def replay(self):
        try:
            outputs = self.function()
        except UserError:  # the model no longer supports a margin, and a real replay is stale
            return self.outputs
        self.outputs = self.outputs or outputs
        for destination, source in zip(tree_leaves(self.outputs), tree_leaves(outputs)):
            # The shapes differ once the model has changed, when a real replay would be stale too.
            if isinstance(source, torch.Tensor) and source.shape == destination.shape:
                destination.data.copy_(source)
        return self.outputs


class EmulatedContext:
    def __init__(self, device):
        self.device = device

    def upload(self, batch):
        return batch

    def warm_up(self, function):
        return function()

    def capture(self, function):
        return EmulatedGraph(function)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """A GPU, or a CPU on which everything but CUDA's own calls runs as on a GPU."""
    if request.param == "cpu":
        monkeypatch.setattr(runner, "CaptureContext", EmulatedContext)
        for module in ("graphs.runner", "engine.graphed_evaluation"):
            monkeypatch.setattr(f"accurate_rcnn.{module}.has_graph_backend", has_graph_backend)
    return request.param


def has_graph_backend(model):
    return model.backend.name != "torch"
