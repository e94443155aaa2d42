"""The manifest of generated files in an output directory.

Only files in the manifest are overwritten, and they are not read as data.
"""

import json
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import UserError, format_names

MANIFEST_NAME = ".accurate-rcnn"
DRAWING_DIRECTORY = "drawn"
DRAFT_NAME, DRAFT_IMAGE_DIRECTORY = "labels.coco.json", "draft_images"
REPORT_NAMES = ("evaluation.json", "report.html")
RUN_NAMES = ("config.yaml", "check.json", "split.json", "inference", *REPORT_NAMES)
LOG_NAMES = ("log.txt", "metrics.json")
PREDICTION_NAMES = ("predictions.json", "predictions.csv", DRAFT_NAME)
# Data loader workers hold the lock for up to five seconds after their parent is killed.
_LOCK_TIMEOUT_SECONDS = 7


def require_writable(directory: Path) -> None:
    """Create `directory`, and raise `UserError` if no file can be written in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UserError(
            f"Cannot write in the directory {directory}: {error.strerror}. "
            "Choose another output directory."
        ) from error


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and hold an exclusive lock on it for the duration of the block."""
    require_writable(directory)
    try:
        with FileLock(directory / ".lock", timeout=_LOCK_TIMEOUT_SECONDS):
            yield
    except Timeout:
        raise UserError(
            f"Another run is using {directory}. Wait for it, or choose another directory."
        ) from None


def list_generated_paths(directory: Path) -> set[str]:
    """Return the relative paths in `directory`'s manifest, which has one JSON string a line."""
    if not (manifest := directory / MANIFEST_NAME).is_file():
        return set()
    if lines := manifest.read_bytes().splitlines():
        return {json.loads(line) for line in lines if line.endswith(b'"') and line != b'"'}
    # Up to 0.3.0 the manifest was empty, and implied every file that a command writes.
    if directory.name == DRAWING_DIRECTORY:
        paths = (path for path in directory.rglob("*") if path.suffix in (".jpg", ".mp4"))
        return {path.relative_to(directory).as_posix() for path in paths}
    partial_names = (f"partial_{name}" for name in PREDICTION_NAMES)
    return {*RUN_NAMES, *LOG_NAMES, *PREDICTION_NAMES, *partial_names}


def claim_paths(directory: Path, paths: Collection[str], may_exist: bool = False) -> None:
    """Add `paths` to the manifest, so that later commands may overwrite them.

    Args:
        directory: the output directory, which is created if necessary.
        paths: relative to `directory`.
        may_exist: whether to accept existing files that are not in the manifest.

    Raises:
        UserError: if such a file exists and `may_exist` is False.
    """
    require_writable(directory)
    generated_paths = list_generated_paths(directory)
    new_paths = [path for path in paths if path not in generated_paths]
    existing_paths = [path for path in new_paths if (directory / path).exists()]
    if existing_paths and not may_exist:
        raise UserError(
            f"{directory} has {format_names(existing_paths)}, which would be overwritten. "
            "Move that, or choose another output directory."
        )
    if new_paths:
        manifest = directory / MANIFEST_NAME
        is_empty = not manifest.exists() or not manifest.stat().st_size
        implied_paths = sorted(generated_paths) if is_empty else []
        _append_to_manifest(directory, implied_paths + new_paths)


def _append_to_manifest(directory: Path, paths: list[str]) -> None:
    # The newline comes first, so that a line truncated by a full disk stays separate.
    with open(directory / MANIFEST_NAME, "a", encoding="ascii") as file:
        file.write("".join(f"\n{json.dumps(path)}" for path in paths))


class DrawingDirectory:
    """`drawn/` in an output directory. The constructor deletes the files in its manifest."""

    def __init__(self, output_directory: Path) -> None:
        self.path = output_directory / DRAWING_DIRECTORY
        for name in list_generated_paths(self.path):
            if (path := self.path / name).resolve().is_relative_to(self.path.resolve()):
                path.unlink(missing_ok=True)
        (self.path / MANIFEST_NAME).unlink(missing_ok=True)

    def claim_path(self, name: str, suffix: str) -> Path:
        """Return `name + suffix` as a path, with underscores added until unused, and record it."""
        while (path := self.path / (name + suffix)).exists():
            name += "_"
        path.parent.mkdir(parents=True, exist_ok=True)
        _append_to_manifest(self.path, [name + suffix])
        return path
