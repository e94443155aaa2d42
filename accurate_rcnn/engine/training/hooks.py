"""What `Trainer` does between steps: signals, the schedule, checkpoints, validation."""

from contextlib import nullcontext

import torch
from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from fvcore.nn.precise_bn import get_bn_modules

from ...utils.log import logger
from .step import unwrap_model
from .validation import compute_validation_loss

_SIGNAL_CHECK_PERIOD = 5


class StopEarly(BaseException):
    """Not an Exception, which Detectron2's loop would log as a failure."""


class SignalCheck(HookBase):
    """Raises `Interrupted` on every rank before a step, if one has had Ctrl-C or SIGTERM."""

    def before_step(self) -> None:
        # On several GPUs the check makes the hosts wait for each other, and steps are short.
        if self.trainer.cfg.MODEL.DEVICE == "cpu" or self.trainer.iter % _SIGNAL_CHECK_PERIOD == 0:
            self.trainer.interrupts.check()


class RateSchedule(HookBase):
    """Unlike `hooks.LRScheduler` it has no state, so a resumed run follows its own config."""

    def after_step(self) -> None:
        trainer = self.trainer
        rate = trainer.optimizer.param_groups[0]["lr"]
        trainer.storage.put_scalar("lr", rate, smoothing_hint=False)
        if trainer.completed_step_count >= trainer.max_iter:
            return
        if trainer.budget:
            trainer.update_rates()
        else:
            trainer.scheduler.step()


class PeriodicSave(HookBase):
    """Also saves before each validation, so that a failure there costs no training."""

    def after_step(self) -> None:
        trainer = self.trainer
        is_periodic = trainer.completed_step_count % trainer.cfg.SOLVER.CHECKPOINT_PERIOD == 0
        if is_periodic or trainer.is_validation_due():
            trainer.save_resumable(trainer.directory.get_periodic_path(trainer.iter))


class Validation(HookBase):
    """Scores `DATASETS.TEST`, saves the best model, and stops a run that no longer improves."""

    def before_train(self) -> None:
        self.after_step()  # a resumed run may have been stopped in a validation

    def after_step(self) -> None:
        trainer = self.trainer
        if not trainer.is_validation_due():
            return
        timer = trainer.budget.time_validation() if trainer.budget else nullcontext()
        with timer, trainer.average.apply():
            self._validate()

    def _validate(self) -> None:
        trainer = self.trainer
        trainer.storage.iter = trainer.completed_step_count - 1
        if comm.get_world_size() > 1:
            # Every rank must score the model that is saved, and each has its own batch statistics.
            for norm in get_bn_modules(trainer.model):
                for statistic in norm.buffers():
                    torch.distributed.broadcast(statistic, 0)
        with trainer.interrupts.raise_immediately():
            trainer.results, trainer.evaluations = trainer.evaluate(trainer.cfg, trainer.model)
            loss = compute_validation_loss(
                trainer.cfg, unwrap_model(trainer.model), trainer.test_splits[0]
            )
        scalars = flatten_results_dict(trainer.results) | {"validation_loss": loss}
        # NaN is not JSON, and marks a score without ground truth.
        scalars = {name: value for name, value in scalars.items() if value == value}
        trainer.storage.put_scalars(**scalars, smoothing_hint=False)
        scores = trainer.evaluations[0].scores["bbox"] if trainer.evaluations else None
        if (scores := comm.all_gather(scores)[0]) is not None:
            self._update_best(scores, loss)

    def _update_best(self, scores: dict[str, float], loss: float) -> None:
        trainer = self.trainer
        best, step = trainer.best, trainer.completed_step_count
        # A resumed run repeats the validation that it was stopped in, or after.
        is_best = best.last_validated < step and best.update(scores["AP"], step)
        best.last_validated = step
        if is_best:
            trainer.checkpointer.save(trainer.directory.best.stem, **trainer.get_score_fields())
        logger.info(
            f"step {step}: validation AP {scores['AP']:.1f}, AP50 {scores['AP50']:.1f}, "
            f"loss {loss:.3f}{' (best)' * is_best}"
        )
        patience = trainer.cfg.SOLVER.EARLY_STOP_PATIENCE
        if 0 < patience <= best.validations_since and step < trainer.max_iter:
            raise StopEarly
