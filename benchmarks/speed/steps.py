"""The GPU benchmark of the model alone, on batches that are already loaded and pinned.

A training step runs from a batch on the host to updated weights. Inference ends with `Instances`
on the host, masks pasted. Ours starts from decoded images, and stock's from resized ones.
"""

import gc
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import batched, cycle, islice, product
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from accurate_rcnn import Detector, Trainer
from accurate_rcnn.checkpoint import load_weights, read_checkpoint
from accurate_rcnn.data.catalog import load_split
from accurate_rcnn.data.images.decoding import read_image
from accurate_rcnn.data.mapper import Mapper

from .variants import build_config, print_table, run_stock_step, tune_stock, write_model

_WARM_UP_PASSES, _TIMED_PASSES = 2, 3

Jobs = list[Callable[[], Any]]


def build_training_jobs(cfg: CfgNode, is_ours: bool, image_count: int) -> tuple[Any, Jobs]:
    batch_count = max(image_count // cfg.SOLVER.IMS_PER_BATCH, 1)
    if is_ours:
        trainer = Trainer(cfg)
        trainer.resume_or_load(resume=False)
        step = trainer._trainer
        step._batches = cycle(list(islice(step._start_loader(0), batch_count)))
        return trainer.model, [trainer.run_step] * batch_count
    model = load_stock_model(cfg).train()
    run = partial(run_stock_step, model, tune_stock(model), Trainer.build_optimizer(cfg, model))
    batches = islice(Trainer.build_train_loader(cfg), batch_count)
    return model, [partial(run, pin_images(cfg, batch)) for batch in batches]


def build_inference_jobs(cfg: CfgNode, is_ours: bool, image_count: int) -> tuple[Any, Jobs]:
    records = load_split(cfg.DATASETS.TRAIN[0]).records[:image_count]
    records.sort(key=lambda record: record["width"] / record["height"])  # so that both pad less
    batches = list(batched(records, cfg.SOLVER.IMS_PER_BATCH))
    if is_ours:
        detector = Detector.load(cfg.MODEL.WEIGHTS, device=cfg.MODEL.DEVICE)
        arrays = [[read_image(r["file_name"])[:, :, ::-1].copy() for r in x] for x in batches]

        def detect(images: list[Any]) -> list[Any]:
            # Reading the fields builds the full-size masks, as stock does.
            return [instances.get_fields() for instances in detector(images)]

        return detector.model, [partial(detect, images) for images in arrays]
    model, mapper = load_stock_model(cfg).eval(), Mapper(cfg, is_train=False)
    autocast = tune_stock(model)

    def predict(examples: list[dict[str, Any]]) -> list[Any]:
        with torch.no_grad(), autocast:
            return [result["instances"].to("cpu") for result in model(examples)]

    return model, [partial(predict, pin_images(cfg, list(map(mapper, x)))) for x in batches]


def load_stock_model(cfg: CfgNode) -> Any:
    model = build_model(cfg)
    load_weights(model, read_checkpoint(cfg.MODEL.WEIGHTS))
    return model


def pin_images(cfg: CfgNode, examples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if cfg.MODEL.DEVICE == "cpu":
        return examples
    return [example | {"image": example["image"].pin_memory()} for example in examples]


def time_pass(jobs: Jobs) -> float:
    """Return the mean seconds for a job, until the device has finished it."""
    start = time.perf_counter()
    for job in jobs:
        job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(jobs)


def measure(args: Namespace, task: str, variant: str, *overrides: Any) -> tuple[float, float]:
    """Return the milliseconds for a batch, and the peak of reserved GPU memory in GB."""
    cfg, is_ours = build_config(args, variant, *overrides), variant.startswith("ours")
    gc.collect()
    if is_on_gpu := cfg.MODEL.DEVICE != "cpu":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    build_jobs = build_training_jobs if task == "training" else build_inference_jobs
    with EventStorage():
        model, jobs = build_jobs(cfg, is_ours, args.images)
        times = [time_pass(jobs) for _ in range(_WARM_UP_PASSES + _TIMED_PASSES)]
        if is_ours and args.profile:
            print_profile(jobs, f"{task} {overrides}")
    if is_ours and model.backend_selector.has_failed:
        raise SystemExit("The triton backend failed, so this would time the torch backend.")
    memory = torch.cuda.max_memory_reserved() / 1e9 if is_on_gpu else float("nan")
    return statistics.median(times[_WARM_UP_PASSES:]) * 1e3, memory


def print_profile(jobs: Jobs, title: str) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        time_pass(jobs)
    kernels = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)
    rows = [[k.key[:200], k.count / len(jobs), k.device_time_total / len(jobs)] for k in kernels]
    total = ["all", *(sum(row[column] for row in rows) for column in (1, 2))]
    print_table([total, *rows[:70]], [title, "launches", "microseconds"], ".0f")


def compare(args: Namespace, task: str) -> None:
    rows = []
    for has_masks in (False, True):
        results = {}
        for variant, batch_size in product(("stock, tuned", "ours"), args.batch_sizes):
            if batch_size == args.batch_sizes[0]:
                write_model(args, variant, "MODEL.MASK_ON", has_masks)
            overrides = "MODEL.MASK_ON", has_masks, "SOLVER.IMS_PER_BATCH", batch_size
            results[variant, batch_size] = measure(args, task, variant, *overrides)
        for batch_size in args.batch_sizes:
            stock, ours = results["stock, tuned", batch_size], results["ours", batch_size]
            name = "Mask" if has_masks else "Faster"
            rows.append(
                [name, batch_size, stock[0], ours[0], stock[0] / ours[0], stock[1], ours[1]]
            )
    titles = ["batch", "stock, ms", "ours, ms", "x stock", "stock, GB", "ours, GB"]
    print_table(rows, [task, *titles])
