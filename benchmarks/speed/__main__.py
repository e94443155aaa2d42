"""Time Accurate R-CNN beside stock Detectron2, on the GPU if there is one."""

import argparse
import tempfile
from pathlib import Path

from accurate_rcnn.config import load_config
from accurate_rcnn.data.shapes import draw_shapes
from accurate_rcnn.utils.log import configure_logging

from . import commands, interfaces, loader, steps, turns
from .variants import describe_hardware

CPU_TASKS = ["inference", "training", "loader", "interfaces"]
GPU_TASKS = ["inference", "training", "loader", "commands"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="COCO-Detection/accurate_rcnn_R_50_FPN_1x")
    parser.add_argument("--data", help="DIRECTORY:SPLIT (default: drawn images of 640x427)")
    parser.add_argument("--images", type=int, help="default: 48 on a GPU and 16 on a CPU")
    parser.add_argument(
        "--tasks",
        nargs="+",
        choices=[*CPU_TASKS, "commands"],
        help="by default, commands is only for a GPU",
    )
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--overrides", nargs="+", default=[], metavar="KEY VALUE")
    parser.add_argument(
        "--quick", action="store_true", help="CPU: leave out untuned stock and each part's cost"
    )
    parser.add_argument(
        "--batch-sizes", nargs="+", type=int, help="time Faster and Mask R-CNN (GPU default: 2 8)"
    )
    parser.add_argument("--profile", action="store_true", help="GPU: list our slowest kernels")
    parser.add_argument(
        "--command-images", type=int, help="images or steps of a command (GPU: 400, CPU: 1,000)"
    )
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--directory", help=argparse.SUPPRESS)
    return parser.parse_args()


def run_tasks(args: argparse.Namespace, device: str) -> None:
    print(f"{args.config} on {describe_hardware(device)}", flush=True)
    for task in args.tasks or (CPU_TASKS if device == "cpu" else GPU_TASKS):
        if task == "loader":
            loader.measure(args)
        elif task == "interfaces":
            interfaces.measure(args)
        elif task == "commands":
            commands.compare(args)
        else:
            (steps if args.batch_sizes else turns).compare(args, task)


def main() -> None:
    args = parse_arguments()
    device = load_config(args.config, args.overrides).MODEL.DEVICE
    args.images = args.images or (16 if device == "cpu" else 48)
    args.command_images = args.command_images or (1000 if device == "cpu" else 400)
    args.batch_sizes = args.batch_sizes or (None if device == "cpu" else [2, 8])
    with configure_logging(None, console=not args.child and device != "cpu"):
        if args.child:
            turns.serve(args, *args.child)
            return
        with tempfile.TemporaryDirectory() as args.directory:
            if not args.data:
                draw_shapes(Path(args.directory, "data"), {"train": 2 * args.images}, (640, 427))
                args.data = f"{args.directory}/data:train"
            run_tasks(args, device)


if __name__ == "__main__":
    main()
