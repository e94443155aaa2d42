"""Resolution of the image names in annotation files to paths."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile
from urllib.parse import unquote

from ...errors import UserError, format_names
from ...utils.output_directory import DRAFT_IMAGE_DIRECTORY
from ..paths import IMAGE_SUFFIXES, get_directory, get_stem, get_suffix, infer_split, normalize_name

# Label Studio prepends this to the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"(^|/)[0-9a-f]{8}(-|__)(?=[^/]+$)")
# These directory names describe a file type, and do not identify a set of images.
_GENERIC_DIRECTORY = re.compile(
    r"\.*|.*(images?|imgs?|labels?|annotations?|annots?|anns?)|data|xmls?|jsons?|txts?"
)


@lru_cache(maxsize=4096)
def get_directory_key(directory: str) -> tuple[str, ...]:
    """Return the non-generic components: ("cam1",) for both `labels/cam1` and `images/cam1`."""
    components = normalize_name(directory.replace("\\", "/")).split("/")
    return tuple(name for name in components if not _GENERIC_DIRECTORY.fullmatch(name))


def _list_spellings(path: str) -> Iterable[str]:
    decoded = unquote(path)
    return dict.fromkeys([path, decoded, _UPLOAD_PREFIX.sub(r"\1", decoded)])


class NameIndex:
    """Finds files by stem, since the directories in annotation files are often stale."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            self._by_stem[normalize_name(get_stem(path))].append(path)
        self._by_stem_and_directory: dict[str, dict[str, list[str]]] = {}

    def contains_stem(self, path: str) -> bool:
        """Return whether an indexed file has the stem of `path`, ignoring case and URL encoding."""
        return any(normalize_name(x) in self._by_stem for x in _list_spellings(get_stem(path)))

    def find(self, names: Iterable[str], source: str) -> str | None:
        """Resolve an image name from an annotation file.

        Args:
            names: names or paths of one image. The first with any candidate is resolved, and the
                others break ties.
            source: the annotation file's path, whose directories and split rank the candidates.

        Returns:
            The indexed path, or None if no name matches.

        Raises:
            UserError: if several candidates rank equally.
        """
        paths = [name.strip().replace("\\", "/") for name in names if name.strip()]
        source_split = infer_split(get_directory(source))
        for path in paths:
            for spelling in _list_spellings(path):
                candidates = [
                    candidate
                    for candidate in self._list_candidates(spelling, source)
                    if _are_splits_compatible(source_split, infer_split(get_directory(candidate)))
                ]
                if len(candidates) > 1:
                    return _select_best_match(candidates, spelling, paths, source)
                if candidates:
                    return candidates[0]
        return None

    def _list_candidates(self, path: str, source: str) -> list[str]:
        name = normalize_name(path.rpartition("/")[2])
        # "a.b" may be a whole stem or have a suffix.
        stems = [get_stem(name), name] if get_suffix(name) in IMAGE_SUFFIXES else [name]
        key = next((stem for stem in stems if stem in self._by_stem), "")
        candidates = self._by_stem.get(key, [])
        if len(candidates) <= 8:
            return candidates
        # Thousands of clips may each have a frame 0001, and ranking them all would be quadratic.
        if key not in self._by_stem_and_directory:
            self._by_stem_and_directory[key] = defaultdict(list)
            for candidate in candidates:
                for component in set(_list_directories(candidate)):
                    self._by_stem_and_directory[key][component].append(candidate)
        directories = _list_directories(path) + _list_directories(source)
        groups = map(self._by_stem_and_directory[key].get, directories)
        return min(filter(None, groups), key=len, default=candidates)


def _are_splits_compatible(first: str | None, second: str | None) -> bool:
    return first == second or not {first, second}.isdisjoint({None, "trainval"})


def _list_directories(path: str) -> list[str]:
    return normalize_name(path).split("/")[:-1]


def _count_common_prefix(first: Iterable[str], second: Iterable[str]) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, first, second)))


def score_name_match(file: str, name: str, source: str) -> tuple[int, ...]:
    """Score how well `name` matches the image path `file`.

    Args:
        file: an indexed image path.
        name: the image name as the annotation file has it.
        source: the annotation file's path, whose directories are used if `name` has none.

    Returns:
        A sort key, higher for a better match: (stems are equal, count of equal trailing
        directories, file names are equal).
    """
    name = unquote(name).replace("\\", "/")
    base_name = normalize_name(name.rpartition("/")[2])
    stated_directories = _list_directories(name) or _list_directories(source)
    return (
        normalize_name(get_stem(file)) in (base_name, get_stem(base_name)),
        _count_common_prefix(_list_directories(file)[::-1], stated_directories[::-1]),
        normalize_name(file.rpartition("/")[2]) == base_name,
    )


def _select_best_match(candidates: list[str], path: str, all_paths: list[str], source: str) -> str:
    names = [other_path.rpartition("/")[2] for other_path in all_paths]
    source_directories, split = _list_directories(source), infer_split(source)
    resolved_path = os.path.normpath(os.path.join(get_directory(source), path)).replace(os.sep, "/")

    def score_candidate(candidate: str) -> tuple[int, ...]:
        directories, name = _list_directories(candidate), candidate.rpartition("/")[2]
        return (
            candidate in (resolved_path, f"{DRAFT_IMAGE_DIRECTORY}/{resolved_path}"),
            split is not None and infer_split(get_directory(candidate)) == split,
            normalize_name(name) == normalize_name(path.rpartition("/")[2]),
            _count_common_prefix(directories, source_directories),
            _count_common_prefix(directories[::-1], _list_directories(path)[::-1]),
            _count_common_prefix(directories[::-1], source_directories[::-1]),
            not {"images", "jpegimages", "image_2"}.isdisjoint(directories),
            normalize_name(name) in map(normalize_name, names),
            name in names or get_stem(name) in names,
        )

    scores = [score_candidate(candidate) for candidate in candidates]
    best_matches = [x for x, score in zip(candidates, scores) if score == max(scores)]
    if len(best_matches) > 1:
        raise UserError(
            f"'{path}' matches {len(best_matches)} images: {format_names(best_matches)}. "
            "Rename or remove one."
        )
    return best_matches[0]
