"""The CPU benchmark. Each variant has its own process, and their jobs are interleaved.

Inference runs from a decoded image to `Instances`; a training step includes loading its two images.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle, repeat
from pathlib import Path
from subprocess import PIPE
from typing import Any

from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from accurate_rcnn import Detector, Trainer
from accurate_rcnn.checkpoint import load_weights, read_checkpoint
from accurate_rcnn.data.catalog import load_split
from accurate_rcnn.data.images.decoding import read_image

from .variants import VARIANTS, build_config, print_table, run_stock_step, tune_stock, write_model

_STEP_SETTINGS = [
    "INPUT.MIN_SIZE_TRAIN",
    608,
    "SOLVER.IMS_PER_BATCH",
    2,
    "DATALOADER.NUM_WORKERS",
    0,
]
_FORMATS = "", ".3f", ".2f", ".2f", ".2f"

Job = Callable[[], Any]


def write_onnx_file(args: argparse.Namespace, variant: str) -> None:
    """Write `get_onnx_path`'s file. The int8 one is made from the fp32 one, which comes first."""
    # Here, so that they add nothing to the other variants' memory.
    import onnx

    from accurate_rcnn.export import export_onnx, quantize_graph

    fp32_path = get_onnx_path(args, "ONNX, fp32")
    if variant == "ONNX, fp32":
        write_model(args, variant)
        weights = build_config(args, variant).MODEL.WEIGHTS
        export_onnx(Detector.load(weights, device="cpu", precision="fp32"), fp32_path)
    else:
        pixels = read_image(load_split(args.data).records[0]["file_name"])
        onnx.save(quantize_graph(onnx.load(fp32_path), [pixels]), get_onnx_path(args, variant))


def get_onnx_path(args: argparse.Namespace, variant: str) -> Path:
    return Path(args.directory, f"{variant[-4:]}.onnx")


def build_inference_jobs(args: argparse.Namespace, variant: str) -> Iterator[Job]:
    cfg = build_config(args, variant)
    records = load_split(args.data).records[: args.images]
    images = [read_image(record["file_name"])[:, :, ::-1].copy() for record in records]
    if variant.startswith("ours"):
        predict: Any = Detector.load(cfg.MODEL.WEIGHTS, device=cfg.MODEL.DEVICE)
    elif variant.startswith("ONNX"):
        predict = Detector.load(get_onnx_path(args, variant))
    else:
        stock = DefaultPredictor(cfg)
        predict = tune_stock(stock.model, variant == "stock, tuned")(stock)
    return (partial(predict, image) for image in cycle(images))


def build_training_jobs(args: argparse.Namespace, variant: str) -> Iterator[Job]:
    cfg = build_config(args, variant, *_STEP_SETTINGS)
    trainer = Trainer(cfg) if variant.startswith("ours") else None
    if trainer:
        trainer.resume_or_load(resume=False)
        return repeat(trainer.run_step)
    model = build_model(cfg).train()
    load_weights(model, read_checkpoint(cfg.MODEL.WEIGHTS))
    autocast = tune_stock(model, variant == "stock, tuned")
    step = partial(run_stock_step, model, autocast, Trainer.build_optimizer(cfg, model))
    batches = iter(Trainer.build_train_loader(cfg))
    return repeat(lambda: step(next(batches)))


def serve(args: argparse.Namespace, task: str, variant: str) -> None:
    """Run one job for each line of input, and print its seconds and the peak memory so far."""
    start = time.perf_counter()  # the first job's time includes loading the model
    jobs = (build_inference_jobs if task == "inference" else build_training_jobs)(args, variant)
    with EventStorage():
        for job in jobs:
            job()
            print(json.dumps([time.perf_counter() - start, get_peak_resident_bytes()]), flush=True)
            if not sys.stdin.readline():
                return
            start = time.perf_counter()


def measure(args: argparse.Namespace, task: str, variants: list[str]) -> dict[str, list[float]]:
    """Time `variants` round-robin, so that a drift in the machine's speed affects all equally.

    Args:
        task: "inference", or any other value for training steps.

    Returns:
        By variant: the mean seconds of a job, the seconds to the first result, and the peak bytes.
    """
    children: dict[str, Any] = {}
    rows = defaultdict(list)
    with ExitStack() as stack:
        # Each image is new, so the times include whatever a new size costs.
        for _ in range(args.images if task == "inference" else args.images // 2):
            for variant in variants:
                if variant in children:
                    print(file=children[variant].stdin, flush=True)
                else:
                    (write_onnx_file if "ONNX" in variant else write_model)(args, variant)
                    child_arguments = [
                        "--child",
                        task,
                        variant,
                        "--directory",
                        args.directory,
                        "--data",
                        args.data,
                    ]
                    child = subprocess.Popen(
                        [sys.executable, "-m", __package__, *sys.argv[1:], *child_arguments],
                        stdin=PIPE,
                        stdout=PIPE,
                        text=True,
                    )
                    children[variant] = stack.enter_context(child)
                rows[variant].append(json.loads(children[variant].stdout.readline()))
                time.sleep(0.25)  # OpenMP's threads spin for 0.2 s before they sleep
    return {
        variant: [statistics.mean(seconds for seconds, _ in row[2:]), row[0][0], row[-1][1]]
        for variant, row in rows.items()
    }


def get_peak_resident_bytes() -> int:
    # getrusage would include the parent's peak.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def compare(args: argparse.Namespace, task: str) -> None:
    """Print the tables of `task`: against stock and, unless `args.quick`, for each component."""
    variants = [*["stock, default"] * (not args.quick), "stock, tuned", "ours"]
    if task == "inference":
        variants += ["ours, no int8", "ours, fp32", "ONNX, fp32", "ONNX, int8"]
    rows = measure(args, task, variants)
    table = [
        [name, seconds, rows["stock, tuned"][0] / seconds, first_seconds, memory / 1e9]
        for name, (seconds, first_seconds, memory) in rows.items()
    ]
    print_table(table, [task, "seconds", "x tuned stock", "load and first, s", "peak GB"], _FORMATS)
    if not args.quick:
        rows = measure(args, task, ["ours", *list(VARIANTS)[-4:]])
        full_seconds, _, peak = rows.pop("ours")
        table = [[name, full_seconds - row[0], (peak - row[2]) / 1e9] for name, row in rows.items()]
        print_table(
            table, [f"{task}, against {full_seconds:.3f} s", "seconds saved", "GB saved"], _FORMATS
        )
