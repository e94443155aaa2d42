"""Logging: this package's messages to the console, and all messages to a file."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from ..errors import UserError, escape_control_characters

# A child of Detectron2's logger, so that a script which configures only that one shows it too.
logger = logging.getLogger("detectron2.accurate_rcnn")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        lines = map(escape_control_characters, record.getMessage().split("\n"))
        tqdm.write("\n".join(lines), file=sys.stdout)
        sys.stdout.flush()


@contextmanager
def configure_logging(file: Path | None, console: bool = True) -> Iterator[None]:
    """Attach log handlers for the duration of the block.

    Args:
        file: receives this package's and the libraries' messages and all warnings. None discards
            them.
        console: whether this package's messages are also printed to stdout.
    """
    file_handler: logging.Handler = logging.NullHandler()
    try:
        if file:
            file_handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from None
    file_handler.setFormatter(
        logging.Formatter("[%(asctime)s %(name)s] %(message)s", "%m/%d %H:%M:%S")
    )
    routes: list[tuple[logging.Logger, logging.Handler]] = [
        (logging.getLogger(name), file_handler)
        for name in ("detectron2", "fvcore", "iopath", "py.warnings")
    ]
    routes.append((logger, _ConsoleHandler() if console else logging.NullHandler()))
    levels = [source_logger.level for source_logger, _ in routes]
    for source_logger, handler in routes:
        source_logger.setLevel(logging.INFO)
        source_logger.addHandler(handler)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        for (source_logger, handler), level in zip(routes, levels):
            source_logger.removeHandler(handler)
            source_logger.setLevel(level)
        file_handler.close()


def suppress_telemetry_error() -> None:
    """Filter out the harmless traceback that iopath logs when Detectron2 first opens a file."""
    logging.getLogger("iopath.common.file_io").addFilter(_is_not_telemetry)


def _is_not_telemetry(record: logging.LogRecord) -> bool:
    return "telemetry" not in str(record.msg)
