"""Whole jobs: the one code path behind `train_net.py` and `accurate-rcnn`."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.collect_env import collect_env_info
from torch import nn

from ..checkpoint import Checkpoint, build_weights_layers, load_weights, read_checkpoint
from ..config import (
    OVERRIDE,
    Layer,
    build_config_from_overrides,
    describe_sources,
    merge_values,
    validate_config,
)
from ..data.catalog import load_splits, read_datasets, register_datasets
from ..data.checks.summary import summarize_dataset
from ..errors import UserError, report_out_of_memory
from ..evaluation.operating_point import require_scores_down_to
from ..evaluation.scoring import Evaluation
from ..runtime.precision import configure_allocator
from ..structures.limits import get_score_threshold
from ..utils.files import write_json, write_text
from ..utils.log import configure_logging, logger
from ..utils.output_directory import REPORT_NAMES, claim_paths, lock_directory, require_writable
from .calibration import calibrate_run
from .configuration import copy_with_sources, resolve_evaluation_config, resolve_training_config
from .datasets import (
    Datasets,
    build_test_data_layer,
    log_problems,
    read_config_datasets,
    relabel_registered_splits,
    remove_model_labelled_test_sets,
)
from .launch import Cluster, launch
from .run_directory import RunDirectory, get_evaluation_directory
from .testing.runner import require_augmentable
from .trainer import Trainer
from .training.checkpointer import require_resumable
from .training.step import unwrap_model

_file_logger = logging.getLogger("detectron2")  # whose messages do not reach the console


def train(
    cfg: CfgNode,
    cluster: Cluster,
    resume: bool = False,
    datasets: Datasets | None = None,
    trainer_class: type[Trainer] = Trainer,
    recipe_layers: Sequence[Layer] = (),
    describe_run: Callable[[CfgNode, Datasets], str] | None = None,
    start_time: float | None = None,
) -> None:
    """Resolve the config, train, validate, and write the run directory.

    Args:
        cfg: from `load_config`, or any config with this project's keys. It is not changed.
        resume: continue the run in `OUTPUT_DIR`, or start one if there is none.
        datasets: data sets by path that need not be read again.
        trainer_class: is called with the resolved config.
        recipe_layers: fit the config to the data and the machine.
        describe_run: returns the text to show before training, in place of the data's problems.
        start_time: the `time.monotonic()` from which `SOLVER.MAX_MINUTES` count; by default, now.
    """
    start_time = time.monotonic() if start_time is None else start_time
    cfg, directory = copy_with_sources(cfg), RunDirectory(cfg.OUTPUT_DIR)
    validate_config(cfg)
    directory.check_start(resume)
    with lock_directory(directory.path) if cluster.is_first else nullcontext():
        directory.check_start(resume)  # another run may have ended while this one waited
        last_path = directory.find_last_checkpoint() if resume else None
        if cluster.is_first:
            directory.claim_files(resume=bool(last_path))
        with configure_logging(
            directory.path / "log.txt" if cluster.is_first else None, cluster.is_first
        ):
            if resume and not last_path:
                logger.info(
                    f"{directory.path} has no checkpoint to resume, so this run starts afresh."
                )
            source = last_path or cfg.MODEL.WEIGHTS
            checkpoint = read_checkpoint(source) if source else None
            datasets = read_config_datasets(cfg, checkpoint, bool(last_path), datasets)
            remove_model_labelled_test_sets(cfg, datasets)
            if not describe_run:
                log_problems(datasets)
            register_datasets(cfg.DATASETS.TRAIN, cfg.DATASETS.TEST, datasets)
            layers = (
                build_weights_layers(checkpoint, warm_start=not last_path) if checkpoint else []
            )
            splits = load_splits(cfg)
            further_layers = [*recipe_layers, build_test_data_layer(splits.test)]
            cfg = resolve_training_config(cfg, splits, cluster.world_size, layers, further_layers)
            if checkpoint and last_path:
                require_resumable(checkpoint, cfg)
            is_finished = last_path == directory.final
            archived_steps = _count_steps_if_extended(checkpoint, cfg) if is_finished else 0
            # A finished run goes on if its schedule has grown, or if it has no report yet.
            has_report = directory.report.exists() or not cfg.DATASETS.TEST
            if is_finished and not archived_steps and has_report:
                logger.info(f"{directory.path} is finished already.")
                return
            if describe_run:
                logger.info(describe_run(cfg, datasets))
        del checkpoint, layers, splits  # the ranks read the weights themselves
        if cluster.is_first and not last_path:
            directory.clear_failed_start()
        job = partial(
            _train_rank, trainer_class, cfg, datasets, bool(last_path), archived_steps, start_time
        )
        launch(job, cluster, cfg.MODEL.DEVICE)


def _count_steps_if_extended(final: Any, cfg: CfgNode) -> int:
    """Return the length of the schedule of the checkpoint `final` if `cfg` extends it, else 0."""
    stored, step_count = (
        build_config_from_overrides(final.config).SOLVER,
        final.trainer["iteration"] + 1,
    )
    if stored.MAX_MINUTES and step_count < stored.MAX_ITER:
        has_more_time = not 0 < cfg.SOLVER.MAX_MINUTES <= stored.MAX_MINUTES
        return step_count if has_more_time and step_count < cfg.SOLVER.MAX_ITER else 0
    return stored.MAX_ITER if stored.MAX_ITER < cfg.SOLVER.MAX_ITER else 0


@contextmanager
def set_up_rank(cfg: CfgNode) -> Iterator[None]:
    name = "log.txt" if comm.is_main_process() else f"log.txt.rank{comm.get_rank()}"
    require_writable(Path(cfg.OUTPUT_DIR))
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    with (
        configure_logging(Path(cfg.OUTPUT_DIR, name), comm.is_main_process()),
        report_out_of_memory(),
    ):
        yield


def _train_rank(
    trainer_class: type[Trainer],
    cfg: CfgNode,
    datasets: Datasets,
    resume: bool,
    archived_steps: int,
    start_time: float,
) -> None:
    with set_up_rank(cfg):
        register_datasets(cfg.DATASETS.TRAIN, cfg.DATASETS.TEST, datasets)
        trainer = trainer_class(cfg)
        if trainer.budget:
            trainer.budget.start_time = start_time
        trainer.resume_or_load(resume)
        cfg, directory = trainer.cfg, trainer.directory
        # The run's files change only from here on, where the start can no longer be refused.
        if comm.is_main_process():
            if archived_steps:
                directory.archive_final(archived_steps)
            if datasets:
                summaries = {path: summarize_dataset(x) for path, x in datasets.items()}
                write_json(directory.path / "check.json", summaries)
            write_text(directory.config, cfg.dump(allow_unicode=True))
            _file_logger.info(f"{collect_env_info()}\n{cfg.dump()}")
            _log_sources(cfg)
        trainer.train()
        _publish_best_model(trainer)


def _publish_best_model(trainer: Trainer) -> None:
    cfg, directory, model = trainer.cfg, trainer.directory, unwrap_model(trainer.model)
    evaluations, checkpoint = trainer.evaluations, None
    is_scored_again = trainer.best.step not in (0, trainer.completed_step_count)
    can_calibrate = not trainer.budget or trainer.budget.can_calibrate(is_scored_again)
    if comm.is_main_process():
        if can_calibrate:
            calibrate_run(cfg, load_splits(cfg), directory)
        else:
            logger.info("The time budget leaves no time to calibrate int8.")
        checkpoint = replace(read_checkpoint(directory.path), trainer=None)
    if is_scored_again:
        # From the main process, since machines need not share a file system.
        checkpoint = comm.all_gather(checkpoint)[0]
        load_weights(model, checkpoint)
        evaluations = trainer.evaluate(cfg, model, cfg.TEST.AUG.ENABLED)[1]
    if checkpoint and comm.is_main_process():
        write_report(evaluations, cfg, model, checkpoint)
        step = trainer.best.step or trainer.completed_step_count
        logger.info(f"The model is {checkpoint.path}, from step {step}.")


def _log_sources(cfg: CfgNode) -> None:
    _file_logger.info(f"The sources of the config's values:\n{describe_sources(cfg)}")


def evaluate(
    cfg: CfgNode,
    cluster: Cluster,
    resume: bool = False,
    datasets: Datasets | None = None,
    trainer_class: type[Trainer] = Trainer,
    checkpoint: Checkpoint | None = None,
    threshold: float | None = None,
) -> None:
    """Score `MODEL.WEIGHTS` on `DATASETS.TEST`, and write the report. See `train` for the others.

    Args:
        resume: score the last checkpoint of the run in `OUTPUT_DIR` instead.
        datasets: the test sets by path, which are used as they are.
        checkpoint: the content of `MODEL.WEIGHTS`, if the caller has read it.
        threshold: of the operating point and the errors. By default the one with the best F1.
    """
    cfg, directory = copy_with_sources(cfg), RunDirectory(cfg.OUTPUT_DIR)
    validate_config(cfg)
    source = directory.require_last_checkpoint() if resume else cfg.MODEL.WEIGHTS
    if not source or not cfg.DATASETS.TEST:
        raise UserError("Evaluation needs both MODEL.WEIGHTS and DATASETS.TEST.")
    with configure_logging(None, cluster.is_first):
        checkpoint = checkpoint or read_checkpoint(source)
        output_directory = get_evaluation_directory(directory.path)
        paths = {"MODEL.WEIGHTS": checkpoint.path, "OUTPUT_DIR": output_directory}
        merge_values(cfg, paths, OVERRIDE)
        if datasets is None:
            history = checkpoint.get_history()
            classes = cfg.DATASETS.CLASSES or history.classes
            datasets = read_datasets((), cfg.DATASETS.TEST, None, history, classes)
            log_problems(datasets)
        register_datasets((), cfg.DATASETS.TEST, datasets)
        cfg = resolve_evaluation_config(cfg, checkpoint)
    with lock_directory(output_directory) if cluster.is_first else nullcontext():
        if cluster.is_first:
            claim_paths(output_directory, [*REPORT_NAMES, "inference"])
            claim_paths(output_directory, ["log.txt"], may_exist=True)
        shared_checkpoint = checkpoint if cluster.world_size == 1 else None
        job = partial(_evaluate_rank, trainer_class, cfg, datasets, shared_checkpoint, threshold)
        launch(job, cluster, cfg.MODEL.DEVICE)


def _evaluate_rank(
    trainer_class: type[Trainer],
    cfg: CfgNode,
    datasets: Datasets,
    checkpoint: Checkpoint | None,
    threshold: float | None,
) -> None:
    with set_up_rank(cfg):
        _log_sources(cfg)
        configure_allocator()
        register_datasets((), cfg.DATASETS.TEST, datasets)
        relabel_registered_splits(cfg.DATASETS.TEST, cfg)
        model = trainer_class.build_model(cfg)
        require_augmentable(cfg, model)
        require_scores_down_to(threshold, get_score_threshold(model))
        load_weights(model, checkpoint := checkpoint or read_checkpoint(cfg.MODEL.WEIGHTS))
        logger.info(f"Scoring {checkpoint.path}")
        results, evaluations = trainer_class.evaluate(cfg, model, cfg.TEST.AUG.ENABLED)
        for evaluation in evaluations:
            evaluation.set_threshold(threshold)
        if comm.is_main_process():
            write_report(evaluations, cfg, model, checkpoint)
            verify_results(cfg, results)


def write_report(
    evaluations: list[Evaluation], cfg: CfgNode, model: nn.Module, checkpoint: Checkpoint
) -> None:
    """Log each score, and write `evaluation.json` and `report.html` for the first."""
    from ..report.page import write_evaluation
    from ..report.sampling_points import build_sampling_examples

    history = checkpoint.get_history()
    for evaluation in evaluations:
        evaluation.model_name, evaluation.is_augmented = checkpoint.path.name, cfg.TEST.AUG.ENABLED
        evaluation.trained_count = history.count_trained(evaluation.split)
        logger.info(evaluation.format_summary())
    if evaluations:
        examples = build_sampling_examples(cfg, model, evaluations[0])
        metrics_path = checkpoint.path.with_name("metrics.json")
        write_evaluation(Path(cfg.OUTPUT_DIR), evaluations[0], metrics_path, examples)
