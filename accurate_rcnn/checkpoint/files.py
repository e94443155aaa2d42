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
from torch import Tensor, nn

from ..config import flatten_config, get_config_overrides, get_default_config, get_sources
from ..data.splits.history import NO_HISTORY, History, merge_image_keys
from ..errors import UserError, format_names
from ..utils.files import atomic_write
from .converters import WeightsFile, convert_weights
from .pickles import read_pkl, read_pth
from .sources import COCO_CONFIG, is_coco_model, resolve_weights_path

FORMAT_VERSION = 1
# Keys of the file, which never change, that fill the fields of `Checkpoint` with the same names.
_STORED_FIELDS = (
    "config",
    "class_names",
    "threshold",
    "held_out",
    "trained_on",
    "score",
    "int8_ranges",
    "int8_loss",
    "trainer",
)


@dataclass
class Checkpoint:
    path: Path
    weights: dict[str, Tensor]
    training_config: dict[str, Any]  # the known values by dotted key; in our own files, all
    is_detector: bool = True  # False for the weights of a bottom-up network alone
    zoo_config: str = ""  # the name of its config, if the source states it, as `coco` does
    class_names: list[str] | None = None
    # The rest is only in our own checkpoints.
    config: dict[str, Any] | None = None  # differences from the defaults
    threshold: float | None = None  # the score threshold with the best F1 in validation
    held_out: list[str] = field(default_factory=list)  # digests of the held-out images
    trained_on: Tensor | None = None  # keys of its own and its warm starts' training images
    score: float | None = None  # box AP in validation
    int8_ranges: dict[str, Tensor] | None = None  # see runtime/deployment.py
    int8_loss: float | None = None  # the AP that int8 lost against fp32, if it was measured
    trainer: dict[str, Any] | None = None  # what a resumed run needs

    def get_history(self) -> History:
        keys = NO_HISTORY.trained_on if self.trained_on is None else self.trained_on.numpy()
        classes = (self.config or {}).get("DATASETS.CLASSES", ())
        return History(self.held_out, merge_image_keys(keys), classes)


def write_checkpoint(path: Path, model: nn.Module, cfg: CfgNode, **extras: Any) -> None:
    """Save `model` atomically. `extras` are further keys, of types that `weights_only` loads."""
    config = get_config_overrides(cfg)
    # Evaluation raises this limit for crowded images unless it is set, even to its default.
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
    """Read our format or convert another, and run no code from it. See `resolve_weights_path`."""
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
        reason = "it is truncated, or another type of file"
        if isinstance(error, pickle.UnpicklingError) and "global" in str(error).lower():
            reason = "it holds Python objects, and loading those could run code"
        raise UserError(f"Cannot load {path} as a checkpoint: {reason}.") from error
    if not weights:
        raise UserError(f"Cannot load {path} as a checkpoint: it holds no weights.")
    if "format_version" not in content:
        author, zoo_config = str(content.get("__author__", "")), COCO_CONFIG * is_coco_model(source)
        return _convert_file(WeightsFile(path, weights, author, zoo_config))
    if isinstance(content["format_version"], int) and content["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {content['format_version']}, and this release reads "
            f"version {FORMAT_VERSION}. Upgrade Accurate R-CNN."
        )
    types = {"format_version": int, "config": dict, "class_names": list}
    if keys := [key for key in types if not isinstance(content.get(key), types[key])]:
        raise UserError(f"{path} is another program's checkpoint: its {keys[0]} is not like ours.")
    fields = {key: content[key] for key in _STORED_FIELDS if key in content}
    training_config = flatten_config(get_default_config()) | content["config"]
    return Checkpoint(path, weights, training_config, **fields)


def _convert_file(file: WeightsFile) -> Checkpoint:
    if not (conversion := convert_weights(file)):
        modules = dict.fromkeys(".".join(name.split(".")[:2]) for name in file.weights)
        raise UserError(
            f"{file.path} is another library's model, with the modules {format_names(modules)}. "
            "Use a checkpoint of Accurate R-CNN or Detectron2, or a backbone's ImageNet weights."
        )
    weights, config, class_names, is_detector = conversion
    return Checkpoint(file.path, weights, config, is_detector, file.zoo_config, class_names)


_READERS: dict[str, Any] = {".pkl": read_pkl, ".safetensors": safetensors.torch.load_file}
