"""The checkpoint format, and reading it and stock files."""

import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from torch import Tensor, nn

from ..config import get_config_overrides, get_sources
from ..data.history import NO_HISTORY, History, merge_image_keys
from ..errors import UserError
from ..files import atomic_write
from .pickles import read_pkl, read_pth
from .sources import COCO_CONFIG, is_coco_model, resolve_weights_path

FORMAT_VERSION = 1
# The file's keys, which never change, and the fields of `Checkpoint` that they fill.
_FIELDS_BY_KEY = {
    "config": "config",
    "class_names": "class_names",
    "threshold": "threshold",
    "held_out": "held_out",
    "trained_on": "trained_on",
    "score": "score",
    "int8_ranges": "int8_ranges",
    "int8_loss": "int8_loss",
    "trainer": "trainer",
}


@dataclass
class Checkpoint:
    path: Path
    weights: dict[str, Tensor]
    author: str = ""  # of a file from Detectron2's zoo
    zoo_config: str = ""  # the name of its config, if the source states it, as `coco` does
    # The rest is only in our own checkpoints, apart from the `class_names` of `coco`.
    config: dict[str, Any] | None = None  # differences from the defaults
    class_names: list[str] | None = None
    threshold: float | None = None  # the score threshold with the best F1 in validation
    held_out: list[str] = field(default_factory=list)  # digests of the held-out images
    trained_on: Tensor | None = None  # keys of its own and its warm starts' training images
    score: float | None = None  # box AP in validation
    int8_ranges: dict[str, Tensor] | None = None  # see modeling/deploy.py
    int8_loss: float | None = None  # the AP that int8 lost against fp32, if it was measured
    trainer: dict[str, Any] | None = None  # what a resumed run needs

    def get_history(self) -> History:
        keys = NO_HISTORY.trained_on if self.trained_on is None else self.trained_on.numpy()
        classes = (self.config or {}).get("DATASETS.CLASSES", ())
        return History(self.held_out, merge_image_keys(keys), classes)


def write_checkpoint(path: Path, model: nn.Module, cfg: CfgNode, **extras: Any) -> None:
    """Save `model` atomically. `extras` are further keys, of types that `weights_only` loads."""
    config = get_config_overrides(cfg)
    # The data may raise this limit only where nobody has set it.
    if (limit_key := "TEST.DETECTIONS_PER_IMAGE") in get_sources(cfg):
        config[limit_key] = cfg.TEST.DETECTIONS_PER_IMAGE
    for key in ("MODEL.DEVICE", "MODEL.BACKEND", "OUTPUT_DIR", "MODEL.ROI_HEADS.CLASS_NAMES"):
        config.pop(key, None)
    weights = model.state_dict()
    for name, value in weights.items():
        weights[name] = value.cpu()
    content = {
        "model": weights,
        "format_version": FORMAT_VERSION,
        "config": config,
        "class_names": list(cfg.MODEL.ROI_HEADS.CLASS_NAMES),
        **extras,
    }
    _save(path, content)


def amend_checkpoint(path: Path, **extras: Any) -> None:
    _save(path, torch.load(path, "cpu", weights_only=True) | extras)


def _save(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path, "wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch reports a full disk as a fault in its archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(source: str | os.PathLike) -> Checkpoint:
    """Read one of ours or a stock file without running its code; see `resolve_weights_path`."""
    path = resolve_weights_path(source)
    try:
        # A file from the hub's cache is a link, whose own name has the suffix.
        content = _READERS.get(path.suffix.lower(), read_pth)(path)
        state = next(
            (content[key] for key in ("model", "blobs", "state_dict") if key in content), content
        )
        weights = {
            name.removeprefix("module."): torch.as_tensor(value)
            for name, value in state.items()
            if isinstance(value, Tensor | np.ndarray)
        }
    except Exception as error:  # a damaged pickle can raise anything
        has_objects = isinstance(error, pickle.UnpicklingError) and "global" in str(error).lower()
        reason = (
            "it holds Python objects, and loading those could run code"
            if has_objects
            else "it is truncated, or another type of file"
        )
        raise UserError(f"Cannot load {path} as a checkpoint: {reason}.") from error
    if not weights:
        raise UserError(f"Cannot load {path} as a checkpoint: it holds no weights.")
    if "format_version" not in content:
        checkpoint = Checkpoint(path, weights, author=str(content.get("__author__", "")))
        if is_coco_model(source):
            checkpoint.zoo_config = COCO_CONFIG
            checkpoint.class_names = list(MetadataCatalog.get("coco_2017_train").thing_classes)
        return checkpoint
    if isinstance(content["format_version"], int) and content["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {content['format_version']}, and this release reads "
            f"version {FORMAT_VERSION}. Upgrade Accurate R-CNN."
        )
    types = {"format_version": int, "config": dict, "class_names": list}
    if keys := [key for key in types if not isinstance(content.get(key), types[key])]:
        raise UserError(f"{path} is another program's checkpoint: its {keys[0]} is not like ours.")
    fields = {name: content[key] for key, name in _FIELDS_BY_KEY.items() if key in content}
    return Checkpoint(path, weights, **fields)


_READERS: dict[str, Any] = {".pkl": read_pkl, ".safetensors": safetensors.torch.load_file}
