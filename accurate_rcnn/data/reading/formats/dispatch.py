"""Format detection: each annotation file is parsed once and passed to its format's reader."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from lxml import etree

from ....errors import UserError
from ....utils.files import MAX_JSON_BYTES, read_bytes, read_json, read_text
from ...limits import MAX_LABEL_FILE_BYTES, MAX_LABELME_FILE_BYTES, MAX_LIST_FILE_BYTES
from ...paths import get_stem, get_suffix, infer_split
from ...problem_types import ProblemType
from ...records import Problem
from ..file_index import VOC_MASK_DIRECTORIES, FileIndex
from .coco import add_coco_files, is_coco
from .cvat import add_cvat_file
from .geometry import infer_angle_unit
from .kitti_dota import read_kitti_and_dota
from .label_studio.tasks import add_label_studio_files, convert_table, is_label_studio
from .labelme import is_labelme, read_labelme
from .labels import Entry, Labels, name_invalid_file
from .mask_images import read_mask_images
from .table.columns import Table, parse_table
from .table.rows import add_table
from .via import add_via_file, add_via_table, is_via
from .voc import read_voc
from .yolo.description import read_stated_splits
from .yolo.rows import list_text_files, read_yolo

FORMAT_NAMES = (
    "COCO, PASCAL VOC, YOLO, KITTI, DOTA, Open Images, LabelMe, CVAT, Label Studio, VIA, "
    "roLabelImg, CSV or mask images"
)
# The official COCO download has these beside the instance files, for the same images.
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_")


def read_labels(file_index: FileIndex) -> tuple[list[Labels], list[Problem]]:
    """Read all annotation files in `file_index`.

    Returns:
        One `Labels` per format that has entries, and the problems of the files that were not read.
    """
    paths = file_index.list_files(".json", ".xml", ".csv")
    if any(get_stem(path).startswith("instances_") for path in paths):
        paths = [path for path in paths if not get_stem(path).startswith(_OTHER_COCO_TASKS)]
    # Label Studio's target storage names each file after an id, without a suffix.
    paths += [path for path in file_index.list_files("") if get_stem(path).isdecimal()]
    reader = _LabelReader(file_index.root, lambda: file_index)
    for path in paths:
        reader.add_file(path, file_index.name_index.contains_stem(path))
    all_labels = reader.finish(*_read_text_files(file_index))
    if file_index.masks and not any(map(_has_usable_entry, all_labels)):
        # Masks take precedence over files that have the images' stems but no usable labels.
        mask_labels = read_mask_images(file_index)
        all_labels = [mask_labels] if mask_labels.entries else all_labels
    elif masks := [path for path in file_index.masks if not _is_voc_mask(path)]:
        message = f"{len(masks):,} mask images are not read, since there are annotation files."
        reader.report(ProblemType.UNREAD_FILE, masks[0], message)
    for problem in () if all_labels else reader.problems:
        if problem.kind == ProblemType.DETECTIONS_BESIDE_LABELS:
            raise UserError(f"{problem.file}: {problem.message} Remove the scores to use it.")
    if all_labels and all(labels.format != "YOLO" for labels in all_labels):
        all_labels[0].stated_splits = read_stated_splits(file_index)
    return all_labels, reader.problems


def _read_text_files(file_index: FileIndex) -> list[Labels]:
    paths = list_text_files(file_index)
    all_labels = read_kitti_and_dota(file_index, paths)
    read_paths = {entry.source for labels in all_labels for entry in labels.entries}
    yolo = read_yolo(file_index, [path for path in paths if path not in read_paths])
    # KITTI's calibration files have the images' stems too.
    return all_labels if all_labels and not _has_usable_entry(yolo) else [*all_labels, yolo]


def read_label_file(root: Path, path: str) -> Labels:
    """Return the labels in `path`, a file that lists many images, relative to `root`."""
    reader = _LabelReader(root, cache(partial(FileIndex, root)))
    if get_suffix(path) in (".json", ".xml", ".csv"):
        reader.add_file(path, has_image=False)
    all_labels = reader.finish()
    if not (all_labels and all_labels[0].entries[0].is_listed):
        raise UserError(
            f"{root / path} is not a COCO file with images, categories and annotations, nor a "
            "CVAT, Label Studio, VIA, Open Images or CSV file of labels. For another format, "
            "give the directory."
        )
    return all_labels[0]


def _is_voc_mask(path: str) -> bool:
    return any(name in path.lower() for name in VOC_MASK_DIRECTORIES)


def _has_usable_entry(labels: Labels) -> bool:
    return any(entry.rejection is None for entry in labels.entries)


class _LabelReader:
    def __init__(self, root: Path, get_file_index: Callable[[], FileIndex]) -> None:
        self.root, self.problems = root, list[Problem]()
        self._get_file_index = get_file_index  # lazy, since a single COCO file needs no index
        self._label_studio_contents: dict[str, Any] = {}
        self._labels: dict[str, Labels] = {}
        # Parsed files by path, indexed by `has_image`.
        self._coco_contents: tuple[dict[str, Any], ...] = {}, {}
        self._errors: dict[str, UserError] = {}  # of files that could not be parsed
        self._xml_parser = etree.XMLParser(
            resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True
        )

    def report(self, problem_type: ProblemType, file: str, message: str) -> None:
        self.problems.append(Problem(problem_type, file, message))

    def add_file(self, path: str, has_image: bool) -> None:
        """Detect the format of `path` and read it. `has_image`: whether an image has its stem."""
        file_type = get_suffix(path)
        try:
            content = self._parse(path, has_image)
        except UserError as error:
            if has_image and file_type in (".xml", ".json"):
                self._add_entry("VOC" if file_type == ".xml" else "LabelMe", path).reject(error)
            else:
                self._errors[path] = error
            return
        if file_type == ".csv":
            if content is not None:
                self._add_table(content, path)
            elif infer_split(get_stem(path)):
                message = "It has no columns filename, class, xmin, ymin, xmax and ymax."
                self.report(ProblemType.UNREAD_FILE, path, message)
        elif file_type == ".xml":
            if content.tag == "annotations":
                images = self._get_file_index().images
                self._add_listing_file("CVAT", add_cvat_file, content, path, images)
            elif content.tag == "annotation" or has_image:
                with (entry := self._add_entry("VOC", path)).catch_parse_errors():
                    if content.tag != "annotation":
                        raise UserError(f"Its root is <{content.tag}>, not VOC's <annotation>.")
                    read_voc(content, entry, self._labels["VOC"])
        elif is_labelme(content):
            with (entry := self._add_entry("LabelMe", path)).catch_parse_errors():
                read_labelme(content, entry, self._labels["LabelMe"])
        elif is_coco(content):
            self._coco_contents[has_image][path] = content
            self._check_coco_angles(content.get("annotations"), path)
        elif is_via(content):
            self._add_listing_file("VIA", add_via_file, content, path)
        elif is_label_studio(content):
            self._label_studio_contents[path] = content
        elif has_image:
            self.report(ProblemType.UNREAD_FILE, path, "It is in no known format.")

    def finish(self, *other_labels: Labels) -> list[Labels]:
        """Return the non-empty labels of all formats, including `other_labels`, with COCO first."""
        add_label_studio_files(tasks := Labels("Label Studio"), self._label_studio_contents)
        all_labels = []
        for labels in (*self._labels.values(), tasks, *other_labels):
            if labels.entries:
                all_labels.append(labels)
            else:
                self.problems += labels.problems
        has_other_labels = any(map(_has_usable_entry, all_labels))
        for contents in reversed(self._coco_contents):
            add_coco_files(coco := Labels("COCO", is_ordered=True), contents, has_other_labels)
            if coco.entries:
                all_labels.insert(0, coco)
            else:
                self.problems += coco.problems
        # An unparsable file may contain a whole split, unless the labels are one file per image.
        entries = (entry for labels in all_labels for entry in labels.entries)
        listing_suffixes = {get_suffix(entry.source) for entry in entries if entry.is_listed}
        for path, error in self._errors.items():
            if not all_labels or get_suffix(path) in listing_suffixes:
                raise error
            self.report(ProblemType.UNREAD_FILE, path, str(error))
        return all_labels

    def _parse(self, path: str, has_image: bool) -> Any:
        file = self.root / path
        if get_suffix(path) in (".json", ""):
            return read_json(file, MAX_LABELME_FILE_BYTES if has_image else MAX_JSON_BYTES)
        limit = MAX_LABEL_FILE_BYTES if has_image else MAX_LIST_FILE_BYTES
        if get_suffix(path) == ".csv":
            return parse_table(read_text(file, limit), path)
        try:
            root = etree.fromstring(read_bytes(file, limit), self._xml_parser)
        except etree.XMLSyntaxError as error:
            raise UserError(f"{file} is not valid XML: {error.msg}.") from None
        declarations = root.getroottree().docinfo.internalDTD
        if declarations is not None and declarations.entities():
            raise UserError(f"{file} declares XML entities, which are never expanded.")
        return root

    def _add_entry(self, format_name: str, path: str) -> Entry:
        entry = Entry(path, [get_stem(path)])
        self._labels.setdefault(format_name, Labels(format_name)).entries.append(entry)
        return entry

    def _add_listing_file(
        self, format_name: str, add_file: Callable[..., None], content: Any, path: str, *extra: Any
    ) -> None:
        labels = self._labels.setdefault(format_name, Labels(format_name))
        with name_invalid_file(path, format_name):
            add_file(labels, content, path, *extra)

    def _add_table(self, table: Table, path: str) -> None:
        if table.format == "Label Studio":
            with name_invalid_file(path, table.format):
                self._label_studio_contents[path] = convert_table(table)
        elif table.format == "VIA":
            self._add_listing_file("VIA", add_via_table, table, path)
        else:
            self._add_listing_file(table.format, add_table, table, path, self._get_file_index())

    def _check_coco_angles(self, annotations: Any, path: str) -> None:
        """Report rotated boxes, for which COCO has no convention, unless they have masks."""
        values = annotations if isinstance(annotations, list) else ()
        annotations = [x for x in values if isinstance(x, dict) and not x.get("segmentation")]
        boxes = [box for item in annotations if isinstance(box := item.get("bbox"), list)]
        angles = [box[4] for box in boxes if len(box) == 5 and isinstance(box[4], int | float)]
        layout = "(centre x, centre y, width, height, degrees)"
        if infer_angle_unit(angles) == "radians":
            raise UserError(
                f"In {path}, the fifth number of `bbox` seems to be radians or a score. "
                f"Remove it, or convert `bbox` to {layout}."
            )
        if angles:
            message = f"A `bbox` of five numbers is read as {layout}."
            self.report(ProblemType.AMBIGUOUS_FIELD, path, message)
        for key in ("angle", "rotation"):
            if any(annotation.get(key) for annotation in annotations):
                message = f"`{key}` is not applied. If `bbox` is unrotated, convert it to {layout}."
                self.report(ProblemType.UNREAD_FIELD, path, message)
