"""Training and evaluation from Python. The commands of the same names call these functions."""

import json
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode

from .checkpoint import read_checkpoint
from .config import (
    OVERRIDE,
    apply_overrides,
    build_config_from_overrides,
    get_default_config,
    load_config,
    merge_values,
)
from .data.catalog import load_split
from .data.checks.summary import describe_dataset
from .data.reading.class_selection import split_class_list
from .data.reading.dataset import read_dataset
from .data.reading.merging import join_paths
from .data.records import Dataset, Split
from .data.selection import iterate_held_out, read_test_data
from .data.splits.access import build_split
from .engine import recipe, run
from .engine.datasets import Datasets, summarize_for_run
from .engine.description import describe_recipe
from .engine.interrupts import Interrupted
from .engine.launch import Cluster
from .engine.run_directory import RunDirectory, get_evaluation_directory
from .engine.testing.onnx_evaluation import evaluate_onnx
from .errors import UserError
from .evaluation.results import group_results, read_results
from .evaluation.scoring import Evaluation
from .inference.configuration import build_inference_config
from .inference.detector import Detector, is_onnx_file
from .plugins import import_plugins
from .utils.log import configure_logging, logger
from .utils.output_directory import REPORT_NAMES, claim_paths, lock_directory

PathLike = str | os.PathLike
Overrides = Sequence[Any] | Mapping[str, Any]

# Jobs share the random generators, the log handlers and Detectron2's catalogs.
_job_lock = threading.RLock()


@dataclass(frozen=True)
class Report:
    """The result of an evaluation, in `directory`."""

    directory: Path

    @property
    def scores(self) -> dict[str, Any]:
        """The content of `evaluation.json`, as in `scores["bbox"]["AP"]`; empty without one."""
        path = self.directory / "evaluation.json"
        return json.loads(path.read_bytes()) if path.exists() else {}

    @property
    def report_path(self) -> Path:
        return self.directory / "report.html"


@dataclass(frozen=True)
class Run(Report):
    """A finished run, with the scores of its best model on the validation data."""

    def load_detector(self, **options: Any) -> Detector:
        """Return the run's best model. `options` are those of `Detector.load`."""
        return Detector.load(self.directory, **options)


def train(
    data: PathLike | Sequence[PathLike] | None,
    output: PathLike,
    *,
    val: PathLike | None = None,
    classes: Sequence[str] = (),
    config: PathLike | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    tile: int | None = None,
    resume: bool = False,
    device: str | None = None,
    num_gpus: int = 1,
    imports: Sequence[str] = (),
    overrides: Overrides = (),
    start_time: float | None = None,
) -> Run:
    """Train a model with settings that suit the data, as `accurate-rcnn train` does.

    Args:
        data: a directory of labelled images or a file that lists them, or several to merge. A
            resumed run may give None.
        output: the run directory.
        val: validation data. By default the data's own split, or a held-out fifth.
        classes: the classes to keep, each as NAME, or NEW=OLD to rename or merge. By default all.
        config: a config's name or file. By default, the recipe for the device.
        epochs: by default, chosen by the size of the data.
        minutes: a time budget for the whole call. With `epochs`, the run keeps to both.
        tile: the side of a tile in pixels, or 0 for none. By default, chosen by the objects' size.
        resume: continue the run in `output`.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        num_gpus: the number of processes, also on a CPU. They do not import `__main__`.
        imports: modules or Python files that register components or add config keys.
        overrides: config KEY, VALUE pairs, as a flat list or a dict.
        start_time: the `time.monotonic()` from which `minutes` count. By default, now.

    Returns:
        The finished run.

    Raises:
        UserError: for a mistake in the arguments, the config or the data.
        KeyboardInterrupt: after an interrupt has saved a checkpoint that `resume` continues.
    """
    if not data and not resume:
        raise UserError("Name the labelled images with --data, or data= in Python.")
    for name, count in (("epochs", 1 if epochs is None else epochs), ("num_gpus", num_gpus)):
        if not isinstance(count, int) or count < 1:
            raise UserError(f"{name} is {count!r}; it must be a whole number above 0.")
    values = {"MODEL.DEVICE": device, "INPUT.TILE_SIZE": tile, "SOLVER.MAX_MINUTES": minutes}
    pairs = _flatten_overrides(overrides, values | {"DATASETS.CLASSES": _to_tuple(classes) or None})
    directory = RunDirectory(_convert_to_path(output).absolute())
    cluster = Cluster(num_gpus, imports_main=False)

    def get_split() -> Split:
        return load_split(cfg.DATASETS.TRAIN[0])

    with _enter_job(imports):
        start_time = time.monotonic() if start_time is None else start_time
        if resume:
            cfg = build_config_from_overrides(
                read_checkpoint(directory.require_last_checkpoint()).config or {}
            )
            apply_overrides(cfg, pairs)
            layers = [recipe.build_epoch_layer(get_split, epochs)] if epochs else []
        else:
            directory.check_start(resume=False)
            settings = dict(zip(pairs[::2], pairs[1::2]))
            device = settings.get("MODEL.DEVICE") or get_default_config().MODEL.DEVICE
            config_name = os.fspath(config or recipe.get_default_config_name(device, settings))
            cfg = load_config(config_name, pairs)
            layers = recipe.build_recipe_layers(
                load_config(config_name), get_split, epochs, cluster.world_size
            )
        apply_overrides(cfg, ["OUTPUT_DIR", directory.path])
        if data:
            _name_datasets(cfg, data, resume, keeps_test_sets="DATASETS.TEST" in pairs[::2])
        run.train(
            cfg,
            cluster,
            resume,
            datasets=_read_validation_data(cfg, val) if val else {},
            recipe_layers=layers,
            describe_run=_describe_run,
            start_time=start_time,
        )
    return Run(directory.path)


def evaluate(
    model: PathLike,
    data: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    split: str | None = None,
    classes: Sequence[str] = (),
    threshold: float | None = None,
    config: PathLike | None = None,
    tile: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    imports: Sequence[str] = (),
    overrides: Overrides = (),
) -> Report:
    """Score a model and write its report, as `accurate-rcnn evaluate` does. See also `train`.

    Args:
        model: a checkpoint, a run directory for its best model, or an exported `.onnx` file.
        split: "train", "val", "test" or "all". By default "val", if the data has one.
        classes: as in `train`, for the data and the detections. By default, as it was trained.
        threshold: of precision, recall and the errors. By default, the one with the best F1.
        config: the config of a stock Detectron2 checkpoint.
        tile: the side of a tile in pixels, or 0 for none. By default, as the model was trained.
        precision: "fp32" for the exact path. By default, the fastest one.

    Returns:
        The report, which is in `output`, or in its `evaluation` if that is a run directory.
    """
    pairs = _flatten_overrides(overrides, {"MODEL.PRECISION": precision, "INPUT.TILE_SIZE": tile})
    paths, output_directory = _convert_to_paths(data), _convert_to_path(output).absolute()
    classes = _to_tuple(classes)
    with _enter_job(imports):
        if is_onnx_file(model):
            detector = Detector.load(
                model,
                config,
                overrides=_flatten_overrides(overrides, {}),
                device=device,
                precision=precision,
            )
            evaluate_onnx(detector, paths, output_directory, split, tile, threshold, classes)
        else:
            checkpoint = read_checkpoint(model)
            cfg = build_inference_config(checkpoint, config, pairs, device)
            if "DATASETS.CLASSES" in pairs[::2]:
                classes = classes or cfg.DATASETS.CLASSES
            dataset, split = read_test_data(paths, split, checkpoint.get_history(), classes)
            values = {"DATASETS.TEST": (f"{dataset.path}:{split}",), "OUTPUT_DIR": output_directory}
            merge_values(cfg, values | {"TEST.EXPECTED_RESULTS": []}, OVERRIDE)
            datasets = {str(dataset.path): dataset}
            run.evaluate(
                cfg, Cluster(), datasets=datasets, checkpoint=checkpoint, threshold=threshold
            )
    return Report(get_evaluation_directory(output_directory))


def evaluate_results(
    results: PathLike,
    data: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    split: str | None = None,
    classes: Sequence[str] = (),
    threshold: float | None = None,
) -> Report:
    """`evaluate` for `results`: a COCO results file, or a `predictions.json`."""
    from .report.page import write_evaluation

    if threshold is not None and not math.isfinite(threshold):
        raise UserError(f"The threshold is {threshold}; give a finite number.")
    detections, paths = read_results(_convert_to_path(results)), _convert_to_paths(data)
    classes = _to_tuple(classes)
    dataset, split_name = read_test_data(paths, split, classes=classes, open_images=False)
    if split in (None, "val") and (dataset.held_out or split_name == "all"):
        # Images that are absent have no digests, and then all are scored.
        with suppress(UserError):
            for candidate in iterate_held_out(paths, classes, detections.path):
                if detections.matches_records(candidate.splits.get("val", [])):
                    print("Scoring the held-out images, since all results are on them.")
                    dataset, split_name = candidate, "val"
                    break
    ground_truth = build_split(dataset, split_name)
    if not any(record["annotations"] for record in ground_truth.records):
        raise UserError(f"{ground_truth.name} has no labels to score against.")
    directory = get_evaluation_directory(_convert_to_path(output).absolute())
    with _enter_job(()), lock_directory(directory), configure_logging(None):
        claim_paths(directory, REPORT_NAMES)
        # Detections may be on model-labelled images too, which are not scored.
        all_images = build_split(dataset, split_name, is_scored=False)
        pairs = zip(all_images.records, group_results(detections, all_images))
        evaluation = Evaluation(
            ground_truth, [x for record, x in pairs if "is_draft" not in record]
        )
        evaluation.set_threshold(threshold)
        logger.info(evaluation.format_summary())
        write_evaluation(directory, evaluation)
    return Report(directory)


@contextmanager
def _enter_job(imports: Sequence[str]) -> Iterator[None]:
    with _job_lock, torch.enable_grad():
        import_plugins([imports] if isinstance(imports, str) else imports)
        try:
            yield
        except Interrupted as stop:  # a SystemExit, which would end an interactive session
            if stop.code != 128 + signal.SIGINT:
                raise
            raise KeyboardInterrupt from None


def _flatten_overrides(overrides: Overrides, arguments: Mapping[str, Any]) -> list[Any]:
    """Return KEY, VALUE pairs: `overrides`, and then the `arguments` that are not None."""
    if isinstance(overrides, str):
        raise UserError(f"overrides is {overrides!r}; give a list such as ['SEED', 1], or a dict.")
    pairs = chain(*overrides.items()) if isinstance(overrides, Mapping) else overrides
    return [*pairs, *chain(*(pair for pair in arguments.items() if pair[1] is not None))]


def _to_tuple(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(split_class_list(names) if isinstance(names, str) else names)


def _convert_to_path(path: PathLike) -> Path:
    if not os.fspath(path):
        raise UserError("A path is empty.")
    return Path(path).expanduser()


def _convert_to_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    return list(map(_convert_to_path, [paths] if isinstance(paths, PathLike) else paths))


def _name_datasets(
    cfg: CfgNode, data: PathLike | Sequence[PathLike], resume: bool, keeps_test_sets: bool
) -> None:
    # A resumed run keeps a validation set that came from `val`.
    paths = {name.rpartition(":")[0] for name in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)}
    path = join_paths(_convert_to_paths(data))
    apply_overrides(cfg, ["DATASETS.TRAIN", (f"{path}:train",)])
    if (not resume or len(paths) < 2) and not keeps_test_sets:
        apply_overrides(cfg, ["DATASETS.TEST", (f"{path}:val",)])


def _read_validation_data(cfg: CfgNode, val: PathLike) -> dict[str, Dataset]:
    """Make `val` the test set of `cfg`, and return it by its path."""
    dataset = read_dataset(path := join_paths(_convert_to_paths(val)))
    split = "all" if len(dataset.splits) == 1 else "val"
    apply_overrides(cfg, ["DATASETS.TEST", (f"{path}:{split}",)])
    return {path: dataset}


def _describe_run(cfg: CfgNode, datasets: Datasets) -> str:
    texts = [
        f"{path}: {describe_dataset(summarize_for_run(x), 3, 20)}" for path, x in datasets.items()
    ]
    records = load_split(cfg.DATASETS.TRAIN[0]).records
    return "\n\n".join([*texts, describe_recipe(cfg, records)])
