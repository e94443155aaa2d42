"""Train a model on labelled images, with settings that suit them."""

import time
from argparse import ArgumentParser, Namespace

from . import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_data(parser, required=False)
    parser.add_argument(
        "--val",
        type=options.parse_path,
        help="validation data (default: the data's own split, or a held-out fifth)",
    )
    options.add_classes(parser)
    options.add_output(parser, "the run directory")
    parser.add_argument("--config", help="a config's name or file (default: by device)")
    parser.add_argument(
        "--epochs", type=options.parse_positive, help="default: by the size of the data"
    )
    parser.add_argument(
        "--minutes",
        type=options.parse_positive_number,
        help="a time budget for the whole command, to which the schedule is fitted",
    )
    options.add_tile(parser, "train on crops and validate on tiles", "by the objects' size")
    parser.add_argument("--resume", action="store_true", help="continue the run in --output")
    parser.add_argument(
        "--num-gpus", type=options.parse_positive, default=1, help="on a CPU: processes"
    )
    options.add_device(parser)
    options.add_imports(parser)
    options.add_overrides(parser)


def run(args: Namespace) -> None:
    start_time = time.monotonic()  # importing torch takes a part of `--minutes`
    from .. import api

    api.train(**vars(args), start_time=start_time)
