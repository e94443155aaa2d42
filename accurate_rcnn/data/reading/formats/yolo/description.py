"""The metadata of a YOLO directory: `data.yaml` and lists of class names."""

import posixpath
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import yaml

from .....errors import UserError
from .....utils.files import read_bytes
from ....limits import MAX_DIRECTORY_DEPTH, MAX_LABEL_FILE_BYTES
from ....paths import get_directory, get_stem, get_suffix, normalize_name, parse_split_name
from ...file_index import FileIndex
from ..labels import PARSE_ERRORS, parse_class_name

CLASS_LIST_STEMS = ("classes", "labels", "names", "predefined_classes")


class Description(NamedTuple):
    names: dict[int, str]  # of the classes, by number
    has_keypoints: bool  # after each box
    sixth_column: str | None  # "degrees", "radians" or "ignore"
    splits: dict[str, str]  # by directory or list file


def read_description(file_index: FileIndex) -> Description:
    """Read the YAML files and class lists in `file_index`. Raise `UserError` if they disagree."""
    names_by_file, has_keypoints, sixth_column = {}, False, None
    contents = _read_yaml_files(file_index, file_index.list_files(".yaml", ".yml"))
    for path, content in contents.items():
        try:
            if names := _parse_names(content.get("names") or []):
                names_by_file[path] = names
        except PARSE_ERRORS as error:
            raise UserError(f"Cannot read the class names in {path}: {error}") from None
        has_keypoints |= "kpt_shape" in content
        sixth_column = str(content.get("sixth_column", "")).lower() or sixth_column
        if sixth_column not in (None, "degrees", "radians", "ignore"):
            raise UserError(f"In {path}, sixth_column must be degrees, radians or ignore.")
    for path in file_index.list_files(".txt", ".names", ".labels"):
        if get_suffix(path) != ".txt" or get_stem(path).lower() in CLASS_LIST_STEMS:
            lines = list(map(str.strip, file_index.read_text(path).rstrip().splitlines()))
            if "" in lines:
                raise UserError(
                    f"Line {lines.index('') + 1} of {file_index.root / path} is blank, and tools "
                    "differ on whether it has a class number. Remove it, or give that class a name."
                )
            names_by_file[path] = dict(enumerate(map(parse_class_name, lines)))

    # LabelImg appends to a directory's list, so one list may be a prefix of another.
    longest_file = max(names_by_file, key=lambda path: len(names_by_file[path]), default="")
    for path, names in names_by_file.items():
        if not names.items() <= names_by_file[longest_file].items():
            message = f"{path} and {longest_file} name the classes differently. Keep one of them."
            raise UserError(message)
    splits = _require_equal_splits(file_index, contents)
    return Description(names_by_file.get(longest_file, {}), has_keypoints, sixth_column, splits)


def read_stated_splits(file_index: FileIndex) -> dict[str, str]:
    """Read the splits in `data.yaml` or `dataset.yaml`, for labels in another format than YOLO.

    Args:
        file_index: the files under the data directory.

    Returns:
        The split by directory or list file.
    """
    paths = file_index.list_files(".yaml", ".yml")
    paths = [path for path in paths if get_stem(path).lower() in ("data", "dataset")]
    return _require_equal_splits(file_index, _read_yaml_files(file_index, paths))


def _read_yaml_files(file_index: FileIndex, paths: list[str]) -> dict[str, dict[str, Any]]:
    contents = {}
    for path in paths:
        file = file_index.root / path
        try:
            # BaseLoader keeps every value as text, so a class may be called "no" or "007".
            content = yaml.load(read_bytes(file, MAX_LABEL_FILE_BYTES), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"Cannot read the class names and splits in {file}: {error}") from None
        if isinstance(content, dict):
            contents[path] = {key.lower(): value for key, value in content.items()}
    return contents


def _parse_names(names: Any) -> dict[int, str]:
    if isinstance(names, str):
        # Darknet names a class list, which `read_description` finds by itself.
        names = [] if get_suffix(names) in (".txt", ".names") else names.split(",")
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return dict(sorted((int(key), parse_class_name(name)) for key, name in pairs))


def _resolve_splits(file_index: FileIndex, file: str, content: dict[Any, Any]) -> dict[str, str]:
    """Return the split by path. A path stated for both `train` and `val` belongs to `train`."""
    directories = set(map(get_directory, file_index.images))
    ancestors = {x.as_posix() for path in directories for x in PurePosixPath(path).parents}
    known_paths = [*directories, *ancestors, *file_index.list_files(".txt")]
    paths_by_key = {normalize_name(path): path for path in known_paths}
    splits: dict[str, str] = {}
    root = content["path"] if isinstance(content.get("path"), str) else ""
    for key in ("train", "training", "val", "valid", "validation", "test", "testing"):
        value = content.get(key)
        for stated_path in value if isinstance(value, list) else [value]:
            if stated_path and isinstance(stated_path, str):
                path = posixpath.join(root, stated_path)
                candidates = _iterate_path_candidates(path, get_directory(file))
                if known_path := next(filter(None, map(paths_by_key.get, candidates)), None):
                    splits.setdefault(known_path, parse_split_name(key) or key)
    return splits


def _iterate_path_candidates(stated_path: str, base_directory: str) -> Iterator[str]:
    """Yield ever shorter suffixes of `stated_path`, which is often from another machine."""
    components = stated_path.replace("\\", "/").rstrip("/").split("/")[-MAX_DIRECTORY_DEPTH:]
    for start in range(len(components)):
        for base in (base_directory, ""):
            yield normalize_name(posixpath.normpath(posixpath.join(base, *components[start:])))


def _require_equal_splits(file_index: FileIndex, contents: dict[str, Any]) -> dict[str, str]:
    """Return the splits that all files state. Merged cross-validation folds would leak images."""
    splits_by_file = {file: _resolve_splits(file_index, file, contents[file]) for file in contents}
    first_file = next(filter(splits_by_file.get, splits_by_file), "")
    for file, splits in splits_by_file.items():
        if splits and splits != splits_by_file[first_file]:
            raise UserError(f"{first_file} and {file} name different splits. Keep one of them.")
    return splits_by_file.get(first_file, {})
