"""Detect objects in images, directories, videos or a camera's frames."""

import os
import re
from argparse import ArgumentParser, Namespace
from typing import Any

from ..errors import UserError, escape_control_characters
from . import options

_CONFIG_KEY = re.compile(r"[A-Z][A-Z0-9_]*(\.[A-Z][A-Z0-9_]*)*")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="images, videos or directories, or one camera index; then KEY VALUE config overrides",
    )
    options.add_output(parser)
    parser.add_argument(
        "--threshold", type=float, help="the lowest score (default: the model's own)"
    )
    options.add_tile(parser, "also detect in overlapping tiles", "as the model was trained")
    parser.add_argument(
        "--class",
        action="append",
        dest="classes",
        metavar="NAME",
        help="keep only this class; repeat it for several",
    )
    parser.add_argument(
        "--coco", action="store_true", help="also write draft labels, to correct and train on"
    )
    parser.add_argument("--no-draw", action="store_true", help="write no drawn images or videos")
    options.add_model_options(parser)
    options.add_precision(parser)


def run(args: Namespace) -> None:
    from ..inference.media.inputs import find_inputs

    if args.tile and args.tile < 32:
        raise UserError("--tile is a tile's side in pixels, at least 32, or 0 for no tiling.")
    paths, overrides = _split_overrides(args.inputs)
    inputs = find_inputs(paths)

    from ..engine.interrupts import handle_stop_signals, raise_interrupted
    from ..inference.detector import Detector
    from ..inference.predict import predict_files
    from ..utils.log import configure_logging
    from ..utils.output_directory import lock_directory

    has_threshold_key = any(key.endswith(".SCORE_THRESH_TEST") for key in overrides[::2])
    default_threshold = None if has_threshold_key else "recommended"
    threshold: Any = default_threshold if args.threshold is None else args.threshold
    settings = {"device": args.device, "precision": args.precision, "overrides": overrides}
    with (
        lock_directory(args.output),
        configure_logging(None),
        handle_stop_signals(raise_interrupted),
    ):
        detector = Detector.load(args.model, args.config, threshold=threshold, **settings)
        if inputs[0].is_camera:
            print(f"Reading camera {inputs[0].camera_index}. Stop with Ctrl-C.", flush=True)
        counts = predict_files(
            detector, inputs, args.output, args.tile, args.classes, not args.no_draw, args.coco
        )
    if not counts["images"]:
        raise UserError(f"No input could be read. {args.output / 'predictions.json'} says why.")
    unreadable = f" {count:,} files could not be read." if (count := counts["unreadable"]) else ""
    print(
        f"Found {counts['objects']:,} objects in {counts['images']:,} images at threshold "
        f"{detector.threshold:g}.{unreadable} The results are in "
        f"{escape_control_characters(str(args.output))}"
    )


def _split_overrides(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the inputs and the KEY VALUE pairs in `words`. An existing path is never a key."""
    from ..inference.media.inputs import has_input_suffix

    for index, word in enumerate(words[1:], 1):
        if _CONFIG_KEY.fullmatch(word) and not (os.path.lexists(word) or has_input_suffix(word)):
            return words[:index], words[index:]
    return words, []
