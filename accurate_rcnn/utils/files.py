"""Atomic writes and size-limited reads, which raise a `UserError` that names the file."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ..errors import UserError

MAX_JSON_BYTES = 2 * 2**30


@contextmanager
def atomic_write(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Yield a temporary file, opened with `mode`, that replaces `path` once written and synced."""
    temporary_path = path.with_name(f".{path.name}.partial")
    text_options = (
        {} if "b" in mode else {"encoding": "utf-8", "newline": "", "errors": "backslashreplace"}
    )
    try:
        with open(temporary_path, mode, **text_options) as file:  # type: ignore[call-overload]
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Files written earlier are intact."
        ) from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


@contextmanager
def open_appender(path: Path, head: str, tail: str = "") -> Iterator[Callable[[str], None]]:
    """Create a file that is complete, including `tail`, after every append.

    Args:
        path: the file to create or overwrite.
        head: the initial text.
        tail: the text that always ends the file, such as the closing bracket of a JSON array.

    Returns:
        A context manager for a function that inserts text before `tail`.
    """
    size = 0

    def write_at(position: int, content: bytes) -> None:
        while content:
            written_count = os.pwrite(file.fileno(), content, position)
            position, content = position + written_count, content[written_count:]

    def append(text: str) -> None:
        nonlocal size
        content = text.encode(errors="backslashreplace")
        try:
            write_at(size, content + tail.encode())
            size += len(content)
        except BaseException as error:
            # This needs no further space, so a full disk keeps what was appended before.
            write_at(size, tail.encode())
            file.truncate(size + len(tail.encode()))
            if isinstance(error, OSError):
                raise UserError(f"Cannot write {path}: {error.strerror}.") from error
            raise

    with open(path, "wb", buffering=0) as file:
        append(head)
        yield append
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the content of the regular file `path`, which may have at most `limit` bytes."""
    try:
        if (size := path.stat().st_size) > limit:
            raise UserError(f"{path} has {size:,} bytes; the limit is {limit:,}.")
        if not path.is_file():  # reading a FIFO would wait for a writer
            raise UserError(f"{path} is not a regular file.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> Any:
    content = read_bytes(path, limit)
    try:
        return json.loads(content)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be read.") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Export it again.") from None


def read_text(path: Path, limit: int) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
