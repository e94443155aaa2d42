"""Config keys, files, sources and layers. These imports are the package's interface."""

# ruff: noqa: F401
from .defaults import add_keys, flatten_config, get_config_overrides, get_default_config
from .files import find_config, read_config_files
from .loading import apply_overrides, build_config_from_overrides, load_config, merge_values
from .resolution import Layer, is_resolved, resolve_config
from .sources import OVERRIDE, SCRIPT, Origin, Source, describe_sources, get_keys_from, get_sources
from .validation import validate_config
