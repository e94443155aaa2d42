from .defaults import add_keys, flatten_config, get_config_overrides, get_default_config
from .files import find_config, read_config_files
from .loading import (
    apply_overrides,
    build_config_from_overrides,
    load_config,
    merge_values,
)
from .resolution import Layer, is_resolved, resolve_config
from .sources import OVERRIDE, SCRIPT, Origin, Source, describe_sources, get_keys_from, get_sources
from .validation import validate_config

__all__ = [
    "OVERRIDE",
    "SCRIPT",
    "Layer",
    "Origin",
    "Source",
    "add_keys",
    "apply_overrides",
    "build_config_from_overrides",
    "describe_sources",
    "find_config",
    "flatten_config",
    "get_config_overrides",
    "get_default_config",
    "get_keys_from",
    "get_sources",
    "is_resolved",
    "load_config",
    "merge_values",
    "read_config_files",
    "resolve_config",
    "validate_config",
]
