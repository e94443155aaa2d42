"""Each step's losses and statistics, read some steps late so that the device is never idle."""

import math
from collections import defaultdict, deque
from statistics import fmean
from typing import NamedTuple

import torch
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage

from ...errors import UserError
from ...structures.padded import TrainingOutputs
from ...utils.transfer import HostCopy

_READ_PERIOD = 10
_UNREAD_STEP_COUNT = 2  # the work that stays queued on the device during a read


class _PendingPart(NamedTuple):
    loss_names: list[str]
    statistic_names: list[str]
    values: HostCopy
    file_names: list[str]


class _Part(NamedTuple):
    losses: dict[str, float]
    statistics: dict[str, float]
    file_names: list[str]


class StepLog:
    """Every rank must make the same calls, because a read gathers from all of them."""

    def __init__(self) -> None:
        self._parts: list[_PendingPart] = []
        self._steps: deque[tuple[int, float, list[_PendingPart]]] = deque()
        self._step_count = 0

    def add_part(self, outputs: TrainingOutputs, file_names: list[str]) -> None:
        """Record one of the `SOLVER.ACCUMULATE_STEPS` parts of the current step."""
        losses, statistics = outputs
        values = torch.stack([x.detach().float() for x in (*losses.values(), *statistics.values())])
        self._parts.append(_PendingPart([*losses], [*statistics], HostCopy(values), file_names))

    def end_step(self, iteration: int, data_time: float) -> None:
        self._steps.append((iteration, data_time, self._parts))
        self._parts, self._step_count = [], self._step_count + 1
        if self._step_count == 1:  # so that hooks find the losses' names
            self.flush()
        elif self._step_count % _READ_PERIOD == 0:
            self.flush(_UNREAD_STEP_COUNT)

    def flush(self, unread_count: int = 0) -> None:
        """Move all but the last `unread_count` steps into Detectron2's event storage.

        Raises UserError if a loss is not finite.
        """
        steps = []
        while len(self._steps) > unread_count:
            iteration, data_time, parts = self._steps.popleft()
            steps.append((iteration, data_time, list(map(_read_part, parts))))
        for ranks in zip(*comm.all_gather(steps)):
            all_parts = [part for *_, parts in ranks for part in parts]
            _check_losses(ranks[0][0], all_parts)
            if comm.is_main_process():
                _store_means(all_parts, max(data_time for _, data_time, _ in ranks))


def _read_part(part: _PendingPart) -> _Part:
    values = part.values.wait().tolist()
    statistics = dict(zip(part.statistic_names, values[len(part.loss_names) :]))
    return _Part(dict(zip(part.loss_names, values)), statistics, part.file_names)


def _check_losses(iteration: int, parts: list[_Part]) -> None:
    for losses, _, file_names in parts:
        if names := [name for name, value in losses.items() if not math.isfinite(value)]:
            reason = f"{', '.join(names)} is not finite."
            raise build_divergence_error(f"at step {iteration + 1}", reason, file_names)


def _store_means(parts: list[_Part], data_time: float) -> None:
    samples = defaultdict(list)
    for losses, statistics, _ in parts:
        for name, value in (losses | statistics | {"total_loss": sum(losses.values())}).items():
            samples[name].append(value)
    means = {name: fmean(values) for name, values in samples.items()}
    get_event_storage().put_scalars(data_time=data_time, **means)


def build_divergence_error(when: str, reason: str, file_names: list[str]) -> UserError:
    images = ", ".join(file_names)
    return UserError(
        f"Training diverged {when}: {reason} "
        + (f"The batch held {images}. Check the labels of these images. " if images else "")
        + "Lower SOLVER.BASE_LR or lengthen SOLVER.WARMUP_ITERS, and run again "
        "(with --resume if there is a checkpoint)."
    )
