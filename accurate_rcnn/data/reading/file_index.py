"""An index of the files under a data directory, by file type."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ...errors import UserError
from ...utils.files import read_text
from ...utils.output_directory import (
    DRAFT_IMAGE_DIRECTORY,
    DRAFT_NAME,
    MANIFEST_NAME,
    list_generated_paths,
)
from ..images.decoding import is_label_image
from ..limits import MAX_DIRECTORY_DEPTH, MAX_LABEL_FILE_BYTES
from ..paths import IMAGE_SUFFIXES, get_directory, get_stem, get_suffix, normalize_name
from .names import NameIndex, get_directory_key

MASK_DIRECTORY = re.compile(r".*(mask|segmentation|instance).*|labels?|annotations?|gt")
VOC_MASK_DIRECTORIES = "segmentationclass", "segmentationobject"
MASK_NAME_SUFFIX = re.compile(r"[-_. ](masks?|instances?|labels?|seg|gt)$", re.IGNORECASE)


def walk_files(root: Path) -> Iterator[str]:
    """Yield file paths relative to `root` in sorted order, without hidden or generated files."""
    # A draft from `predict` is data if `root` is the directory that contains it.
    generated_paths = list_generated_paths(root) - {DRAFT_NAME, DRAFT_IMAGE_DIRECTORY}

    def walk_directory(directory: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        if (real_path := os.path.realpath(directory)) in ancestors:
            return
        if len(ancestors) > MAX_DIRECTORY_DEPTH:
            raise UserError(f"{directory} is more than {MAX_DIRECTORY_DEPTH} directories deep.")
        try:
            entries = sorted((entry.name, entry.is_dir()) for entry in os.scandir(directory))
        except OSError as error:
            raise UserError(f"Cannot read the directory {directory}: {error.strerror}.") from None
        if ancestors and (MANIFEST_NAME, False) in entries:
            generated_paths.update(prefix + path for path in list_generated_paths(Path(directory)))
        for name, is_directory in entries:
            if name.startswith(".") or name == "__MACOSX" or prefix + name in generated_paths:
                continue
            if is_directory:
                path = os.path.join(directory, name)
                yield from walk_directory(path, f"{prefix}{name}/", (*ancestors, real_path))
            else:
                yield prefix + name

    return walk_directory(str(root), "", ())


class FileIndex:
    """The files under `root`. All paths are relative to `root`.

    Attributes:
        images: the input images.
        masks: the images whose pixel values are labels.
        name_index: a lookup of `images` by name.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_suffix = defaultdict(list)
        for path in walk_files(root):
            file_type = get_suffix(path)
            self._by_suffix["image" if file_type in IMAGE_SUFFIXES else file_type].append(path)
        self.masks = self._find_masks()
        mask_paths = set(self.masks)
        self.images = [path for path in self._by_suffix["image"] if path not in mask_paths]
        self.name_index = NameIndex(self.images)

    def list_files(self, *suffixes: str) -> list[str]:
        """Return the paths of the non-image files that have one of the lower-case `suffixes`."""
        return [path for file_type in suffixes for path in self._by_suffix.get(file_type, [])]

    def read_text(self, path: str) -> str:
        """Return the text of the label file or list `path`, within the size limit for those."""
        return read_text(self.root / path, MAX_LABEL_FILE_BYTES)

    def _find_masks(self) -> list[str]:
        """Return the mask images. Pixels are checked too, since a class may be named "masks"."""
        candidates = defaultdict(list)
        for path in self._by_suffix["image"]:
            if get_suffix(path) in (".png", ".tif", ".tiff"):
                components = normalize_name(get_directory(path)).split("/")
                suffix_match = MASK_NAME_SUFFIX.search(get_stem(path))
                mask_directory = next(filter(MASK_DIRECTORY.fullmatch, components), None)
                if name := mask_directory or (suffix_match and suffix_match[0]):
                    candidates[name, components[-1]].append(path)
        if not candidates:
            return []
        label_keys = set(map(_get_label_key, self.list_files(".txt", ".xml", ".json")))

        def is_mask_group(name: str, paths: list[str]) -> bool:
            if any(name in key[0] and key in label_keys for key in map(_get_label_key, paths)):
                return False
            sample = (self.root / path for path in paths[:: len(paths) // 3 + 1])
            return name.startswith(VOC_MASK_DIRECTORIES) or any(map(is_label_image, sample))

        groups = (paths for (name, _), paths in candidates.items() if is_mask_group(name, paths))
        masks = sorted(path for paths in groups for path in paths)
        return masks if len(masks) < len(self._by_suffix["image"]) else []  # masks need images


def _get_label_key(path: str) -> tuple[tuple[str, ...], str]:
    return get_directory_key(get_directory(path)), get_stem(path)
