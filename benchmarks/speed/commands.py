"""Whole commands on drawn images, from the start of their process to its end."""

import json
import math
import os
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from accurate_rcnn.data.shapes import draw_shapes

from .variants import build_config, print_table, write_model

ROOT = Path(__file__).parent.parent.parent
_BATCH_SIZE = 8


def run_python(*words: Any) -> str:
    """Return the output of a Python process with the arguments `words`, which must succeed."""
    process = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if process.returncode or "MODEL.BACKEND torch" in process.stdout:
        raise SystemExit(f"{words} failed:\n{process.stdout[-2000:]}{process.stderr[-2000:]}")
    return process.stdout


def time_command(*words: Any) -> float:
    start = time.perf_counter()
    run_python(*words)
    return time.perf_counter() - start


def add_coco_fields(path: Path) -> None:
    """pycocotools needs these fields, which the drawn labels lack."""
    content = json.loads(path.read_bytes())
    for annotation in content["annotations"]:
        annotation |= {"iscrowd": 0, "area": math.prod(annotation["bbox"][2:])}
    path.write_text(json.dumps(content | {"info": {}}))


def compare(args: Namespace) -> None:
    data, image_count = Path(args.directory, "command_data"), args.command_images
    draw_shapes(data, {"train": min(image_count, 64), "val": image_count}, (640, 427))
    add_coco_fields(data / "val" / "annotations.json")
    settings = {
        "DATASETS.TRAIN": f"{data}:train",
        "SOLVER.IMS_PER_BATCH": _BATCH_SIZE,
        "SOLVER.MAX_ITER": image_count,
        "SOLVER.WARMUP_ITERS": 0,
        "SOLVER.STEPS": (),
        "DATALOADER.NUM_WORKERS": min(os.cpu_count() or 1, 12),
    }
    overrides = [word for pair in settings.items() for word in pair]
    seconds = {}
    for variant in ("stock, tuned", "ours"):
        write_model(args, variant, *overrides)
        cfg, output = build_config(args, variant, *overrides), Path(args.directory, variant[:4])
        cfg.OUTPUT_DIR = str(output)
        config_path = Path(args.directory, "config.yaml")
        config_path.write_text(cfg.dump())
        cli = "-m", "accurate_rcnn"
        options = "--device", cfg.MODEL.DEVICE, "--output"
        predict = *cli, "predict", cfg.MODEL.WEIGHTS, data / "val", "--threshold", 0.05, "--no-draw"
        commands = {
            "train": [ROOT / "train_net.py", "--config-file", config_path],
            "evaluate": [*cli, "evaluate", cfg.MODEL.WEIGHTS, "--data", data, *options, output],
            "predict": [*predict, *options, output / "predictions"],
        }
        for name, words in commands.items():
            stock_words = ["-m", f"{__package__}.stock_commands", name, config_path, data]
            seconds[variant, name] = time_command(*(words if variant == "ours" else stock_words))
    sizes = {"train": f"{image_count} steps of {_BATCH_SIZE} images"}
    rows = [
        [f"{name}, {sizes.get(name, f'{image_count} images')}", stock, ours, stock / ours]
        for name in commands
        for stock, ours in [(seconds["stock, tuned", name], seconds["ours", name])]
    ]
    print_table(rows, ["command", "stock, s", "ours, s", "x stock"])
