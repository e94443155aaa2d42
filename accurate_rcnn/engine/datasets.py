"""The data that a config names: reading it, the values that it determines, and its checks."""

from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

from detectron2.config import CfgNode
from detectron2.data.build import filter_images_with_few_keypoints

from ..checkpoint import Checkpoint, build_class_layer
from ..config import Layer, Origin, Source, get_sources
from ..data.catalog import (
    exclude_test_images,
    load_split,
    parse_name,
    read_datasets,
    register_split,
)
from ..data.checks import describe_problems, summarize_dataset
from ..data.crops import split_into_tiles
from ..data.fingerprints import compute_image_keys
from ..data.holdout import NO_HISTORY, History
from ..data.problem_types import ProblemType
from ..data.records import (
    Dataset,
    Record,
    compute_detection_limit,
    get_pixel_range,
    get_training_annotations,
    has_masks,
    match_spellings,
)
from ..errors import UserError, format_names
from ..log import logger

Datasets = Mapping[str, Dataset]

_LIMIT_KEY = "TEST.DETECTIONS_PER_IMAGE"


def get_split_history(checkpoint: Checkpoint | None, is_resumed: bool) -> History:
    """Return what a held-out split must respect: the run's own past, or its warm start's."""
    if checkpoint is None:
        return NO_HISTORY
    history = checkpoint.get_history()
    # Grown data gets a larger validation split, as long as it is known to be new to the weights.
    return history if is_resumed or not len(history.trained_on) else history._replace(held_out=())


def read_config_datasets(
    cfg: CfgNode, history: History = NO_HISTORY, known: Datasets | None = None
) -> dict[str, Dataset]:
    """Return each `DIRECTORY:SPLIT` name's data set by path. Those in `known` are not read."""
    datasets = read_datasets([*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST], known or {}, history)
    exclude_test_images(cfg, datasets)
    return datasets


def summarize_for_run(dataset: Dataset) -> dict[str, Any]:
    """`summarize_dataset` for data that may serve only for testing."""
    summary = summarize_dataset(dataset)
    problems = [x for x in summary["problems"] if x["kind"] != ProblemType.NO_TRAINING_SPLIT]
    return summary | {"problems": problems}


def log_problems(datasets: Datasets) -> None:
    for path, dataset in datasets.items():
        if problems := summarize_for_run(dataset)["problems"]:
            logger.info("\n".join([f"In {path}:", *describe_problems(problems, 3)]))


def build_training_data_layers(cfg: CfgNode) -> list[Layer]:
    """Return the layers for the classes, keypoints and pixel range of the registered data."""
    if not cfg.DATASETS.TRAIN:
        raise UserError("DATASETS.TRAIN is empty. Give a registered name or DIRECTORY:SPLIT.")
    splits, class_names = [load_split(name) for name in cfg.DATASETS.TRAIN], list[str]()
    for split in splits:
        spellings = match_spellings(split.classes, class_names)
        class_names = list(dict.fromkeys([*class_names, *spellings.values()]))

    def compute_values(cfg: CfgNode) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if cfg.MODEL.KEYPOINT_ON and splits[0].keypoint_names:
            values["MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS"] = len(splits[0].keypoint_names)
        # A resumed run keeps its range, and so does one whose images have 8 bits.
        pixel_range = get_pixel_range(record for split in splits for record in split.records)
        if pixel_range and "INPUT.PIXEL_RANGE" not in get_sources(cfg):
            values["INPUT.PIXEL_RANGE"] = pixel_range
        return values

    source = Source(Origin.DATA, ", ".join(cfg.DATASETS.TRAIN))
    return [build_class_layer(class_names, source), Layer(source, compute_values)]


def build_test_data_layer() -> Layer:
    """Return the layer that allows enough detections for the most crowded test image or tile."""

    def compute_values(cfg: CfgNode) -> dict[str, Any]:
        limits = (
            compute_detection_limit(split_into_tiles(load_split(name).records, cfg.INPUT.TILE_SIZE))
            for name in cfg.DATASETS.TEST
        )
        limit = max(limits, default=0)
        is_too_low = limit > cfg.TEST.DETECTIONS_PER_IMAGE and _LIMIT_KEY not in get_sources(cfg)
        return {_LIMIT_KEY: limit} if is_too_low else {}

    return Layer(Source(Origin.DATA, "the most crowded test image"), compute_values)


def relabel_registered_splits(names: Iterable[str], cfg: CfgNode) -> None:
    """Give our catalog entries the model's labels, which stock loaders and evaluators assume."""
    for name in filter(parse_name, names):
        register_split(name, load_split(name).with_classes(cfg.MODEL.ROI_HEADS.CLASS_NAMES))


def check_test_sets(cfg: CfgNode) -> None:
    """Fail now rather than after training."""
    for name in cfg.DATASETS.TEST:
        load_split(name).require_shared_classes(cfg.MODEL.ROI_HEADS.CLASS_NAMES)


def check_training_sets(cfg: CfgNode) -> History:
    """Check that `DATASETS.TRAIN` has what `cfg` trains, and return the new model's history."""
    splits = list(map(load_split, cfg.DATASETS.TRAIN))
    records, name = [record for split in splits for record in split.records], splits[0].name
    if cfg.MODEL.MASK_ON and not has_masks(records):
        raise UserError(f"{name} has no masks. Set MODEL.MASK_ON False.")
    if cfg.MODEL.KEYPOINT_ON and not all(split.keypoint_names for split in splits):
        raise UserError(f"{name} names no keypoints. Set MODEL.KEYPOINT_ON False.")
    history = History(list(get_held_out_images(cfg).values()), compute_image_keys(records))
    for split in map(load_split, cfg.DATASETS.TEST):
        trained_records = compress(split.records, history.find_trained(split.records))
        if paths := [record["file_name"] for record in trained_records]:
            logger.info(
                f"Scores on {split.name} will be too high: {len(paths):,} of its images are "
                f"trained on ({format_names(paths, 3)})."
            )
    return history


def get_held_out_images(cfg: CfgNode) -> dict[str, str]:
    """Return the digest of each held-out test image by its path."""
    splits = [split for split in map(load_split, cfg.DATASETS.TEST) if split.is_held_out]
    return {record["file_name"]: record["digest"] for split in splits for record in split.records}


def get_training_records(cfg: CfgNode) -> list[Record]:
    """Return the records of `DATASETS.TRAIN`, with the model's labels."""
    class_names = cfg.MODEL.ROI_HEADS.CLASS_NAMES
    splits = (load_split(name).with_classes(class_names) for name in cfg.DATASETS.TRAIN)
    records = [record for split in splits for record in split.records]
    if not (nonempty_records := list(filter(get_training_annotations, records))):
        raise UserError(f"{', '.join(cfg.DATASETS.TRAIN)} has no objects to train on.")
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS and len(nonempty_records) < len(records):
        logger.info(
            f"{len(records) - len(nonempty_records):,} images without objects are left out "
            "(DATALOADER.FILTER_EMPTY_ANNOTATIONS)."
        )
        records = nonempty_records
    if cfg.MODEL.KEYPOINT_ON and (count := cfg.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE):
        return filter_images_with_few_keypoints(records, count)
    return records
