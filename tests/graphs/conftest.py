import pytest
import torch
from helpers import DEVICES
from recorder import HOST_OPERATORS
from torch.utils._python_dispatch import TorchDispatchMode

from accurate_rcnn.backends import Backend, load_backend, selection
from accurate_rcnn.runtime.graphs import runner


def list_tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for member in value for tensor in list_tensors(member)]
    return [value] if isinstance(value, torch.Tensor) else []


def freeze_argument(value):
    """Keep a tensor's memory and layout, without its autograd state."""
    if isinstance(value, list | tuple):
        return list(map(freeze_argument, value))
    return value.data if isinstance(value, torch.Tensor) else value


class EmulatedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays operators on fixed memory, with fixed Python constants."""

    def __init__(self, function):
        super().__init__()
        self.calls = []
        with torch.random.fork_rng([]), self:  # a capture draws no random numbers
            self.outputs = function()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in HOST_OPERATORS:
            raise RuntimeError(f"{operator} is not permitted when stream is capturing")
        kwargs = kwargs or {}
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        result = operator(*args, **kwargs)
        buffers = [] if operator._schema.is_mutable else freeze_argument(list_tensors(result))
        self.calls.append((operator, freeze_argument(args), kwargs, buffers))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, buffers in self.calls:
            for buffer, value in zip(buffers, list_tensors(operator(*args, **kwargs))):
                buffer.copy_(value)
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


class EmulatedBackend(Backend):
    """Its shapes are static, as Triton's are. The cpu backend's depend on values."""

    name = "emulated"


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """A GPU, or a CPU on which everything but CUDA's own calls runs as on a GPU."""
    if request.param == "cpu":
        backends = dict.fromkeys(["cpu", "winograd"], EmulatedBackend())
        monkeypatch.setattr(selection, "load_backend", lambda x: backends.get(x) or load_backend(x))
        monkeypatch.setattr(runner, "CaptureContext", EmulatedContext)
        for module in ("runtime.graphs.runner", "engine.testing.graphed_evaluation"):
            monkeypatch.setattr(f"accurate_rcnn.{module}.has_graph_backend", has_graph_backend)
    return request.param


def has_graph_backend(model):
    return model.backend.name != "torch"
