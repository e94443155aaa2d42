"""Scales the learning rate schedule and the number of validations to `SOLVER.MAX_MINUTES`."""

import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ...data.records import Split
from ...inference.tiles import count_passes
from ..calibration import COMPARISON_SECONDS, RANGE_IMAGE_COUNT
from .validation import LOSS_IMAGE_COUNT

# The step time is the median of this many recent steps.
_TIMED_STEP_COUNT = 20
# Without TEST.EVAL_PERIOD, at most this many validations are spread over the schedule.
_VALIDATION_COUNT = 6
# Upper bounds, as fractions of the budget.
_MAX_WARMUP_FRACTION = 0.1
_MAX_VALIDATION_FRACTION = 0.25  # for all intermediate validations together
_MAX_ESTIMATED_VALIDATION_FRACTION = 0.7  # reserved for a validation that has not been timed
_MAX_CALIBRATION_FRACTION = 0.1
_INFERENCE_COST = 0.4  # the time to detect in an image, relative to the time to train on it
_REPORT_SECONDS = 4


class TimeBudget:
    """Advances through the config's learning rate schedule so that it ends within the time limit.

    Each step advances `position` by the remaining schedule divided by the number of steps that fit
    into the remaining time. The rate thus stays continuous if the speed changes. The run never
    exceeds `SOLVER.MAX_ITER` steps.

    Attributes:
        start_time: the `time.monotonic()` at which this process's command began.
        position: the step of the config's schedule whose rate the next step uses.
        remaining_step_count: an estimate, which is 0 when the schedule is complete.
        is_validation_due: whether an intermediate validation should run now.
    """

    def __init__(self, cfg: CfgNode, test_splits: Sequence[Split]) -> None:
        self.cfg, self.seconds = cfg, 60 * cfg.SOLVER.MAX_MINUTES
        self.start_time, self.position = time.monotonic(), 0.0
        self.remaining_step_count: float = cfg.SOLVER.MAX_ITER
        self.is_validation_due = False
        # The time spent before the run was resumed, and in total.
        self._previous_seconds = self._elapsed_seconds = 0.0
        self._step_start: float | None = None
        self._step_seconds: deque[float] = deque(maxlen=_TIMED_STEP_COUNT)
        self._validation_seconds: list[float] = []
        self._max_step_seconds = self._step_seconds_at_validation = 0.0
        self._validation_image_count = _count_validation_images(test_splits, cfg.INPUT.TILE_SIZE)

    @property
    def remaining_seconds(self) -> float:
        return self.seconds - self._elapsed_seconds

    def start_step(self) -> None:
        """Start timing the next step. Call it after a step's hooks, to skip the slow first step."""
        self._step_start = self._update_elapsed_seconds()

    def end_step(self, step_count: int) -> None:
        """Advance `position`, given the number of completed steps `step_count`."""
        now, solver = self._update_elapsed_seconds(), self.cfg.SOLVER
        if self._step_start is not None:
            self._step_seconds.append(now - self._step_start)
        step_seconds, previous_position = self._get_step_seconds(), self.position
        if len(self._step_seconds) == _TIMED_STEP_COUNT:
            self._max_step_seconds = max(self._max_step_seconds, step_seconds)
        available_seconds = self.remaining_seconds - self._estimate_reserved_seconds()
        count = min(solver.MAX_ITER - step_count, available_seconds / step_seconds)
        self.remaining_step_count = count if count >= 1 else 0
        if not self.remaining_step_count:
            return
        if self.position + 1 <= solver.WARMUP_ITERS < solver.MAX_ITER:
            # The warm-up keeps its step count, unless that exceeds `_MAX_WARMUP_FRACTION`.
            fraction = step_seconds / (_MAX_WARMUP_FRACTION * self.seconds)
            increment = max(solver.WARMUP_ITERS * fraction, 1)
            self.position = min(self.position + increment, solver.WARMUP_ITERS)
        else:
            self.position += (solver.MAX_ITER - self.position) / (count + 1)
        if period := self.cfg.TEST.EVAL_PERIOD:
            is_scheduled = step_count % period == 0
        else:
            period = solver.MAX_ITER / _VALIDATION_COUNT
            is_scheduled = self.position // period > previous_position // period
        self.is_validation_due = is_scheduled and self._can_validate(available_seconds)

    @contextmanager
    def time_validation(self) -> Iterator[None]:
        """Record the duration of the block as that of a validation."""
        start = self._update_elapsed_seconds()
        yield
        self._validation_seconds.append(self._update_elapsed_seconds() - start)
        self._step_seconds_at_validation = self._get_step_seconds() if self._step_seconds else 0
        self.is_validation_due = False

    def can_calibrate(self, needs_rescoring: bool) -> bool:
        """Return whether the time that is left after training allows int8 calibration.

        Args:
            needs_rescoring: whether the best checkpoint is an earlier one, which must be rescored.
        """
        self._update_elapsed_seconds()
        scoring_seconds = needs_rescoring * self._estimate_validation_seconds()
        return self.remaining_seconds >= self._estimate_calibration_seconds() + scoring_seconds

    def state_dict(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "elapsed_seconds": self._elapsed_seconds,
            "progress": self.position / self.cfg.SOLVER.MAX_ITER,
            "max_iter": self.cfg.SOLVER.MAX_ITER,
            "is_complete": not self.remaining_step_count,
            "validation_seconds": list(self._validation_seconds),
        }

    def load_state_dict(self, state: dict[str, Any] | None, step_count: int) -> None:
        """Continue after `step_count` steps. `state` is None if those had no budget."""
        max_iter = self.cfg.SOLVER.MAX_ITER
        if state is None:
            self.position = min(step_count, max_iter - 1)
            return
        self._previous_seconds = self._elapsed_seconds = state["elapsed_seconds"]
        self._validation_seconds = list(state["validation_seconds"])
        if self.seconds > state["seconds"] or step_count == state["max_iter"] < max_iter:
            # An extended run moves back in the schedule, to the spent fraction of its new limit.
            progress = max(self._elapsed_seconds / self.seconds, step_count / max_iter)
            self.position = min(progress, state["progress"]) * max_iter
        else:
            self.position = state["progress"] * max_iter
            self.remaining_step_count = 0 if state["is_complete"] else max_iter - step_count

    def _update_elapsed_seconds(self) -> float:
        local_seconds = self._previous_seconds + time.monotonic() - self.start_time
        # All ranks use rank 0's clock, so that they stop and validate at the same step.
        self._elapsed_seconds = comm.all_gather(local_seconds)[0]
        return self._elapsed_seconds

    def _get_step_seconds(self) -> float:
        """The median ignores the steps that compile a kernel or capture a graph."""
        return max(statistics.median_low(self._step_seconds or [0]), 1e-6)

    def _estimate_inference_seconds(self, image_count: int) -> float:
        """Use the slowest step time, since these images are not in the feature cache yet."""
        step_seconds = max(self._max_step_seconds, self._get_step_seconds())
        return _INFERENCE_COST * step_seconds * image_count / self.cfg.SOLVER.IMS_PER_BATCH

    def _estimate_validation_seconds(self) -> float:
        if self._validation_seconds:
            # Scale the last duration by the change in step time, from caching or system load.
            previous, current = self._step_seconds_at_validation, self._get_step_seconds()
            return self._validation_seconds[-1] * (current / previous if previous else 1)
        seconds = self._estimate_inference_seconds(self._validation_image_count)
        return min(seconds, _MAX_ESTIMATED_VALIDATION_FRACTION * self.seconds)

    def _estimate_calibration_seconds(self) -> float:
        seconds = self._estimate_inference_seconds(RANGE_IMAGE_COUNT * comm.get_world_size())
        return seconds + COMPARISON_SECONDS

    def _estimate_reserved_seconds(self) -> float:
        """Return the time for the final validation, int8 calibration and the report."""
        # An intermediate validation may require rescoring the best checkpoint.
        validation_count = 2 if self._validation_seconds else 1
        calibration_seconds = self._estimate_calibration_seconds()
        can_calibrate = calibration_seconds <= _MAX_CALIBRATION_FRACTION * self.seconds
        return (
            validation_count * self._estimate_validation_seconds()
            + calibration_seconds * can_calibrate
            + _REPORT_SECONDS
        )

    def _can_validate(self, available_seconds: float) -> bool:
        seconds = self._estimate_validation_seconds()
        # Allow for this validation, for rescoring the best checkpoint, and for further training.
        has_time = 3 * seconds < available_seconds
        total_seconds = sum(self._validation_seconds) + seconds
        return has_time and total_seconds <= _MAX_VALIDATION_FRACTION * self.seconds


def _count_validation_images(splits: Sequence[Split], tile_size: int) -> int:
    """Return the number of images and tiles that one validation runs the model on."""
    records = [record for split in splits for record in split.records]
    counts = (count_passes(x["height"], x["width"], tile_size) if tile_size else 1 for x in records)
    return sum(counts) + min(len(records), LOSS_IMAGE_COUNT)
