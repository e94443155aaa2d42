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
# Words that describe files and not their subject, as in `test_images` and unlike `test_tubes`.
_GENERIC_WORD = re.compile(
    r"(image|img|photo|pic|picture|frame|sample|label|annotation|annot|ann|anno|mask|instance|file"
    r"|data|dataset|set|subset|split|fold|folder|dir|part|list|json|xml|csv|txt)s?|bbox|box(es)?|gt"
    r"|batch|coco|voc|yolo|cvat|via|dev|default|new|old|final|full|mini|public|private|[a-z]"
)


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


def list_specific_words(name: str) -> list[str]:
    """Split a file or directory name into words, without numbers and generic words.

    Args:
        name: one path component, such as "CarsTestset2017".

    Returns:
        The lower-case words, such as ["cars", "test"].
    """
    words = map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return [
        re.sub(r"(?<=.)(set|data|images)$", "", word)
        for word in words
        if not _GENERIC_WORD.fullmatch(word)
    ]


@lru_cache(maxsize=4096)
def infer_split(path: str) -> str | None:
    """Return the split in the outermost component of `path` that names one, as `train2017` does."""
    for component in path.split("/"):
        splits = set(filter(None, map(parse_split_name, list_specific_words(component))))
        if splits == {"train", "val"}:
            return "trainval"
        if len(splits) == 1:
            return splits.pop()
    return None
