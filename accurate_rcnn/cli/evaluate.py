"""Score a model, or a COCO results file, and write a report."""

from argparse import ArgumentParser, Namespace

from ..errors import UserError
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument(
        "--results", type=options.parse_path, help="COCO results, or a predictions.json"
    )
    options.add_data(parser)
    parser.add_argument("--split", help="train, val, test or all (default: val)")
    options.add_classes(parser)
    options.add_output(parser)
    parser.add_argument(
        "--threshold", type=float, help="for precision, recall and the errors (default: best F1)"
    )
    options.add_tile(parser, "also detect in overlapping tiles", "as the model was trained")
    options.add_model_options(parser)
    options.add_precision(parser)
    options.add_overrides(parser)


def run(args: Namespace) -> None:
    if bool(args.model) == bool(args.results):
        raise UserError("Give either a MODEL or --results FILE.")
    if args.results and args.tile:
        raise UserError("--tile applies to a MODEL, and not to --results.")
    from .. import api

    if args.results:
        settings = {"split": args.split, "classes": args.classes, "threshold": args.threshold}
        api.evaluate_results(args.results, args.data, args.output, **settings)
    else:
        api.evaluate(**{name: value for name, value in vars(args).items() if name != "results"})
