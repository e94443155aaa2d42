"""Rank likely errors in the labels, with a model's help."""

from argparse import ArgumentParser, Namespace

from . import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_data(parser)
    parser.add_argument("--split", default="all", help="train, val, test or all (default: all)")
    options.add_output(parser)
    options.add_model_options(parser)


def run(args: Namespace) -> None:
    from ..review.audit import audit_labels

    audit_labels(args.model, args.data, args.output, args.split, args.config, args.device)
