"""Arguments that several commands share."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from pathlib import Path

from ..data.reading.class_selection import split_class_list

MODEL_HELP = "a checkpoint, a run directory for its best model, or coco"


def parse_path(text: str) -> Path:
    if not text:
        raise ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def parse_positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_non_negative(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not 0 or a whole number above it")
    return int(text)


def parse_positive_number(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number above 0")


def add_tile(parser: ArgumentParser, purpose: str, default: str) -> None:
    parser.add_argument(
        "--tile",
        type=parse_non_negative,
        metavar="N",
        help=f"{purpose} of N pixels, for small objects; 0 for none (default: {default})",
    )


def add_data(parser: ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--data",
        action="append",
        required=required,
        type=parse_path,
        help="a directory of labelled images, or a file that lists them; repeat it to merge",
    )


def add_classes(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--classes",
        action="extend",
        default=[],
        type=split_class_list,
        metavar="NAME,NEW=OLD",
        help="the classes to keep; NEW=OLD renames one, or merges several",
    )


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_imports(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        action="append",
        default=[],
        dest="imports",
        metavar="MODULE",
        help="a module or Python file that registers components or has add_NAME_config(cfg)",
    )


def add_model_options(parser: ArgumentParser) -> None:
    add_imports(parser)
    parser.add_argument("--config", help="the config of a stock Detectron2 checkpoint")
    add_device(parser)


def add_precision(parser: ArgumentParser) -> None:
    parser.add_argument("--precision", help="fp32 for the exact path (default: the fastest one)")


def add_output(parser: ArgumentParser, purpose: str = "a directory", required: bool = True) -> None:
    parser.add_argument("--output", required=required, type=parse_path, help=purpose)


def add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY VALUE", help="config overrides"
    )
