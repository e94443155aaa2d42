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


class _PendingMicrobatch(NamedTuple):
    loss_names: list[str]
    statistic_names: list[str]
    values: HostCopy
    file_names: list[str]


class _Microbatch(NamedTuple):
    losses: dict[str, float]
    statistics: dict[str, float]
    file_names: list[str]


class StepLog:
    """Every rank must make the same calls, because a read gathers from all of them."""

    def __init__(self) -> None:
        self._pending: list[_PendingMicrobatch] = []
        self._steps: deque[tuple[int, float, list[_PendingMicrobatch]]] = deque()
        self._step_count = 0

    def add_microbatch(self, outputs: TrainingOutputs, file_names: list[str]) -> None:
        """Record one of the `SOLVER.ACCUMULATE_STEPS` microbatches of the current step."""
        losses, statistics = outputs
        values = torch.stack([x.detach().float() for x in (*losses.values(), *statistics.values())])
        self._pending.append(
            _PendingMicrobatch([*losses], [*statistics], HostCopy(values), file_names)
        )

    def end_step(self, iteration: int, data_time: float) -> None:
        self._steps.append((iteration, data_time, self._pending))
        self._pending, self._step_count = [], self._step_count + 1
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
            iteration, data_time, pending = self._steps.popleft()
            steps.append((iteration, data_time, list(map(_read_microbatch, pending))))
        for ranks in zip(*comm.all_gather(steps)):
            microbatches = [x for *_, rank_microbatches in ranks for x in rank_microbatches]
            _check_losses(ranks[0][0], microbatches)
            if comm.is_main_process():
                _store_means(microbatches, max(data_time for _, data_time, _ in ranks))


def _read_microbatch(pending: _PendingMicrobatch) -> _Microbatch:
    values = pending.values.wait().tolist()
    statistics = dict(zip(pending.statistic_names, values[len(pending.loss_names) :]))
    return _Microbatch(dict(zip(pending.loss_names, values)), statistics, pending.file_names)


def _check_losses(iteration: int, microbatches: list[_Microbatch]) -> None:
    for losses, _, file_names in microbatches:
        if names := [name for name, value in losses.items() if not math.isfinite(value)]:
            reason = f"{', '.join(names)} is not finite."
            raise build_divergence_error(f"at step {iteration + 1}", reason, file_names)


def _store_means(microbatches: list[_Microbatch], data_time: float) -> None:
    samples = defaultdict(list)
    for losses, statistics, _ in microbatches:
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
