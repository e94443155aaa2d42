"""The `accurate-rcnn` command. Each subcommand imports what it needs only when it runs."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from ..errors import exit_on_user_error
from ..plugins import import_plugins
from . import audit, check, compare, demo, evaluate, export, predict, train

_COMMANDS = {
    "check": check,
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "audit": audit,
    "compare": compare,
    "export": export,
    "demo": demo,
}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    description = "Train and use an object detector."
    parser = argparse.ArgumentParser("accurate-rcnn", description=description)
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
    if words[:1] == ["--version"]:
        print(f"{parser.prog} {version('accurate-rcnn')}")
        parser.exit()
    if not words or words[0] not in _COMMANDS:
        parser.parse_args(words)  # prints the help or the error, and exits
    args = subparsers.choices[words[0]].parse_intermixed_args(words[1:])
    with exit_on_user_error(), warnings.catch_warnings():
        # `MAX_PIXELS` replaces Pillow's size warning, and bad metadata leaves the pixels intact.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        import_plugins(getattr(args, "imports", ()))
        _COMMANDS[words[0]].run(args)
