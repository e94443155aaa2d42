"""Write a model as one ONNX file, and check it in ONNX Runtime."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UserError, escape_control_characters
from . import options

if TYPE_CHECKING:
    from ..data.records import Split
    from ..inference.detector import Detector

_MAX_SIDE = 16384
_LARGE_LOSS = 1.0  # AP


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)[xX](\d+)", text)
    if not match or not all(1 <= int(side) <= _MAX_SIDE for side in match.groups()):
        raise ArgumentTypeError(
            f"{text!r} is not HEIGHTxWIDTH with sides from 1 to {_MAX_SIDE}, such as 480x640"
        )
    return int(match[1]), int(match[2])


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_output(parser, "FILE.onnx")
    parser.add_argument(
        "--threshold", type=float, help="the lowest score to return (default: 0.05)"
    )
    parser.add_argument(
        "--box-masks",
        action="store_true",
        help="return 28x28 probabilities in each box, not masks of the image's size",
    )
    parser.add_argument("--image", action="append", default=[], help="also check on this image")
    parser.add_argument(
        "--size",
        type=parse_size,
        metavar="HxW",
        help="fix the input's height and width, for OpenVINO and TensorRT",
    )
    parser.add_argument(
        "--precision",
        choices=["fp32", "int8"],
        default="fp32",
        help="int8 is calibrated and scored on the validation images of --data, or of the run",
    )
    options.add_data(parser, required=False)
    options.add_model_options(parser)


def run(args: Namespace) -> None:
    if args.output.suffix.lower() != ".onnx":
        raise UserError(f"--output is {args.output}; give a file name that ends in .onnx.")
    if args.data and args.precision != "int8":
        raise UserError("--data is for --precision int8. To check an fp32 file, give --image.")
    from ..data.images.decoding import read_image
    from ..export import export_onnx
    from ..inference.detector import Detector
    from ..utils.log import configure_logging
    from ..utils.output_directory import require_writable

    require_writable(args.output.parent)
    with configure_logging(None):
        # The file is the same for every device, and the check needs the exact path.
        detector = Detector.load(
            args.model, args.config, threshold=args.threshold, device="cpu", precision="fp32"
        )
        images = [read_image(path, 1, detector.cfg.INPUT.PIXEL_RANGE) for path in args.image]
        split = _read_validation_split(args, detector) if args.precision == "int8" else None
        summary = export_onnx(detector, args.output, images, not args.box_masks, args.size, split)
    print(
        f"Wrote {escape_control_characters(str(args.output))}. ONNX Runtime agrees with the model"
        f"{' in fp32' if split else ''}, compared on {summary.compared_count} detections."
    )
    if comparison := summary.int8_comparison:
        for task, exact in comparison.exact.items():
            name, quantized = {"bbox": "box", "segm": "mask"}[task], comparison.approximate[task]
            print(
                f"int8 loses {exact - quantized:.2f} {name} AP on {comparison.image_count} "
                f"validation images: {exact:.2f} in fp32, {quantized:.2f} in int8."
            )
        if comparison.loss > _LARGE_LOSS:
            print("That loss is large. Unless speed matters more, export without --precision int8.")


def _read_validation_split(args: Namespace, detector: "Detector") -> "Split":
    from ..data.catalog import parse_name
    from ..data.reading.merging import split_paths
    from ..data.selection import read_test_data
    from ..data.splits.access import build_split

    paths, split_name = args.data, None
    if not paths:
        run_data = next(filter(None, map(parse_name, detector.cfg.DATASETS.TEST)), None)
        paths = [Path(path) for path in split_paths(run_data[0])] if run_data else []
        if not run_data or not all(path.exists() for path in paths):
            raise UserError("--precision int8 needs labelled validation images. Give --data.")
        split_name = run_data[1]
    split = build_split(*read_test_data(paths, split_name, detector.history))
    split.require_shared_classes(detector.class_names)
    return split
