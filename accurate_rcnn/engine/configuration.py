"""The config layers for a training job and for an evaluation."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer

from ..checkpoint import Checkpoint, build_class_layer, build_weights_layers, get_class_names
from ..config import (
    SCRIPT,
    Layer,
    Origin,
    Source,
    find_config,
    flatten_config,
    get_keys_from,
    get_sources,
    merge_values,
    read_config_files,
    resolve_config,
)
from ..data.catalog import Splits, list_class_name_candidates, load_split
from ..errors import UserError
from ..runtime.bottom_up import get_backbone_preprocessing
from .datasets import build_test_data_layer, build_training_data_layers


def copy_with_sources(cfg: CfgNode) -> CfgNode:
    """Return an unfrozen copy of `cfg`, with sources also if `merge_from_file` built it.

    That method records none, so the values of our base config would count as the user's.
    """
    cfg = cfg.clone()
    cfg.defrost()
    if set(get_sources(cfg).values()) <= {SCRIPT}:
        values = flatten_config(cfg)
        ((source, base),) = read_config_files(find_config("Base-AccurateRCNN-FPN"))
        merge_values(cfg, {k: value for k, value in base.items() if values[k] == value}, source)
    return cfg


def resolve_training_config(
    cfg: CfgNode,
    splits: Splits,
    world_size: int,
    weights_layers: Sequence[Layer] = (),
    further_layers: Sequence[Layer] = (),
) -> CfgNode:
    """Return the frozen config of a run on `splits`.

    Args:
        cfg: the defaults, the recipe and the user's values.
        weights_layers: from `build_weights_layers`.
        further_layers: those that fit the recipe to the data and the machine.
    """

    def scale_to_world_size(cfg: CfgNode) -> dict[str, object]:
        values, scaled = flatten_config(cfg), DefaultTrainer.auto_scale_workers(cfg, world_size)
        return {key: value for key, value in flatten_config(scaled).items() if value != values[key]}

    machine = Source(Origin.MACHINE, f"scaled to {world_size} processes")
    backbone_layer = Layer(Source(Origin.WEIGHTS, "the backbone"), _get_default_preprocessing)
    data_layers = build_training_data_layers(cfg, splits.train)
    layers = [*weights_layers, backbone_layer, *data_layers, *further_layers]
    cfg = resolve_config(cfg, [*layers, Layer(machine, scale_to_world_size, is_required=True)])
    if cfg.MODEL.PRECISION == "int8":
        raise UserError("MODEL.PRECISION int8 is for inference. Train with auto.")
    if cfg.SOLVER.AMP.ENABLED and cfg.MODEL.PRECISION == "fp32":
        raise UserError("SOLVER.AMP.ENABLED contradicts MODEL.PRECISION fp32. Set only the latter.")
    is_validated = cfg.DATASETS.TEST and (cfg.TEST.EVAL_PERIOD or cfg.SOLVER.MAX_MINUTES)
    if cfg.SOLVER.EARLY_STOP_PATIENCE and not is_validated:
        raise UserError("SOLVER.EARLY_STOP_PATIENCE needs DATASETS.TEST and TEST.EVAL_PERIOD.")
    if cfg.INPUT.COPY_PASTE and not cfg.MODEL.MASK_ON:
        raise UserError("INPUT.COPY_PASTE needs data with masks, and MODEL.MASK_ON True.")
    for split in splits.test:
        split.require_shared_classes(cfg.MODEL.ROI_HEADS.CLASS_NAMES)
    return cfg


def _get_default_preprocessing(cfg: CfgNode) -> dict[str, Any]:
    """Return the backbone's preprocessing, unless `MODEL.WEIGHTS` or a resumed run sets it."""
    is_stored = cfg.MODEL.WEIGHTS or "MODEL.PIXEL_MEAN" in get_keys_from(cfg, Origin.WEIGHTS)
    return {} if is_stored else get_backbone_preprocessing(cfg)


def resolve_evaluation_config(cfg: CfgNode, checkpoint: Checkpoint) -> CfgNode:
    """Return the frozen config that scores `checkpoint` on the registered `DATASETS.TEST`."""
    splits = list(map(load_split, cfg.DATASETS.TEST))
    class_names = get_class_names(checkpoint, [*list_class_name_candidates(cfg), splits[0].classes])
    for split in splits:
        split.require_shared_classes(class_names)
    class_layer = build_class_layer(class_names, Source(Origin.WEIGHTS, checkpoint.path.name))
    layers = [*build_weights_layers(checkpoint), class_layer, build_test_data_layer(splits)]
    return resolve_config(cfg, layers)
