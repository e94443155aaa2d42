"""Faster and Mask R-CNN with an EIoU matcher, a deformable FPN and an FRM pooler."""

from importlib import import_module
from typing import Any

# Imported on first use: torch takes seconds to load, and `--help` and `check` do not need it.
_MODULES = {
    "add_accurate_rcnn_config": "accurate_rcnn.engine.stock",
    "collate_examples": "accurate_rcnn.structures.padded",
    "Detector": "accurate_rcnn.inference.detector",
    "evaluate": "accurate_rcnn.api",
    "Mapper": "accurate_rcnn.data.mapper",
    "train": "accurate_rcnn.api",
    "Trainer": "accurate_rcnn.engine.trainer",
    "UserError": "accurate_rcnn.errors",
}
__all__ = [*_MODULES, "model_zoo"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        if name == "model_zoo":
            return import_module("accurate_rcnn.model_zoo")
        return getattr(import_module(_MODULES[name]), name)
    except ModuleNotFoundError as error:
        from .errors import describe_missing_module

        raise ModuleNotFoundError(describe_missing_module(error), name=error.name) from None
