"""Data set names in a config: Detectron2's registered ones, and `DIRECTORY:SPLIT`."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from ..errors import UserError
from .paths import infer_split, parse_split_name
from .reading.dataset import read_coco_labels, read_dataset
from .reading.merging import merge_datasets, split_paths
from .records import XYXY_ABS, Dataset, Record, Split, assign_category_ids, normalize_id
from .splits.access import build_split, select_split
from .splits.history import NO_HISTORY, History
from .splits.preparation import (
    add_validation_split,
    clean_training_split,
    restore_validation_split,
    select_classes,
)


class Splits(NamedTuple):
    """The data of DATASETS.TRAIN and DATASETS.TEST."""

    train: list[Split]
    test: list[Split]


class _SplitLoader(NamedTuple):
    """Our entry in `DatasetCatalog`, where Detectron2's hooks look up a name's records."""

    split: Split

    def __call__(self) -> list[Record]:
        return list(self.split.records)


def _find_own_split(name: str) -> Split | None:
    loader = DatasetCatalog.data.get(name)
    return loader.split if isinstance(loader, _SplitLoader) else None


def parse_name(name: str) -> tuple[str, str] | None:
    """Return both parts of `DIRECTORY:SPLIT`, or None for a name that the user registered."""
    if name in DatasetCatalog and not _find_own_split(name):
        return None
    path, _, split = name.rpartition(":")
    if not path or Path(name).exists():
        raise UserError(
            f"The data set '{name}' is not registered. Use a registered name, such as "
            "coco_2017_train, or DIRECTORY:SPLIT, such as datasets/cells:train."
        )
    return path, split


def read_datasets(
    training_names: Collection[str],
    test_names: Collection[str],
    known: Mapping[str, Dataset] | None = None,
    history: History = NO_HISTORY,
    classes: Sequence[str] = (),
    is_resumed: bool = False,
) -> dict[str, Dataset]:
    """Read the `DIRECTORY:SPLIT` names of a config, and prepare their splits.

    Args:
        training_names, test_names: the values of DATASETS.TRAIN and DATASETS.TEST.
        known: data sets by path that need not be read again.
        history: that of the checkpoint that is trained further or evaluated.
        classes: the value of DATASETS.CLASSES.
        is_resumed: whether `history` is the run's own. No image is then removed from training.

    Returns:
        Each data set by its path.
    """
    splits_by_path: dict[str, set[str]] = {}
    for name in [*training_names, *test_names]:
        if parsed := parse_name(name):
            path, split = parsed
            splits_by_path.setdefault(path, set()).add(parse_split_name(split) or split)
        elif classes:
            raise UserError(f"DATASETS.CLASSES applies to directories, and {name} is registered.")
    all_sources = [
        (known or {}).get(part) or _read_with_lists(part, splits)
        for path, splits in splits_by_path.items()
        for part in split_paths(path)
    ]
    remaining_sources = iter(select_classes(all_sources, classes, is_strict=bool(training_names)))
    datasets = {}
    for path, splits in splits_by_path.items():
        sources = list(islice(remaining_sources, len(split_paths(path))))
        # `roboflow/valid:val` on its own means the whole directory.
        if "val" in splits and ("train" in splits or infer_split(sources[0].path.name) != "val"):
            if is_resumed or not training_names:
                sources = restore_validation_split(sources, history.held_out)
            if not any(source.held_out for source in sources):
                sources = add_validation_split(sources, history)
        datasets[path] = merge_datasets(path, sources)
    for path in () if is_resumed else dict(filter(None, map(parse_name, training_names))):
        test_splits = [
            Split(split, select_split(datasets[other], split), datasets[other].classes, {})
            for other, split in filter(None, map(parse_name, test_names))
            if other != path
        ]
        clean_training_split(datasets[path], test_splits)
    return datasets


def _read_with_lists(path: str, splits: set[str]) -> Dataset:
    lists = [split for split in splits if not parse_split_name(split) and split != "all"]
    return read_dataset(Path(path).expanduser(), lists=lists)


def register_datasets(
    training_names: Collection[str], test_names: Collection[str], datasets: Mapping[str, Dataset]
) -> None:
    """Put `DIRECTORY:SPLIT` names into Detectron2's catalogs, in place of any earlier reading."""
    for name in [*training_names, *test_names]:
        if parsed := parse_name(name):
            register_split(name, build_split(datasets[parsed[0]], parsed[1], name in test_names))


def register_split(name: str, split: Split) -> None:
    """Register `split` as `name` in Detectron2's catalogs, replacing any earlier entry."""
    DatasetCatalog.pop(name, None)
    MetadataCatalog.pop(name, None)
    DatasetCatalog.register(name, _SplitLoader(split))
    MetadataCatalog.get(name).set(thing_classes=split.classes)
    if names := split.keypoint_names:
        flip_map = [
            (x, other) for x in names if (other := _to_right_side(x)) != x and other in names
        ]
        MetadataCatalog.get(name).set(keypoint_names=names, keypoint_flip_map=flip_map)


def _to_right_side(name: str) -> str:
    for left, right in (("left", "right"), ("Left", "Right"), ("LEFT", "RIGHT")):
        name = name.replace(left, right)
    return re.sub("^l(?=[_ ])", "r", re.sub("^L(?=[_ A-Z])", "R", name))


def list_class_name_candidates(cfg: CfgNode) -> list[list[str] | None]:
    """Return the class names that `cfg` and the metadata of its training sets state."""
    trained_on = [MetadataCatalog.get(name).get("thing_classes") for name in cfg.DATASETS.TRAIN]
    return [cfg.MODEL.ROI_HEADS.CLASS_NAMES, *trained_on]


def load_splits(cfg: CfgNode) -> Splits:
    """Return the data that `cfg` names. Code below the trainer takes it as a value."""
    return Splits(*([*map(load_split, names)] for names in (cfg.DATASETS.TRAIN, cfg.DATASETS.TEST)))


def load_split(name: str) -> Split:
    """Return the data set `name`: a registered one, or `DIRECTORY:SPLIT`, which is read once."""
    if name not in DatasetCatalog:
        register_datasets([name], [], read_datasets([name], []))
    if split := _find_own_split(name):
        return split
    metadata = MetadataCatalog.get(name)
    try:
        return (
            _load_voc(name, metadata) if metadata.get("year") else _load_registered(name, metadata)
        )
    except FileNotFoundError as error:
        raise UserError(
            f"The data set '{name}' needs {error.filename}. "
            "Set DETECTRON2_DATASETS to the directory that holds coco/ or VOC2007/."
        ) from None


def _load_voc(name: str, metadata: Any) -> Split:
    """With our reader: Detectron2 0.6's crashes on numpy 2, and main's drops `difficult`."""
    Path(metadata.dirname).stat()
    lists = [] if parse_split_name(metadata.split) else [metadata.split]
    dataset = read_dataset(metadata.dirname, open_images=False, lists=lists)
    split = build_split(dataset, metadata.split).with_classes(list(metadata.thing_classes))
    return Split(
        name, split.records, split.classes, assign_category_ids(split.classes), metadata.year
    )


def _load_registered(name: str, metadata: Any) -> Split:
    records = [
        _convert_to_xyxy(record, index) for index, record in enumerate(DatasetCatalog.get(name))
    ]
    if not records:
        raise UserError(f"The data set '{name}' has no images.")
    labels = (
        annotation["category_id"] for record in records for annotation in record["annotations"]
    )
    classes = list(metadata.get("thing_classes") or map(str, range(max(labels, default=-1) + 1)))
    ids = metadata.get("thing_dataset_id_to_contiguous_id")
    categories = (
        {key: classes[label] for key, label in ids.items()} if ids else assign_category_ids(classes)
    )
    return Split(name, records, classes, categories, None, list(metadata.get("keypoint_names", ())))


def _convert_to_xyxy(record: dict[str, Any], index: int) -> Any:
    def convert(annotation: dict[str, Any]) -> dict[str, Any]:
        x, y, third, fourth = map(float, annotation["bbox"])
        if annotation["bbox_mode"] == BoxMode.XYWH_ABS:
            third, fourth = x + third, y + fourth
        return annotation | {"bbox": [x, y, third, fourth], "bbox_mode": XYXY_ABS}

    annotations = [convert(annotation) for annotation in record.get("annotations", [])]
    return {"image_id": index} | record | {"annotations": annotations}


def load_ground_truth(name: str) -> Split:
    """As `load_split`, with a registered COCO file's own labels: Detectron2's loader drops the
    `area` that decides whether an object is small, medium or large."""
    split, metadata = load_split(name), MetadataCatalog.get(name)
    # Our own splits are complete. Their `json_file` is an export for stock's evaluator.
    if _find_own_split(name) or not Path(metadata.get("json_file") or "").is_file():
        return split
    annotated_split = build_split(read_coco_labels(Path(metadata.json_file)), "all").with_classes(
        split.classes
    )
    by_id = {record["image_id"]: record["annotations"] for record in annotated_split.records}
    for record in split.records:
        record["annotations"] = by_id.get(normalize_id(record["image_id"]), record["annotations"])
    split.classes = annotated_split.classes
    return split
