import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, hooks
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.logger import setup_logger
from fvcore.nn.precise_bn import get_bn_modules
from torch import nn

from ..checkpoint import Checkpoint, load_weights, read_checkpoint
from ..config import (
    Layer,
    Origin,
    Source,
    build_config_from_overrides,
    flatten_config,
    is_resolved,
    resolve_config,
)
from ..data.catalog import Splits, load_split, load_splits, register_datasets
from ..data.loader import TrainingBatches, as_loader_error, build_evaluation_loader
from ..data.mapper import Mapper
from ..data.splits.history import NO_HISTORY, History
from ..errors import UserError
from ..evaluation.scoring import Evaluation
from ..modeling.build import build_model, require_effective_switches
from ..runtime.capabilities import inherits_methods
from ..runtime.precision import configure_allocator
from ..utils.log import logger
from ..utils.output_directory import LOG_NAMES, claim_paths, require_writable
from . import datasets as data
from .configuration import resolve_training_config
from .interrupts import Interrupted, Interrupts, handle_stop_signals
from .optimizer import build_lr_scheduler, build_optimizer, export_moments, import_moments
from .run_directory import RunDirectory
from .testing import runner as testing
from .training.averaging import WeightAverage
from .training.checkpointer import Checkpointer, require_resumable
from .training.hooks import PeriodicSave, RateSchedule, SignalCheck, StopEarly, Validation
from .training.progress import Progress
from .training.step import Step, unwrap_model, wrap_model
from .training.time_budget import TimeBudget
from .training.validation import BestScore


class _BudgetSpent(BaseException):
    """Ends Detectron2's loop, which reads `max_iter` only at its start."""


class Trainer(DefaultTrainer):
    """`DefaultTrainer` on CPU and CUDA, with classes from the data and runs that resume exactly.

    Args:
        cfg: is not changed. `self.cfg` is a frozen copy that the data has completed.
        datasets: the config's directories by path, if the caller has read them already.
    """

    cfg: CfgNode

    def __init__(self, cfg: CfgNode, datasets: data.Datasets | None = None) -> None:
        if not logger.isEnabledFor(logging.INFO):
            setup_logger()
        self.directory = RunDirectory(cfg.OUTPUT_DIR)
        require_writable(self.directory.path)
        if comm.is_main_process():  # so that they are not read as data
            names = [x for x in (*LOG_NAMES, "inference") if not (self.directory.path / x).exists()]
            claim_paths(self.directory.path, names)
        is_registered = {*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST} <= set(DatasetCatalog)
        # Whether the run is resumed is not known until `resume_or_load`.
        self._reads_data = datasets is None and not (is_resolved(cfg) and is_registered)
        if self._reads_data:
            source, checkpoint = self.directory.find_last_checkpoint() or cfg.MODEL.WEIGHTS, None
            with suppress(UserError):  # `resume_or_load` reports it
                checkpoint = read_checkpoint(source) if source else None
            data.log_problems(datasets := data.read_config_datasets(cfg, checkpoint, False))
        if datasets is not None:
            register_datasets(cfg.DATASETS.TRAIN, cfg.DATASETS.TEST, datasets)
        seed = {"SEED": int(comm.shared_random_seed())} if cfg.SEED < 0 else {}
        layers = [Layer(Source(Origin.MACHINE, "random"), lambda _: seed, is_required=True)]
        splits = load_splits(cfg)
        cfg = resolve_training_config(cfg, splits, comm.get_world_size(), further_layers=layers)
        history = self._adopt_splits(cfg, splits)
        del splits  # the loader keeps its own copy of the training records
        seed_all_rng(cfg.SEED)
        configure_allocator()

        self.completed_step_count, self.best, self.interrupts = 0, BestScore(), Interrupts()
        self.results: dict[str, Any] = {}
        self.evaluations: list[Evaluation] = []  # of the last validation, on the main process
        self.budget = TimeBudget(cfg, self.test_splits) if cfg.SOLVER.MAX_MINUTES else None
        # `DefaultTrainer.__init__` fixes the classes of the step and the checkpointer, and its DDP
        # wrapper needs a GPU. These are its statements, with ours in their place.
        super(DefaultTrainer, self).__init__()
        model = self.build_model(cfg)
        optimizer, data_loader = self.build_optimizer(cfg, model), self.build_train_loader(cfg)
        self._trainer = Step(cfg, wrap_model(model), data_loader, optimizer)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.checkpointer = Checkpointer(self.model, cfg, history)
        self.start_iter, self.max_iter, self.cfg = 0, cfg.SOLVER.MAX_ITER, cfg
        self.register_hooks(self.build_hooks())
        if hasattr(model := unwrap_model(self.model), "backbone"):
            require_effective_switches(cfg, model)
        testing.require_augmentable(cfg, model)
        self.average = WeightAverage(model, cfg.SOLVER.EMA_DECAY)

    def _adopt_splits(self, cfg: CfgNode, splits: Splits) -> History:
        """Keep what validation and checkpoints need of `splits`, and return the model's history."""
        data.check_training_sets(cfg, splits.train)
        data.relabel_registered_splits([*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST], cfg)
        self.test_splits = splits.test
        records = (record for split in splits.train for record in split.records)
        self._image_digests = [record["digest"] for record in records if "digest" in record]
        return data.build_history(splits) if comm.is_main_process() else NO_HISTORY

    def _restore_images(self, checkpoint: Checkpoint, digests: list[str]) -> None:
        """Train on the images that the run of `checkpoint` started with, which have `digests`."""
        if self._reads_data and self._image_digests and digests != self._image_digests:
            data.log_problems(datasets := data.read_config_datasets(self.cfg, checkpoint, True))
            register_datasets(self.cfg.DATASETS.TRAIN, self.cfg.DATASETS.TEST, datasets)
            self.checkpointer.history = self._adopt_splits(self.cfg, load_splits(self.cfg))
            self.data_loader = self.build_train_loader(self.cfg)
        if missing := set(digests).difference(self._image_digests):
            logger.info(f"{len(missing):,} of the run's training images are missing or changed.")

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        model = build_model(cfg)
        logging.getLogger("detectron2").info(f"Model:\n{model}")
        return model

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
        return build_lr_scheduler(cfg, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode, mapper: Any = None) -> Any:
        """Return endless batches that resume exactly. `mapper` is by default our `Mapper`."""
        records = data.get_training_records(cfg)
        return TrainingBatches(cfg, records, mapper or Mapper(cfg, is_train=True))

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Any:
        records = load_split(dataset_name).records
        return build_evaluation_loader(cfg, records, Mapper(cfg, is_train=False))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> Any:
        """An override may return any evaluator, or a list of them."""
        return testing.build_evaluator(cfg, dataset_name)

    @classmethod
    def evaluate(
        cls, cfg: CfgNode, model: Any, with_augmentation: bool = False
    ) -> tuple[dict[str, Any], list[Evaluation]]:
        """Return `test`'s results, and on the main process an `Evaluation` for each test set."""
        if not inherits_methods(cls, Trainer, "build_evaluator", "test"):
            testing.export_ground_truth(cfg)
        is_customized = not inherits_methods(cls, Trainer, "test", "build_test_loader")
        return testing.run_test(cls, cfg, unwrap_model(model), is_customized, with_augmentation)

    def build_hooks(self) -> list[HookBase]:
        """As in `DefaultTrainer`, the last hook on the main process is the writer."""
        cfg, all_hooks = self.cfg, [SignalCheck(), hooks.IterationTimer(), RateSchedule()]
        if cfg.TEST.PRECISE_BN.ENABLED and get_bn_modules(self.model):
            period, batch_count = cfg.TEST.EVAL_PERIOD, cfg.TEST.PRECISE_BN.NUM_ITER
            loader = self.build_train_loader(cfg)
            all_hooks.append(hooks.PreciseBN(period, self.model, loader, batch_count))
        if not comm.is_main_process():
            return [*all_hooks, PeriodicSave(), Validation()]
        writer = hooks.PeriodicWriter(self.build_writers(), period=20)
        return [*all_hooks, Progress(), PeriodicSave(), Validation(), writer]

    def resume_or_load(self, resume: bool = True) -> None:
        """Continue from the last checkpoint if `resume` and there is one; else load the weights."""
        if not (resume and (path := self.directory.find_last_checkpoint())):
            self.checkpointer.load(self.cfg.MODEL.WEIGHTS)
            return
        state = require_resumable(checkpoint := read_checkpoint(path), self.cfg)
        load_weights(unwrap_model(self.model), checkpoint)
        self._restore_images(checkpoint, state.get("image_digests", []))
        self.checkpointer.inherit_history(checkpoint)
        self.load_state_dict(state)
        stored = flatten_config(build_config_from_overrides(checkpoint.config or {}))
        values = {key: stored[key] for key in ("SEED", "INPUT.PIXEL_RANGE")}
        if values != {"SEED": self.cfg.SEED, "INPUT.PIXEL_RANGE": self.cfg.INPUT.PIXEL_RANGE}:
            layer = Layer(Source(Origin.WEIGHTS, path.name), lambda _: values, is_required=True)
            self.cfg = self.checkpointer.cfg = resolve_config(self.cfg, [layer])
            self._trainer.seed, self.data_loader = self.cfg.SEED, self.build_train_loader(self.cfg)
        total = "" if self.budget else f" of {self.max_iter}"
        logger.info(f"Resuming after step {self.completed_step_count}{total}.")

    def state_dict(self) -> dict[str, Any]:
        scaler = getattr(self._trainer, "grad_scaler", None)
        return TrainerBase.state_dict(self) | {
            "iteration": self.completed_step_count - 1,
            "optimizer": export_moments(self.optimizer, unwrap_model(self.model)),
            "grad_scaler": scaler.state_dict() if scaler else {},
            "image_digests": self._image_digests,
            "best": asdict(self.best),
            "raw_weights": self.average.export_raw_weights(),
            "budget": self.budget and self.budget.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The rates come from the config, so that a run can be resumed with a lower one."""
        TrainerBase.load_state_dict(self, state)
        self.start_iter = self.completed_step_count = state["iteration"] + 1
        self.best = BestScore(**state["best"])
        import_moments(self.optimizer, unwrap_model(self.model), state["optimizer"])
        if state["grad_scaler"]:
            self._trainer.grad_scaler.load_state_dict(state["grad_scaler"])
        self.average.import_raw_weights(state.get("raw_weights", {}))
        if self.budget:
            self.budget.load_state_dict(state.get("budget"), self.completed_step_count)
            self._end_if_budget_is_spent()
        self.update_rates()

    def update_rates(self) -> None:
        """Set the optimizer's rates to those of the next step."""
        position = round(self.budget.position) if self.budget else self.completed_step_count
        self.scheduler.last_epoch = min(position, self.cfg.SOLVER.MAX_ITER - 1)
        for group, rate in zip(self.optimizer.param_groups, self.scheduler.get_lr()):
            group["lr"] = rate

    def train(self) -> dict[str, Any]:
        """Train and save `model_final.pth`. Return its results, on the main process."""
        if comm.is_main_process():
            self.directory.write_held_out(data.list_held_out_records(self.test_splits))
        with handle_stop_signals(self.interrupts.handle):
            try:
                self._run_loop()
            except (Interrupted, Exception) as error:
                # A signal may also have ended a data loader's worker, or another rank.
                loader_error = None if self.interrupts.received else as_loader_error(error)
                if not (self.interrupts.received or loader_error):
                    raise
                if count := self.completed_step_count:
                    self._write_resumable(self.directory.get_periodic_path(count - 1))
                    logger.info(f"Stopped and saved after step {count}. Add --resume to continue.")
                raise loader_error or Interrupted(self.interrupts.received) from None
            finally:
                if isinstance(self._trainer, Step):
                    self._trainer.close()
        self.average.swap()  # the model keeps the weights that were saved
        if self.cfg.TEST.AUG.ENABLED and self.cfg.DATASETS.TEST:
            results, self.evaluations = self.evaluate(self.cfg, self.model, with_augmentation=True)
            self.results = self.results | {f"{key}_TTA": value for key, value in results.items()}
        if self.cfg.TEST.EXPECTED_RESULTS and comm.is_main_process():
            verify_results(self.cfg, self.results)
        return self.results

    def _run_loop(self) -> None:
        try:
            with suppress(_BudgetSpent):
                TrainerBase.train(self, self.start_iter, self.max_iter)
        except StopEarly:
            logger.info(
                f"Stopping early: no better AP in {self.best.validations_since} validations."
            )
        self._write_resumable(self.directory.final, **self.get_score_fields())

    def before_step(self) -> None:
        self._trainer.iter = self.iter  # an overridden `run_step` may not pass it on
        super().before_step()

    def after_step(self) -> None:
        self.completed_step_count = self.iter + 1
        self.average.update(self.completed_step_count)
        if self.budget:
            self.budget.end_step(self.completed_step_count)
            self._end_if_budget_is_spent()
        if is_last := self.completed_step_count >= self.max_iter:
            self._read_losses()
        super().after_step()
        if is_last and self.max_iter < self.cfg.SOLVER.MAX_ITER:
            self.iter += 1  # as the loop does at its own end
            raise _BudgetSpent
        if self.budget:
            self.budget.start_step()

    def _end_if_budget_is_spent(self) -> None:
        if self.budget and not self.budget.remaining_step_count:
            self.max_iter = self.completed_step_count

    def is_validation_due(self) -> bool:
        count, period = self.completed_step_count, self.cfg.TEST.EVAL_PERIOD
        is_periodic = period > 0 and count % period == 0
        is_scheduled = self.budget.is_validation_due if self.budget else is_periodic
        return (
            bool(self.cfg.DATASETS.TEST) and count > 0 and (is_scheduled or count >= self.max_iter)
        )

    def get_score_fields(self) -> dict[str, float]:
        """Return the fields of `Checkpoint` that the last validation gives."""
        if not self.evaluations:
            return {}
        evaluation = self.evaluations[0]
        return {"threshold": evaluation.threshold, "score": evaluation.scores["bbox"]["AP"]}

    def save_resumable(self, path: Path) -> None:
        """Save a checkpoint that the run can resume from. Every rank must call this."""
        self._read_losses()
        self._write_resumable(path)

    def _read_losses(self) -> None:
        """Raises UserError for a loss that is not finite."""
        if isinstance(self._trainer, Step):
            self._trainer.log.flush()

    def _write_resumable(self, path: Path, **fields: Any) -> None:
        if comm.is_main_process():
            state = self.state_dict()
            with self.average.apply():
                self.checkpointer.save(path.stem, trainer=state, **fields)
            self.directory.set_last_checkpoint(path, self.cfg.SOLVER.KEEP_CHECKPOINTS)
