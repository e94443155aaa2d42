"""A checkpoint's class names, and the transfer of its per-class weights to other classes."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from ..config import Layer, Source
from ..data.records import match_spellings
from ..errors import UserError, format_names
from ..modeling.meta_arch.dense import is_one_stage
from ..utils.log import logger
from .converters.stock import count_classes
from .files import Checkpoint

_PER_CLASS = re.compile(r"\.(cls_score|class_logits|bbox_pred|mask_head\.predictor)\.")


def get_class_names(
    checkpoint: Checkpoint, candidates: Iterable[Sequence[str] | None]
) -> list[str]:
    """Return the names of a detector's classes.

    Args:
        candidates: lists of names for a checkpoint that does not store its own.

    Returns:
        The stored names, else the first list of the right length, else "0" to "N-1".
    """
    if checkpoint.class_names and (checkpoint.config is not None or checkpoint.zoo_config):
        return checkpoint.class_names
    if (count := count_classes(checkpoint.weights)) is None:
        raise UserError(f"{checkpoint.path} holds no trained detector. Give a run directory.")
    matches = (x for x in (*candidates, checkpoint.class_names) if x and len(x) == count)
    return list(next(matches, map(str, range(count))))


def transfer_classes(
    checkpoint: Checkpoint, initial: dict[str, Tensor], class_names: Sequence[str]
) -> dict[str, Tensor]:
    """Return the per-class weights of a warm start.

    Args:
        initial: the new model's weights, which a class that `checkpoint` lacks keeps.
        class_names: the new model's. Without names on either side, rows match by index.
    """
    loaded = checkpoint.weights
    names = [name for name in initial if name in loaded and _PER_CLASS.search(name)]
    if not (names and class_names and (old_names := checkpoint.class_names)):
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
    is_dense = name.startswith("head.")
    if "cls_score" in name and not is_dense:  # whose last row is the background's
        indices = indices and indices | {new_count: old_count}
        old_count, new_count = old_count + 1, new_count + 1
    rows_per_class = 4 if "bbox_pred" in name else 1
    has_class_rows = len(old) * new_count == len(new) * old_count and not (
        len(old) % (old_count * rows_per_class) or (is_dense and "bbox_pred" in name)
    )
    if not has_class_rows or old.shape[1:] != new.shape[1:]:
        return old  # it is class-agnostic, or `load_weights` reports its shape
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
