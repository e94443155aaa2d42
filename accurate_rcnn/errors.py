"""`UserError`, and the formatting and reporting of errors that the user can fix."""

import io
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_OUT_OF_MEMORY_PATTERN = re.compile("out of memory|allocate memory|bad_alloc")


class UserError(ValueError):
    """The message names the file or key and the remedy. Commands print it and exit with 2."""


def format_names(names: Iterable[object], limit: int = 6) -> str:
    """Join the first `limit` of `names` with commas, and append the count of the others."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def describe_missing_module(error: ModuleNotFoundError) -> str:
    """Return the message of `error`, with install instructions for Detectron2 or torch."""
    if str(error.name).partition(".")[0] not in ("detectron2", "torch", "torchvision"):
        return str(error)
    return (
        f"{error}. Accurate R-CNN needs Detectron2, which is not on PyPI. Install it with "
        "`conda install -c conda-forge detectron2`, or run `make env` in a clone of this project."
    )


def escape_control_characters(text: str) -> str:
    """Return `text` with non-printable characters escaped, for display in a terminal."""
    return "".join(
        character if character.isprintable() or character == "\u3000" else repr(character)[1:-1]
        for character in text
    )


@contextmanager
def report_out_of_memory() -> Iterator[None]:
    """Convert an out-of-memory error to a `UserError` that names the config keys to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch has an exception type for this only on a GPU.
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY_PATTERN.search(str(error)):
            raise
        raise UserError(
            "There is not enough memory. Lower INPUT.MIN_SIZE_TRAIN and INPUT.MIN_SIZE_TEST, or "
            "in training raise SOLVER.ACCUMULATE_STEPS, which keeps the batch size."
        ) from error


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Print a user error without a traceback and exit with status 2. Ctrl-C exits with 130."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a name's characters
    try:
        with report_out_of_memory():
            yield
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except (UserError, OSError, ModuleNotFoundError) as error:
        text = describe_missing_module(error) if isinstance(error, ModuleNotFoundError) else error
        lines = map(escape_control_characters, str(text).splitlines())
        print("error:", "\n".join(lines), file=sys.stderr)
        raise SystemExit(2) from None
