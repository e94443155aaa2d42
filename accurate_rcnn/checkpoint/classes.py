"""A checkpoint's class names, and the transfer of its per-class weights to other classes."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from torch import Tensor

from ..config import Layer, Source
from ..data.records import match_spellings
from ..errors import UserError, format_names
from ..log import logger
from ..modeling.dense import is_one_stage
from .files import Checkpoint
from .settings import read_training_config

_PER_CLASS = re.compile(r"\.(cls_score|class_logits|bbox_pred|mask_head\.predictor)\.")


def get_class_names(
    checkpoint: Checkpoint, candidates: Iterable[Sequence[str] | None]
) -> list[str]:
    """Return `checkpoint.class_names`, else the first of `candidates` whose length is the class
    count, else "0" to "N-1"."""
    if checkpoint.class_names:
        return checkpoint.class_names
    if (count := _count_classes(checkpoint)) is None:
        raise UserError(f"{checkpoint.path} holds no trained detector. Give a run directory.")
    matches = (names for names in candidates if names and len(names) == count)
    return list(next(matches, map(str, range(count))))


def _count_classes(checkpoint: Checkpoint) -> int | None:
    weights = checkpoint.weights
    if "head.cls_score.bias" in weights:  # one stage: a row for each anchor and class
        return 4 * len(weights["head.cls_score.bias"]) // len(weights["head.bbox_pred.bias"])
    return next(
        (len(x) - 1 for name, x in weights.items() if name.endswith("cls_score.bias")), None
    )


def find_source_classes(checkpoint: Checkpoint) -> list[str] | None:
    """Return the names of the classes that `checkpoint` predicts, if anything states them."""
    if checkpoint.class_names:
        return checkpoint.class_names
    default = ["coco_2017_train"] * (checkpoint.author == "Detectron2 Model Zoo")
    values = read_training_config(checkpoint)
    datasets = values.get("DATASETS.TRAIN", default)
    candidates = [values.get("MODEL.ROI_HEADS.CLASS_NAMES")]
    candidates += [MetadataCatalog.get(name).get("thing_classes") for name in datasets]
    return next((list(x) for x in candidates if x and len(x) == _count_classes(checkpoint)), None)


def transfer_classes(
    checkpoint: Checkpoint, initial: dict[str, Tensor], class_names: Sequence[str]
) -> dict[str, Tensor]:
    """Return the per-class weights of a warm start.

    Args:
        initial: the new model's weights, which a class that `checkpoint` lacks keeps.
        class_names: the new model's. Without names on either side, rows go by position.
    """
    loaded = checkpoint.weights
    names = [name for name in initial if name in loaded and _PER_CLASS.search(name)]
    old_names = find_source_classes(checkpoint) if names and class_names else None
    if old_names is None:
        if reshaped := [name for name in names if loaded[name].shape != initial[name].shape]:
            logger.info(
                f"The number of classes differs from {checkpoint.path.name}, so the predictor is "
                f"re-initialised: {format_names(reshaped)}."
            )
        return {name: initial[name] for name in reshaped}
    spellings = match_spellings(list(class_names), old_names)
    old_indices = {name: index for index, name in enumerate(old_names)}
    indices = {
        index: old_indices[spellings[name]]
        for index, name in enumerate(class_names)
        if spellings[name] in old_indices
    }
    if new_names := [name for index, name in enumerate(class_names) if index not in indices]:
        logger.info(
            f"{checkpoint.path.name} has {len(indices)} of the classes. The predictor is "
            f"re-initialised for the others: {format_names(new_names)}."
        )
    counts = len(old_names), len(class_names)
    return {name: _copy_rows(name, loaded[name], initial[name], indices, *counts) for name in names}


def _copy_rows(
    name: str, old: Tensor, new: Tensor, indices: dict[int, int], old_count: int, new_count: int
) -> Tensor:
    """`indices` maps each of the new classes that is known to its old index."""
    is_one_stage = name.startswith("head.")
    if "cls_score" in name and not is_one_stage:  # whose last row is the background's
        indices = indices and indices | {new_count: old_count}
        old_count, new_count = old_count + 1, new_count + 1
    rows_per_class = 4 if "bbox_pred" in name else 1
    has_class_rows = len(old) * new_count == len(new) * old_count and not (
        len(old) % (old_count * rows_per_class) or (is_one_stage and "bbox_pred" in name)
    )
    if not has_class_rows or old.shape[1:] != new.shape[1:]:
        return old  # it is class-agnostic, or `load_weights` names it
    result = new.detach().clone()
    # [anchors, classes, rows, ...]
    source = old.to(result).reshape(-1, old_count, rows_per_class, *old.shape[1:])
    destination = result.view(-1, new_count, rows_per_class, *new.shape[1:])
    destination[:, list(indices)] = source[:, list(indices.values())]
    return result


def build_class_layer(class_names: list[str], source: Source) -> Layer:
    """Return the layer that gives a model `class_names`."""

    def compute_values(cfg: CfgNode) -> dict[str, Any]:
        values: dict[str, Any] = {
            "ROI_HEADS.CLASS_NAMES": class_names,
            "ROI_HEADS.NUM_CLASSES": len(class_names),
        }
        if is_one_stage(cfg):
            values["RETINANET.NUM_CLASSES"] = len(class_names)
        return {f"MODEL.{key}": value for key, value in values.items()}

    return Layer(source, compute_values, is_required=True)
