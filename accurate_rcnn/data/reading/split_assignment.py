"""Assignment of images to the training, validation and test splits."""

from collections import defaultdict
from collections.abc import Collection

from ...errors import UserError
from ..paths import get_directory, get_stem, infer_split, parse_split_name
from ..problem_types import ProblemType
from .file_index import FileIndex
from .formats.labels import Entry, Labels
from .names import NameIndex
from .split_names import find_named_splits

# VOC's lists for its other tasks.
_OTHER_TASK_DIRECTORIES = ("imagesets/layout", "imagesets/segmentation", "imagesets/action")


def assign_splits(
    file_index: FileIndex, labels: Labels, extra_lists: Collection[str]
) -> dict[str, list[Entry]]:
    """Assign entries to splits by list files, and else by the names of directories and files.

    Args:
        file_index: the files under the data directory.
        labels: the entries, with images attached. Problems are appended to it.
        extra_lists: the stems of further list files to read as splits.

    Returns:
        The entries by split name, or {} if the data names no split.
    """
    splits = _assign_by_lists(file_index, labels, extra_lists)
    listed_entries = [entry for name in splits.keys() - set(extra_lists) for entry in splits[name]]
    listed_splits = {*splits, *(("train", "val") if "trainval" in splits else ())}
    splits_by_path = _assign_by_paths(labels, _subtract_entries(labels.entries, listed_entries))
    splits |= {name: x for name, x in splits_by_path.items() if name not in listed_splits}
    if "trainval" in splits:
        trainval = splits.pop("trainval")
        if "train" not in splits:
            splits["train"] = _subtract_entries(trainval, splits.get("val", []))
        elif "val" not in splits and (val_entries := _subtract_entries(trainval, splits["train"])):
            splits["val"] = val_entries
    if not splits:
        return {}

    assigned_entries = [entry for entries in splits.values() for entry in entries]
    remaining_entries = _subtract_entries(labels.entries, assigned_entries)
    has_only_training_paths = splits_by_path.keys() == splits.keys() == {"train"}
    # Unassigned images are the training split only if no list or directory defines one.
    if remaining_entries and "train" not in splits:
        splits["train"] = remaining_entries
    elif has_only_training_paths and len(remaining_entries) > len(splits["train"]):
        raise UserError(
            f"In {file_index.root}, {_get_entry_key(splits['train'][0])} is in a training split "
            f"by its path, and most images, such as {_get_entry_key(remaining_entries[0])}, are "
            "in none. If 'train' is a class, rename its directory. Otherwise give that directory "
            "as --data."
        )
    else:
        message = "It is in no split, so it is left out."
        for entry in remaining_entries:
            labels.report(ProblemType.IN_NO_SPLIT, _get_entry_key(entry), message)
    order = {"train": 0, "val": 1, "test": 2}
    return dict(sorted(splits.items(), key=lambda pair: order.get(pair[0], 3)))


def assign_splits_by_field(labels: Labels) -> dict[str, list[Entry]]:
    """Assign one file's entries by its split column or its subsets. {} unless it has several."""
    split_by_field, _ = find_named_splits({entry.split_path or "" for entry in labels.entries})
    splits = defaultdict(list)
    for entry in labels.entries:
        name = split_by_field[entry.split_path or ""]
        splits[name if name in ("val", "test") else "train"].append(entry)
    names = [name for name in ("train", "val", "test") if name in splits]
    return {name: splits[name] for name in names} if len(names) > 1 else {}


def _get_entry_key(entry: Entry) -> str:
    return entry.image or f"{entry.source}: {entry.names[0]}"


def _subtract_entries(entries: list[Entry], excluded_entries: list[Entry]) -> list[Entry]:
    excluded_keys = set(map(_get_entry_key, excluded_entries))
    return [entry for entry in entries if _get_entry_key(entry) not in excluded_keys]


def _assign_by_paths(labels: Labels, entries: list[Entry]) -> dict[str, list[Entry]]:
    """Assign by `labels.stated_splits`, and else by the names of directories and files."""
    # A file name counts only if the file lists many images: `test_1.xml` names no split.
    paths = [
        (x.source if x.is_listed else get_directory(x.source), get_directory(x.image or ""))
        for x in entries
    ]
    split_by_path, doubts = find_named_splits({path for pair in paths for path in pair})
    split_by_field, _ = find_named_splits({entry.split_path or "" for entry in entries})
    splits, unstated_components = defaultdict(list), set()
    for entry, (source, directory) in zip(entries, paths):
        name = _get_stated_split(directory, labels.stated_splits, split_by_path)
        if not name:
            unstated_components.update(f"{source}/{directory}".split("/"))
            name = split_by_path[source] or split_by_path[directory]
            if name in (None, "train", "trainval"):
                name = split_by_field[entry.split_path or ""] or name
        if name:
            splits[name].append(entry)
    labels.problems += [doubts[name] for name in sorted(doubts.keys() & unstated_components)]
    return dict(splits)


def _get_stated_split(
    directory: str, stated_splits: dict[str, str], split_by_path: dict[str, str | None]
) -> str | None:
    """Return the innermost stated split of `directory`. `train: .` does not override `test/`."""
    parent = directory
    while parent and parent not in stated_splits:
        parent = get_directory(parent)
    split = stated_splits.get(parent or ".")
    is_named_below = split_by_path[directory] and infer_split(directory.removeprefix(parent))
    return split_by_path[directory] if split == "train" and is_named_below else split


def _assign_by_lists(
    file_index: FileIndex, labels: Labels, extra_lists: Collection[str]
) -> dict[str, list[Entry]]:
    split_by_list = {}
    for path in file_index.list_files(".txt"):
        stem = get_stem(path)
        name = labels.stated_splits.get(path) or parse_split_name(stem)
        if (name or stem in extra_lists) and not file_index.name_index.contains_stem(path):
            split_by_list[path] = name or stem
    detection_lists = {
        path: name
        for path, name in split_by_list.items()
        if not get_directory(path).lower().endswith(_OTHER_TASK_DIRECTORIES)
    }
    if not split_by_list or (labels.format == "COCO" and any(map(infer_split, labels.categories))):
        return {}
    entries_by_file = defaultdict(list)
    for entry in labels.entries:
        entries_by_file[entry.image or entry.source].append(entry)
    name_index = NameIndex(entries_by_file)
    # KITTI numbers training/ and the unlabelled testing/ alike, and its lists have only numbers.
    unlabelled_test_stems = {
        get_stem(image)
        for image in file_index.images
        if image not in entries_by_file and infer_split(get_directory(image)) == "test"
    }
    splits: dict[str, dict[str, None]] = defaultdict(dict)
    for path, name in (detection_lists or split_by_list).items():
        for line in filter(str.strip, file_index.read_text(path).splitlines()):
            if name == "test" and line.strip() in unlabelled_test_stems:
                continue
            try:
                if (image := name_index.find([line], source=path)) is None:
                    message = f"'{line.strip():.200}' is listed, but no such image has labels."
                    raise UserError(message)
                splits[name][image] = None
            except UserError as error:
                labels.report(ProblemType.LISTED_BUT_NOT_FOUND, path, str(error))
                splits.setdefault(name, {})
    return {
        name: [entry for file in files for entry in entries_by_file[file]]
        for name, files in splits.items()
    }
