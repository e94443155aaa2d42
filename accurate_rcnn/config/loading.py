"""Loading a config from files and overrides, with errors that name the key."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..errors import UserError
from ..plugins import list_config_functions
from ..utils.log import suppress_telemetry_error
from .defaults import flatten_config, get_default_config
from .files import find_config, read_config_files
from .sources import OVERRIDE, Origin, Source, get_sources, set_values

# With their switches off, these compute what the stock components do, faster.
_REPLACEMENTS = {
    "MODEL.META_ARCHITECTURE": {
        "GeneralizedRCNN": "AccurateRCNN",
        "RetinaNet": "AccurateRetinaNet",
    },
    "MODEL.BACKBONE.NAME": {"build_resnet_fpn_backbone": "build_resnet_deformable_fpn_backbone"},
    "MODEL.PROPOSAL_GENERATOR.NAME": {"RPN": "EIoURPN"},
    "MODEL.ROI_HEADS.NAME": {
        "StandardROIHeads": "FRMROIHeads",
        "CascadeROIHeads": "FRMCascadeROIHeads",
    },
}
_REPLACEMENT = Source(Origin.RECIPE, "in place of the stock component")
_STORED = Source(Origin.WEIGHTS, "the checkpoint's config")


def load_config(name: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """Return the defaults with a config file and the user's values, and the source of each.

    Args:
        name: a YAML file, or the name of one here or in Detectron2's zoo.
        overrides: KEY, VALUE pairs.
    """
    suppress_telemetry_error()
    cfg = _build_base_config()
    for source, values in read_config_files(find_config(name)):
        merge_values(cfg, values, source)
    apply_overrides(cfg, overrides)
    return cfg


def build_config_from_overrides(values: Mapping[str, Any], source: Source = _STORED) -> CfgNode:
    """The inverse of `get_config_overrides`. Keys that the user's project added are kept."""
    cfg = _build_base_config()
    set_values(cfg, values, source)
    return cfg


def _build_base_config() -> CfgNode:
    cfg = get_default_config()
    for add_config in list_config_functions():
        before = flatten_config(cfg)
        add_config(cfg)
        added = {key: x for key, x in flatten_config(cfg).items() if before.get(key, ...) != x}
        set_values(cfg, added, Source(Origin.RECIPE, add_config.__name__))
    return cfg


def apply_overrides(cfg: CfgNode, overrides: Sequence[Any]) -> None:
    """Merge KEY, VALUE pairs, and replace stock components with their equivalents here."""
    if len(overrides) % 2:
        raise UserError(f"Overrides are KEY VALUE pairs: {' '.join(map(str, overrides))}")
    merge_values(cfg, dict(zip(overrides[::2], overrides[1::2])), OVERRIDE)
    current, sources = flatten_config(cfg), get_sources(cfg)
    for key, names in _REPLACEMENTS.items():
        if current[key] in names:
            merge_values(cfg, {key: current[key]}, sources.get(key, _REPLACEMENT))


def merge_values(cfg: CfgNode, values: Mapping[str, Any], source: Source) -> None:
    """`set_values` for keys that exist, with each value converted to its key's type."""
    current = flatten_config(cfg)
    location = "" if source == OVERRIDE else f" in {source.detail}"
    for key, value in values.items():
        if key not in current:
            matches = difflib.get_close_matches(key.upper(), current, n=1, cutoff=0.8)
            hint = f"Did you mean {matches[0]}? " if matches else ""
            raise UserError(
                f"Unknown config key {key}{location}. {hint}For a key of your own, give --import "
                "a module with a function add_NAME_config(cfg)."
            )
        value = _convert_value(value, current[key], key + location)
        value = _REPLACEMENTS[key].get(value, value) if key in _REPLACEMENTS else value
        set_values(cfg, {key: value}, source)
    is_range = cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range"
    if is_range and len(cfg.INPUT.MIN_SIZE_TRAIN) != 2:  # only two sizes make a range
        set_values(cfg, {"INPUT.MIN_SIZE_TRAIN_SAMPLING": "choice"}, source)


def _convert_value(raw_value: Any, old_value: Any, key: str) -> Any:
    """yacs's decoding, which also takes 1 for 1.0, true for True and one element for a list."""
    if isinstance(old_value, str) and isinstance(raw_value, str | Path):
        decoded = CfgNode._decode_cfg_value(str(raw_value))
        return decoded if isinstance(decoded, str) else str(raw_value)
    value = CfgNode._decode_cfg_value(raw_value)
    if isinstance(old_value, bool) and isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower(), value)
    elif isinstance(old_value, float) and type(value) is int:
        value = float(value)
    elif isinstance(old_value, list | tuple):
        elements = value if isinstance(value, list | tuple) else [value]
        if not (isinstance(value, str) and value.startswith(("(", "["))):
            value = type(old_value)(elements)
    if old_value is not None and type(value) is not type(old_value):
        example = "('a', 'b')" if old_value in ((), []) else repr(old_value)
        raise UserError(f"{key} is {raw_value!r}; it takes a value like {example}.")
    return value
