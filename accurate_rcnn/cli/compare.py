"""Score runs on the images that none of them trained on, and tell differences from noise."""

from argparse import ArgumentParser, Namespace

from ..errors import UserError
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help=f"{options.MODEL_HELP}; the first is the baseline"
    )
    options.add_data(parser, required=False)
    parser.add_argument("--split", help="of --data: train, val, test or all (default: val)")
    options.add_output(parser)
    options.add_imports(parser)
    options.add_device(parser)


def run(args: Namespace) -> None:
    if len(args.runs) < 2:
        raise UserError("Give at least two runs. To score one, use `accurate-rcnn evaluate`.")
    if args.split and not args.data:
        raise UserError("--split needs --data. Without both, the runs' validation sets are used.")
    from ..review.compare import compare_runs

    compare_runs(args.runs, args.output, args.data or (), args.split, args.device)
