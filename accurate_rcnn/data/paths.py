"""Parsing of relative POSIX paths: components, suffixes and split names."""

import os
import re
import unicodedata
from functools import lru_cache

IMAGE_SUFFIXES = frozenset(
    [".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".tif", ".tiff"]
    + [".avif", ".bmp", ".gif", ".pgm", ".ppm", ".webp"]
)
# Images that are reported, since they cannot be decoded.
UNSUPPORTED_SUFFIXES = frozenset(
    [".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jp2", ".jxl", ".nef"]
)
_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def get_stem(path: str) -> str:
    return os.path.splitext(path.rpartition("/")[2])[0]


def get_directory(path: str) -> str:
    return path.rpartition("/")[0]


def normalize_name(text: str) -> str:
    """Return `text` case-folded and in NFC, since macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", text).casefold()


def parse_split_name(word: str) -> str | None:
    """Return "train", "val", "trainval" or "test" for a `word` such as "Valid", else None."""
    return _SPLIT_WORDS.get(word.lower())


@lru_cache(maxsize=4096)
def infer_split(path: str) -> str | None:
    """Return the split in the outermost component of `path` that names one, as `train2017` does."""
    for component in path.split("/"):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", component)
        splits = {split for word in words if (split := parse_split_name(word))}
        if splits == {"train", "val"}:
            return "trainval"
        if len(splits) == 1:
            return splits.pop()
    return None
