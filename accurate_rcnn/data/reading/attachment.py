"""Matching of entries to images, and merging of entries across annotation formats."""

from collections import defaultdict

from ...errors import UserError
from ..paths import UNSUPPORTED_SUFFIXES, get_directory, get_stem, infer_split
from ..problem_types import ProblemType
from .file_index import FileIndex
from .formats.labels import Entry, Labels
from .names import get_directory_key, score_name_match


def attach_images(file_index: FileIndex, labels: Labels) -> None:
    """Set `entry.image` for each entry in `labels` whose name matches an image.

    An entry whose name matches several images gets `rejection` instead.

    Args:
        file_index: the files under the data directory.
        labels: the entries of one format. Modified in place.
    """
    for entry in labels.entries:
        try:
            entry.image = file_index.name_index.find(entry.names, source=entry.source)
        except UserError as error:
            entry.rejection = ProblemType.AMBIGUOUS_IMAGE_NAME, str(error)
    # Keep only the best match, so that the entry of a missing image cannot take another.
    entries_by_image = defaultdict(list)
    for entry in labels.entries:
        if entry.image:
            entries_by_image[entry.image, entry.is_listed and entry.source].append(entry)
    for (image, _), entries in entries_by_image.items():
        if len(entries) > 1:
            scores = [score_name_match(image, entry.names[0], entry.source) for entry in entries]
            max_score = max(scores)
            for entry, score in zip(entries, scores):
                entry.image = image if score == max_score else None
    _check_directories(file_index, labels)
    for entry in labels.entries:
        if entry.embeds_image and not entry.image:
            entry.image = entry.source


def _check_directories(file_index: FileIndex, labels: Labels) -> None:
    """Detach entries for `cam1` from images in `cam2`, unless the directory seems renamed."""
    entries_by_directories = defaultdict(list)
    for entry in labels.entries:
        if entry.image:
            path = entry.names[0].replace("\\", "/") if entry.is_listed else entry.source
            entries_by_directories[get_directory(path), get_directory(entry.image)].append(entry)
    image_keys = set(map(get_directory_key, set(map(get_directory, file_index.images))))
    stated_keys = {get_directory_key(directory) for directory, _ in entries_by_directories}
    for (stated_directory, image_directory), entries in entries_by_directories.items():
        stated_key, image_key = map(get_directory_key, (stated_directory, image_directory))
        if not (stated_key and image_key):
            continue
        if stated_key[-1] in image_key or image_key[-1] in stated_key:
            continue
        if (split := infer_split(stated_key[-1])) and split == infer_split(image_key[-1]):
            continue
        if stated_key in image_keys or image_key in stated_keys:
            for entry in entries:
                entry.image = None
        elif entries[0].is_listed or len(stated_key) < len(stated_directory.split("/")):
            message = (
                f"{len(entries):,} images in {image_directory} are substituted for those of "
                f"{stated_directory}, which does not exist. "
                "Draw the labels with `check --output` to verify them."
            )
            labels.report(ProblemType.DIRECTORY_SUBSTITUTED, entries[0].source, message)


def merge_formats(all_labels: list[Labels]) -> Labels:
    """Merge the entries of all formats into `all_labels[0]`. Classes are matched by name.

    An entry whose image already has an entry is added to that entry's `alternatives`.

    Args:
        all_labels: one `Labels` per format, with images attached, in order of priority.

    Returns:
        `all_labels[0]`, modified in place.
    """
    labels = all_labels[0]
    for other_labels in all_labels[1:]:
        class_names = list(other_labels.classes)
        entry_by_image = {entry.image: entry for entry in labels.entries}
        entry_count = len(labels.entries)
        unattached_stems = {get_stem(entry.names[0]) for entry in labels.entries if not entry.image}
        for entry in other_labels.entries:
            if entry.image and (primary_entry := entry_by_image.get(entry.image)):
                if entry.rejection is None:
                    _add_alternative(primary_entry, entry)
                    entry.class_names = class_names if other_labels.has_class_names else []
            elif entry.image or get_stem(entry.names[0]) not in unattached_stems:
                for annotation in entry.annotations:
                    class_name = class_names[annotation["category_id"]]
                    annotation["category_id"] = labels.register_class(class_name)
                labels.entries.append(entry)
        labels.stated_splits |= other_labels.stated_splits
        if len(labels.entries) > entry_count:
            labels.problems += other_labels.problems
    return labels


def _add_alternative(entry: Entry, alternative: Entry) -> None:
    """Add `alternative` to `entry`, with the split that a source such as `test.csv` names."""
    entry.alternatives.append(alternative)
    split = alternative.is_listed and infer_split(alternative.source)
    if split and (entry.split_path is None or split != "train"):
        entry.split_path = alternative.source


def report_unlabelled_images(file_index: FileIndex, labels: Labels, all_formats: list[str]) -> None:
    """Report each image without an entry, and add a background entry where YOLO implies one.

    Args:
        file_index: the files under the data directory.
        labels: the merged labels. Entries and problems are appended in place.
        all_formats: the names of all formats in the directory.
    """
    labelled_images = {entry.image for entry in labels.entries if entry.image}
    labelled_directories = set(map(get_directory, labelled_images))
    unattached_entries = [entry for entry in labels.entries if not entry.image]
    ambiguous_stems = {get_stem(entry.names[0]) for entry in unattached_entries if entry.rejection}
    unresolved_names = ambiguous_stems | {entry.names[0] for entry in unattached_entries}
    unlabelled_images = [image for image in file_index.images if image not in labelled_images]
    # Where most images have no label file, the labelling is unfinished.
    missing_count = sum(get_directory(image) in labelled_directories for image in unlabelled_images)
    has_backgrounds = all_formats == ["YOLO"] and missing_count <= len(labelled_images)
    for image in unlabelled_images:
        is_background = has_backgrounds and get_directory(image) in labelled_directories
        if is_background and get_stem(image) not in unresolved_names:
            labels.entries.append(Entry(image, [image], image=image, is_normalized=True))
            message = "It has no label file, which in YOLO means that it shows no objects."
            labels.report(ProblemType.TAKEN_AS_BACKGROUND, image, message)
        elif get_stem(image) not in ambiguous_stems:  # those are reported with their entries
            message = "No annotation file has labels for it, so it is left out."
            labels.report(ProblemType.UNLABELLED_IMAGE, image, message)
    for path in file_index.list_files(*sorted(UNSUPPORTED_SUFFIXES)):
        message = "This type of image cannot be decoded. Convert it to JPEG, PNG or TIFF."
        labels.report(ProblemType.UNREAD_FILE, path, message)
