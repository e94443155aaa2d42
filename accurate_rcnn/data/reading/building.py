"""Construction of a `Dataset` from entries and their images."""

import os
from collections import Counter
from pathlib import Path

from ...errors import UserError
from ..images.decoding import ImageInfo
from ..images.pixel_range import choose_range
from ..images.probing import probe_images
from ..paths import get_stem
from ..problem_types import ProblemType
from ..records import Dataset, Record, normalize_id
from .entries import UnusableEntryError, get_verified_size, have_same_objects, select_annotations
from .formats.labels import Entry, Labels

# A fraction of the images that two files label. Above it, one entire file is probably outdated.
_MAX_CONFLICT_FRACTION = 0.1


class DatasetBuilder:
    """Validates entries against their images and converts them to records.

    Args:
        root: the directory to which the paths in `labels` are relative.
        labels: the entries, with images attached. Problems are appended to it.
        open_images: False opens only the images whose size is not stated.
    """

    def __init__(self, root: Path, labels: Labels, open_images: bool) -> None:
        self.root, self.labels, self.open_images = os.path.abspath(root), labels, open_images
        self.class_names = list(labels.classes)
        self.image_infos: dict[str, ImageInfo | UserError] = {}
        self._conflicts: list[str] = []

    def build(self, path: Path, splits: dict[str, list[Entry]]) -> Dataset:
        """Build the data set. Unusable entries are skipped and reported as problems.

        Args:
            path: the value of `Dataset.path`.
            splits: the entries by split name. If empty, all entries are in "train".

        Returns:
            The data set, with one record per usable image.
        """
        labels = self.labels
        classes = self.class_names if labels.is_ordered else sorted(self.class_names)
        dataset = Dataset(path, labels.format, classes, {}, labels.problems)
        dataset.has_named_splits, dataset.keypoint_names = bool(splits), labels.keypoint_names
        splits = {
            name: self._merge_duplicate_entries(entries)
            for name, entries in (splits or {"train": labels.entries}).items()
        }
        entries = {id(entry): entry for split_entries in splits.values() for entry in split_entries}
        images = {str(entry.image) for entry in entries.values() if self._needs_image(entry)}
        self.image_infos = probe_images(self.root, sorted(images))
        record_by_entry_id = {key: self._try_build_record(entry) for key, entry in entries.items()}
        self._require_agreement(sum(bool(entry.alternatives) for entry in entries.values()))
        if classes != self.class_names:
            indices = {name: index for index, name in enumerate(classes)}
            for record in filter(None, record_by_entry_id.values()):
                for annotation in record["annotations"]:
                    annotation["category_id"] = indices[self.class_names[annotation["category_id"]]]
        for name, split_entries in splits.items():
            records = (record_by_entry_id[id(entry)] for entry in split_entries)
            usable_records = dataset.splits[name] = list(filter(None, records))
            make_ids_unique(usable_records, self.root)
            dataset.skipped_counts[name] = len(split_entries) - len(usable_records)
            source = split_entries[0].source if split_entries else ""
            dataset.categories[name] = labels.categories.get(source, {})
        set_pixel_range(list(filter(None, record_by_entry_id.values())))
        return dataset

    def _merge_duplicate_entries(self, entries: list[Entry]) -> list[Entry]:
        """Return one entry per image: one file's entries are joined, others become alternatives."""
        entry_by_image: dict[object, Entry] = {}
        for entry in entries:
            if (primary := entry_by_image.setdefault(entry.image or id(entry), entry)) is entry:
                continue
            if entry.source == primary.source:
                primary.annotations += entry.annotations
                primary.rejection, entry.annotations = primary.rejection or entry.rejection, []
            else:
                primary.alternatives += [x for x in (entry, *entry.alternatives) if not x.rejection]
        return list(entry_by_image.values())

    def _needs_image(self, entry: Entry) -> bool:
        return bool(entry.image and not entry.rejection and (self.open_images or not entry.size))

    def _try_build_record(self, entry: Entry) -> Record | None:
        try:
            return self._build_record(entry)
        except UnusableEntryError as error:
            image = entry.image or entry.names[0]
            file = image if error.problem_type == ProblemType.UNREADABLE_IMAGE else entry.source
            self.labels.report(error.problem_type, file, f"{error} {image} is left out.")
            return None

    def _build_record(self, entry: Entry) -> Record:
        if entry.rejection:
            raise UnusableEntryError(*entry.rejection)
        if entry.image is None and (self.open_images or entry.is_normalized):
            message = f"No image is called '{entry.names[0]}'."
            raise UnusableEntryError(ProblemType.MISSING_IMAGE, message)
        image_info = self.image_infos.get(entry.image or "")
        if isinstance(image_info, UserError):
            raise UnusableEntryError(ProblemType.UNREADABLE_IMAGE, str(image_info))
        size = get_verified_size(entry, image_info) if image_info else entry.size
        name = entry.image or entry.names[0]
        record: Record = {
            "file_name": os.path.join(self.root, name),
            "image_id": get_stem(name) if entry.image_id is None else entry.image_id,
            "width": size[0] if size else 0,
            "height": size[1] if size else 0,
            "annotations": select_annotations(entry, size, self.class_names, self.labels.problems),
        }
        if entry.is_draft:
            record["is_draft"] = True
        for alternative in entry.alternatives:
            self._compare_alternative(entry, record, alternative)
        if image_info:
            self._add_image_info(entry, record, image_info)
        return record

    def _compare_alternative(self, entry: Entry, record: Record, alternative: Entry) -> None:
        other_names = alternative.class_names
        class_names = self.class_names if other_names is None else other_names
        size = (record["width"], record["height"]) if record["width"] else None
        try:
            annotations = select_annotations(alternative, size, class_names, [])
        except UnusableEntryError:
            return
        primary_names = self.class_names if self.labels.has_class_names else []
        if not have_same_objects(record["annotations"], primary_names, annotations, class_names):
            message = f"{entry.source} and {alternative.source} differ on {entry.image}."
            self._conflicts.append(message)
            raise UnusableEntryError(ProblemType.CONFLICTING_LABELS, message)

    def _require_agreement(self, compared_count: int) -> None:
        if len(self._conflicts) > _MAX_CONFLICT_FRACTION * compared_count:
            raise UserError(
                f"In {self.root}, {len(self._conflicts):,} images have conflicting labels: "
                f"{self._conflicts[0]} "
                "Move the outdated labels out of the directory, or pass the current file as "
                "--data if it lists all images."
            )

    def _add_image_info(self, entry: Entry, record: Record, image_info: ImageInfo) -> None:
        record["digest"], record["fingerprint"] = image_info.digest, image_info.fingerprint
        record["preview"], record["encoding"] = image_info.preview, image_info.encoding
        if image_info.value_range:
            record["pixel_range"] = image_info.value_range
        if image_info.warning:
            self.labels.report(ProblemType.PARTLY_READ_IMAGE, str(entry.image), image_info.warning)
        swaps_sides = image_info.orientation >= 5 and image_info.width != image_info.height
        is_confirmed = swaps_sides and entry.size
        if image_info.orientation > 1 and record["annotations"] and not is_confirmed:
            message = (
                f"It has EXIF orientation {image_info.orientation}, and its labels are assumed "
                "to fit the upright image. Draw them with `check --output`; if they do not, "
                "remove the tag."
            )
            self.labels.report(ProblemType.ROTATED_BY_EXIF, str(entry.image), message)


def make_ids_unique(records: list[Record], root: str) -> None:
    """Replace each duplicate `image_id` in `records` with the image's path relative to `root`."""
    counts = Counter(normalize_id(record["image_id"]) for record in records)
    for record in records:
        if counts[normalize_id(record["image_id"])] > 1:
            record["image_id"] = Path(os.path.relpath(record["file_name"], root)).as_posix()


def set_pixel_range(records: list[Record]) -> None:
    """Replace the per-image `pixel_range` in `records` with one range for the data set."""
    if high_depth_records := [record for record in records if "pixel_range" in record]:
        pixel_range = choose_range([record["pixel_range"] for record in high_depth_records])
        for record in high_depth_records:
            record["pixel_range"] = pixel_range
