"""An exponential moving average of the weights that training changes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from fvcore.nn.precise_bn import get_bn_modules
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

# After n steps the decay is at most n / (n + this), so that early weights decay quickly.
_WARMUP_STEP_COUNT = 9


class WeightAverage:
    """Unlike `AveragedModel` it copies no frozen tensor, and reads no value back from the device.

    Args:
        decay: `SOLVER.EMA_DECAY`. With 0 it holds nothing, and leaves `model` as it is.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = model, decay
        self._weights: dict[str, Tensor] = {}
        self._averages: list[Tensor] = []

    def update(self, step_count: int) -> None:
        """Add the model's weights after `step_count` steps. The first call starts the average."""
        if not self._averages:
            self._start()
            return
        decay = min(self.decay, step_count / (step_count + _WARMUP_STEP_COUNT))
        get_ema_multi_avg_fn(decay)(self._averages, list(self._weights.values()), None)

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the model's weights with their averages, in place as CUDA graphs require."""
        for weight, average in zip(self._weights.values(), self._averages):
            previous = weight.clone()
            weight.copy_(average)
            average.copy_(previous)

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Give the model the averages for the duration of the block."""
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def export_raw_weights(self) -> dict[str, Tensor]:
        """Return CPU copies of the weights that a checkpoint's `model` has only as averages."""
        return {name: x.detach().to("cpu", copy=True) for name, x in self._weights.items()}

    def import_raw_weights(self, raw_weights: dict[str, Tensor]) -> None:
        """Continue from a checkpoint whose `model` has just been loaded."""
        self._start()
        # Not a partial `load_state_dict`, which resets a frozen batch norm's statistics.
        state = self.model.state_dict()
        for name in raw_weights.keys() & state.keys():
            state[name].copy_(raw_weights[name])

    def _start(self) -> None:
        if not self.decay:
            return
        statistics = {x for norm in get_bn_modules(self.model) for x in norm.buffers()}
        self._weights = {
            name: tensor
            for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers())
            if tensor.requires_grad or (tensor in statistics and tensor.is_floating_point())
        }
        self._averages = [weight.detach().clone() for weight in self._weights.values()]
