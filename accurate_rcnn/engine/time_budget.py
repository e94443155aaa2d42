"""Fits the rate schedule and the validations to `SOLVER.MAX_MINUTES`."""

import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..data.catalog import load_split
from ..inference.tiles import count_passes
from .calibration import COMPARISON_SECONDS, RANGE_IMAGE_COUNT
from .validation import LOSS_IMAGE_COUNT

_TIMED_STEP_COUNT = 20
# Without TEST.EVAL_PERIOD, at most this many validations are spread over the schedule.
_VALIDATION_COUNT = 6
# These are fractions of the budget.
_MAX_WARMUP_FRACTION = 0.1
_MAX_VALIDATION_FRACTION = 0.25  # for all validations but the last
_MAX_ESTIMATED_VALIDATION_FRACTION = 0.7
_MAX_CALIBRATION_FRACTION = 0.1
_INFERENCE_COST = 0.4  # of an image, relative to training on it
_REPORT_SECONDS = 4


class TimeBudget:
    """Moves through the config's schedule as fast as is necessary to complete it in time.

    Each step divides the rest of the schedule by the number of steps that still fit at the recent
    speed, so a change of speed changes only the slope of the rate. `SOLVER.MAX_ITER` stays a limit.

    Attributes:
        start_time: the `time.monotonic()` at which this process's job began.
        position: the step of the config's schedule whose rate the next step uses.
        remaining_step_count: an estimate, which is 0 when the schedule is complete.
        is_validation_due: whether to validate now, before the schedule is complete.
    """

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg, self.seconds = cfg, 60 * cfg.SOLVER.MAX_MINUTES
        self.start_time, self.position = time.monotonic(), 0.0
        self.remaining_step_count: float = cfg.SOLVER.MAX_ITER
        self.is_validation_due = False
        self._previous_seconds = self._elapsed_seconds = 0.0  # of earlier jobs, and of all
        self._step_start: float | None = None
        self._step_seconds: deque[float] = deque(maxlen=_TIMED_STEP_COUNT)
        self._validation_seconds: list[float] = []
        self._max_step_seconds = self._step_seconds_at_validation = 0.0
        self._validation_image_count = _count_validation_images(cfg)

    @property
    def remaining_seconds(self) -> float:
        return self.seconds - self._elapsed_seconds

    def start_step(self) -> None:
        """Call this after a step's hooks. A job's first step is slow, and is thus never timed."""
        self._step_start = self._update_elapsed_seconds()

    def end_step(self, step_count: int) -> None:
        """Advance the schedule after `step_count` steps in all."""
        now, solver = self._update_elapsed_seconds(), self.cfg.SOLVER
        if self._step_start is not None:
            self._step_seconds.append(now - self._step_start)
        step_seconds, previous_position = self._get_step_seconds(), self.position
        if len(self._step_seconds) == _TIMED_STEP_COUNT:
            self._max_step_seconds = max(self._max_step_seconds, step_seconds)
        available_seconds = self.remaining_seconds - self._estimate_final_seconds()
        count = min(solver.MAX_ITER - step_count, available_seconds / step_seconds)
        self.remaining_step_count = count if count >= 1 else 0
        if not self.remaining_step_count:
            return
        if self.position + 1 <= solver.WARMUP_ITERS < solver.MAX_ITER:
            # The warm-up is a number of steps, however many the budget allows after it.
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
        start = self._update_elapsed_seconds()
        yield
        self._validation_seconds.append(self._update_elapsed_seconds() - start)
        self._step_seconds_at_validation = self._get_step_seconds() if self._step_seconds else 0
        self.is_validation_due = False

    def can_calibrate(self, is_scored_again: bool) -> bool:
        """Return whether the time that is left after training allows int8 calibration.

        Args:
            is_scored_again: whether the best model is not the last, and needs a validation.
        """
        self._update_elapsed_seconds()
        scoring_seconds = is_scored_again * self._estimate_validation_seconds()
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
            # A longer schedule raises the rate again, as it does without a budget.
            progress = max(self._elapsed_seconds / self.seconds, step_count / max_iter)
            self.position = min(progress, state["progress"]) * max_iter
        else:
            self.position = state["progress"] * max_iter
            self.remaining_step_count = 0 if state["is_complete"] else max_iter - step_count

    def _update_elapsed_seconds(self) -> float:
        local_seconds = self._previous_seconds + time.monotonic() - self.start_time
        # The main process's time, so that all ranks decide alike.
        self._elapsed_seconds = comm.all_gather(local_seconds)[0]
        return self._elapsed_seconds

    def _get_step_seconds(self) -> float:
        """The median ignores the steps that compile a kernel or capture a graph."""
        return max(statistics.median_low(self._step_seconds or [0]), 1e-6)

    def _estimate_inference_seconds(self, image_count: int) -> float:
        """From the slowest phase of training, since no cache has these images yet."""
        step_seconds = max(self._max_step_seconds, self._get_step_seconds())
        return _INFERENCE_COST * step_seconds * image_count / self.cfg.SOLVER.IMS_PER_BATCH

    def _estimate_validation_seconds(self) -> float:
        if self._validation_seconds:
            # What changes the speed of steps, such as a cache or other load, also changes this.
            then, now = self._step_seconds_at_validation, self._get_step_seconds()
            return self._validation_seconds[-1] * (now / then if then else 1)
        seconds = self._estimate_inference_seconds(self._validation_image_count)
        return min(seconds, _MAX_ESTIMATED_VALIDATION_FRACTION * self.seconds)

    def _estimate_calibration_seconds(self) -> float:
        seconds = self._estimate_inference_seconds(RANGE_IMAGE_COUNT * comm.get_world_size())
        return seconds + COMPARISON_SECONDS

    def _estimate_final_seconds(self) -> float:
        """After an earlier validation, the best model may be another one, which is scored again."""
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
        # The first one adds a second at the end. The schedule's rest needs time after it.
        has_time = 3 * seconds < available_seconds
        total_seconds = sum(self._validation_seconds) + seconds
        return has_time and total_seconds <= _MAX_VALIDATION_FRACTION * self.seconds


def _count_validation_images(cfg: CfgNode) -> int:
    """Return the number of images and tiles that one validation runs the model on."""
    records = [record for name in cfg.DATASETS.TEST for record in load_split(name).records]
    tile_size = cfg.INPUT.TILE_SIZE
    counts = (count_passes(x["height"], x["width"], tile_size) if tile_size else 1 for x in records)
    return sum(counts) + min(len(records), LOSS_IMAGE_COUNT)
