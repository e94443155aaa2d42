"""Completes a config with values from the weights, the data and the machine, and freezes it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from detectron2.config import CfgNode

from ..errors import UserError, format_names
from ..utils.log import logger
from .defaults import flatten_config
from .loading import merge_values
from .sources import OVERRIDE, Origin, Source, get_sources
from .validation import validate_config


class Layer(NamedTuple):
    """`compute` is a pure function from the config so far to values by dotted key."""

    source: Source
    compute: Callable[[CfgNode], Mapping[str, Any]]
    is_required: bool = False  # whether it also replaces the values in the user's config files


def resolve_config(cfg: CfgNode, layers: Iterable[Layer]) -> CfgNode:
    """Return a frozen and validated copy of `cfg` with `layers` applied in order.

    Args:
        cfg: the defaults, a recipe and the user's values, as from `load_config`.
        layers: each replaces the values of the earlier ones, but not the user's.
    """
    cfg = cfg.clone()
    cfg.freeze()
    validate_config(cfg)
    for layer in layers:
        sources, current = get_sources(cfg), flatten_config(cfg)
        values = {}
        for key, value in layer.compute(cfg).items():
            source = sources.get(key)
            if not source or source.origin is not Origin.USER:
                values[key] = value
            elif layer.is_required and value != current[key]:
                if source == OVERRIDE and layer.source.origin is Origin.DATA:
                    raise UserError(
                        f"{key} is {current[key]}, but {layer.source.detail} needs {value}. "
                        "Remove that override."
                    )
                values[key] = value
        cfg.defrost()
        merge_values(cfg, values, layer.source)
        cfg.freeze()
        if layer.source.origin is Origin.WEIGHTS and not layer.is_required:
            resolved = flatten_config(cfg)
            # That key only saves a download.
            keys = [key for key in values if key != "MODEL.TIMM.PRETRAINED"]
            if changes := [f"{k} {resolved[k]}" for k in keys if resolved[k] != current[k]]:
                logger.info(f"From {layer.source.detail}: {format_names(changes, 12)}.")
    validate_config(cfg)
    vars(cfg)["is_resolved"] = True
    return cfg


def is_resolved(cfg: CfgNode) -> bool:
    """Return whether `cfg` is, or is a clone of, a result of `resolve_config`."""
    return "is_resolved" in vars(cfg)
