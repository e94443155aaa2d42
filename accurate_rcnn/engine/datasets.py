"""The data that a config names: reading it, the values that it determines, and its checks."""

from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

from detectron2.config import CfgNode
from detectron2.data.build import filter_images_with_few_keypoints

from ..checkpoint import Checkpoint, build_class_layer
from ..config import OVERRIDE, Layer, Origin, Source, get_sources, merge_values
from ..data.catalog import (
    Splits,
    load_split,
    parse_name,
    read_datasets,
    register_split,
)
from ..data.checks.summary import describe_problems, summarize_dataset
from ..data.images.decoding import has_float_pixels
from ..data.problem_types import ProblemType
from ..data.records import (
    Dataset,
    Record,
    Split,
    compute_detection_limit,
    get_pixel_range,
    get_training_annotations,
    has_masks,
    match_spellings,
)
from ..data.splits.history import NO_HISTORY, History, compute_image_keys
from ..data.splits.preparation import restore_training_split
from ..data.transforms.crops import split_into_tiles
from ..errors import UserError, format_names
from ..utils.log import logger

Datasets = Mapping[str, Dataset]

_LIMIT_KEY = "TEST.DETECTIONS_PER_IMAGE"


def read_config_datasets(
    cfg: CfgNode, checkpoint: Checkpoint | None, is_resumed: bool, known: Datasets | None = None
) -> dict[str, Dataset]:
    """Return the data set of each `DIRECTORY:SPLIT` name in `cfg` by its path.

    Args:
        checkpoint: the weights that training starts from.
        is_resumed: whether `checkpoint` is the run's own, whose images are then the only ones.
        known: data sets by path that need not be read again.
    """
    history, names = checkpoint.get_history() if checkpoint else NO_HISTORY, cfg.DATASETS
    # Grown data gets a larger validation split, as long as it is known to be new to the weights.
    if len(history.trained_on) and not is_resumed:
        history = history._replace(held_out=())
    datasets = read_datasets(names.TRAIN, names.TEST, known, history, names.CLASSES, is_resumed)
    # Up to 0.3.0 a checkpoint had no digests, and a run trained on all that it did not hold out.
    state = (is_resumed and checkpoint and checkpoint.trainer) or {}
    if state and (digests := set(state.get("image_digests") or history.get_trained_digests())):
        for path, split in filter(None, map(parse_name, names.TRAIN)):
            key = split if split in datasets[path].splits else "train"
            restore_training_split(datasets[path], key, digests)
    return datasets


def remove_model_labelled_test_sets(cfg: CfgNode, datasets: Datasets) -> None:
    """Empty DATASETS.TEST if it is to be held out of data that has only a model's labels."""
    if len(cfg.DATASETS.TEST) == 1 and (parsed := parse_name(cfg.DATASETS.TEST[0])):
        splits = datasets[parsed[0]].splits
        records = [*splits.get("train", []), *splits.get("val", [])]
        if parsed[1] == "val" and records and all("is_draft" in record for record in records):
            logger.info("Every image is model-labelled, so there is no validation.")
            merge_values(cfg, {"DATASETS.TEST": ()}, OVERRIDE)


def summarize_for_run(dataset: Dataset) -> dict[str, Any]:
    """`summarize_dataset` for data that may serve only for testing."""
    summary = summarize_dataset(dataset)
    problems = [x for x in summary["problems"] if x["kind"] != ProblemType.NO_TRAINING_SPLIT]
    return summary | {"problems": problems}


def log_problems(datasets: Datasets) -> None:
    for path, dataset in datasets.items():
        if problems := summarize_for_run(dataset)["problems"]:
            logger.info("\n".join([f"In {path}:", *describe_problems(problems, 3)]))


def build_training_data_layers(cfg: CfgNode, splits: list[Split]) -> list[Layer]:
    """Return the layers for the classes, keypoints and pixel range of the training `splits`."""
    if not splits:
        raise UserError("DATASETS.TRAIN is empty. Give a registered name or DIRECTORY:SPLIT.")
    class_names: list[str] = []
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
            record = next(x for split in splits for x in split.records if "pixel_range" in x)
            values["INPUT.PIXEL_RANGE"] = pixel_range
            values["INPUT.FLOAT_PIXELS"] = has_float_pixels(record["file_name"])
        return values

    source = Source(Origin.DATA, ", ".join(cfg.DATASETS.TRAIN))
    return [build_class_layer(class_names, source), Layer(source, compute_values)]


def build_test_data_layer(splits: list[Split]) -> Layer:
    """Return the layer that allows enough detections for the most crowded test image or tile."""

    def compute_values(cfg: CfgNode) -> dict[str, Any]:
        tiles = (split_into_tiles(split.records, cfg.INPUT.TILE_SIZE) for split in splits)
        limit = max(map(compute_detection_limit, tiles), default=0)
        is_too_low = limit > cfg.TEST.DETECTIONS_PER_IMAGE and _LIMIT_KEY not in get_sources(cfg)
        return {_LIMIT_KEY: limit} if is_too_low else {}

    return Layer(Source(Origin.DATA, "the most crowded test image"), compute_values)


def relabel_registered_splits(names: Iterable[str], cfg: CfgNode) -> None:
    """Give our catalog entries the model's labels, which stock loaders and evaluators assume."""
    for name in filter(parse_name, names):
        register_split(name, load_split(name).with_classes(cfg.MODEL.ROI_HEADS.CLASS_NAMES))


def check_training_sets(cfg: CfgNode, splits: list[Split]) -> None:
    """Raise a UserError unless `splits` have the masks and keypoints that `cfg` trains."""
    records, name = [record for split in splits for record in split.records], splits[0].name
    if cfg.MODEL.MASK_ON and not has_masks(records):
        raise UserError(f"{name} has no masks. Set MODEL.MASK_ON False.")
    if cfg.MODEL.KEYPOINT_ON and not all(split.keypoint_names for split in splits):
        raise UserError(f"{name} names no keypoints. Set MODEL.KEYPOINT_ON False.")


def build_history(splits: Splits) -> History:
    """Return the history of a model that trains on `splits`, and log any leak into its tests."""
    held_out = [record["digest"] for record in list_held_out_records(splits.test)]
    history = History(held_out, compute_image_keys(splits.train))
    for split in splits.test:
        is_trained = history.find_trained(split.records, split.classes)
        if paths := [record["file_name"] for record in compress(split.records, is_trained)]:
            logger.info(
                f"Scores on {split.name} will be too high: {len(paths):,} of its images are "
                f"trained on ({format_names(paths, 3)})."
            )
    return history


def list_held_out_records(splits: list[Split]) -> list[Record]:
    return [record for split in splits if split.is_held_out for record in split.records]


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
