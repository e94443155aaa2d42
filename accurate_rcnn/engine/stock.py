"""Support for this project's configs in Detectron2's own scripts and `DefaultTrainer`.

Nothing else in the package calls these functions, and importing this module changes nothing.
"""

import os
import pickle
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import defaults
from detectron2.utils.file_io import PathHandler, PathManager
from iopath.common.file_io import get_cache_dir

from ..checkpoint import read_checkpoint
from ..checkpoint.converters.resnet import convert_resnet_names
from ..checkpoint.sources import HUB_PREFIX, resolve_weights_path
from ..config import add_keys
from ..modeling.build import build_model
from ..utils.files import atomic_write
from .optimizer import build_optimizer


def add_accurate_rcnn_config(cfg: CfgNode) -> None:
    """Add this project's keys to `cfg`, and make `DefaultTrainer` follow them.

    For the rest of the process, `detectron2.engine.defaults` uses our `build_model` and
    `build_optimizer` for a config with these keys. It would otherwise ignore `SOLVER.OPTIMIZER`
    and train an AdamW recipe with SGD. Other configs are built as before.
    """
    add_keys(cfg)
    register_with_detectron2()
    _replace_default_builders()


@cache
def register_with_detectron2() -> None:
    """Let `DetectionCheckpointer` read `hf://` names."""
    PathManager.register_handler(_HubHandler())


@cache
def _replace_default_builders() -> None:
    defaults.build_model = _dispatch_on_config(build_model, defaults.build_model)
    defaults.build_optimizer = _dispatch_on_config(build_optimizer, defaults.build_optimizer)


def _dispatch_on_config(own_function: Callable, stock_function: Callable) -> Callable:
    @wraps(stock_function)
    def dispatch(cfg: CfgNode, *args: Any, **kwargs: Any) -> Any:
        function = own_function if "EIOU" in cfg.MODEL else stock_function
        return function(cfg, *args, **kwargs)

    return dispatch


class _HubHandler(PathHandler):
    """Serves a hub file as a `.pkl` in the zoo's format, which `DetectionCheckpointer` reads."""

    def _get_supported_prefixes(self) -> list[str]:
        return [HUB_PREFIX]

    def _get_local_path(self, path: str, **_options: Any) -> str:
        source = resolve_weights_path(path)
        # The resolved name of a file in the hub's cache is the hash of its content.
        converted = Path(get_cache_dir(), "accurate_rcnn", f"{source.resolve().name}.pkl")
        if not converted.exists():
            checkpoint = read_checkpoint(source)
            weights, is_backbone = checkpoint.weights, not checkpoint.is_detector
            weights = convert_resnet_names(weights) if is_backbone else weights
            names = [name for name in weights if not name.endswith("_tracked")]
            arrays = {name: weights[name].float().numpy() for name in names}
            content = {"model": arrays, "__author__": path, "matching_heuristics": is_backbone}
            converted.parent.mkdir(parents=True, exist_ok=True)
            own_path = converted.with_suffix(f".{os.getpid()}")  # ranks convert at the same time
            with atomic_write(own_path, "wb") as file:
                pickle.dump(content, file)
            own_path.replace(converted)
        return str(converted)

    def _open(self, path: str, mode: str = "r", **options: Any) -> Any:
        return PathManager.open(self._get_local_path(path), mode, **options)
