"""Draw a small data set, then train, evaluate, predict and export on it."""

import shlex
from argparse import ArgumentParser, Namespace
from itertools import count
from pathlib import Path

from ..errors import UserError
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_output(parser, "the run directory (default: runs/demo)", required=False)
    options.add_device(parser)


def run(args: Namespace) -> None:
    from ..data.shapes import draw_shapes
    from ..engine.run_directory import RunDirectory
    from ..utils.output_directory import claim_paths
    from . import main

    names = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in count(1))
    output = args.output or next(name for name in names if not name.exists())
    if RunDirectory(output).contains_run():
        raise UserError(f"{output} holds a run already. Choose another --output.")
    claim_paths(output, ["data", "model.onnx"])
    data, model = output / "data", output
    draw_shapes(data, {"train": 240, "val": 40, "test": 12})

    device = ["--device", args.device] if args.device else []
    config_options = ["--config", "finetune/accurate_rcnn_R_18_FPN", "--epochs", "4"]
    for command in (
        ["train", "--data", data, "--output", output, *config_options, *device],
        ["predict", model, data / "test", "--output", output / "predictions", *device],
        ["export", model, "--output", output / "model.onnx", "--image", data / "test" / "0.jpg"],
    ):
        words = list(map(str, command))
        print(f"\n$ accurate-rcnn {shlex.join(words)}", flush=True)
        main(words)
    print(f"\nThe results are in {output}. Open {output / 'report.html'} in a browser.")
