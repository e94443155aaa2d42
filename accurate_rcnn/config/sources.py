"""The source of each value of a config. Clones and pickles of the config keep these records."""

from collections.abc import Mapping
from enum import StrEnum
from functools import reduce
from typing import Any, NamedTuple

from detectron2.config import CfgNode

from .defaults import flatten_config, get_default_config


class Origin(StrEnum):
    RECIPE = "recipe"  # one of this project's config files
    WEIGHTS = "weights"
    DATA = "data"
    MACHINE = "machine"
    USER = "user"


class Source(NamedTuple):
    origin: Origin
    detail: str


OVERRIDE = Source(Origin.USER, "override")
SCRIPT = Source(Origin.USER, "set in Python")


def set_values(cfg: CfgNode, values: Mapping[str, Any], source: Source) -> None:
    """Set `values` by dotted key, without checking their types, and record their `source`."""
    records = vars(cfg).setdefault("source_records", {})
    for key, value in values.items():
        *parents, leaf = key.split(".")
        reduce(lambda node, name: node.setdefault(name, CfgNode()), parents, cfg)[leaf] = value
        records[key] = source, repr(value)


def get_sources(cfg: CfgNode) -> dict[str, Source]:
    """Return the source of each key that was set. A change without a record is the user's."""
    records, defaults = vars(cfg).get("source_records", {}), flatten_config(get_default_config())
    sources = {}
    for key, value in flatten_config(cfg).items():
        if key in records:
            source, recorded_value = records[key]
            sources[key] = source if recorded_value == repr(value) else SCRIPT
        elif defaults.get(key, ...) != value:
            sources[key] = SCRIPT
    return sources


def get_keys_from(cfg: CfgNode, *origins: Origin) -> set[str]:
    """Return the keys whose values came from one of `origins`."""
    return {key for key, source in get_sources(cfg).items() if source.origin in origins}


def describe_sources(cfg: CfgNode) -> str:
    """Return a line for each value that differs from its default or that the user set."""
    values, defaults = flatten_config(cfg), flatten_config(get_default_config())
    return "\n".join(
        f"{key} {values[key]!r}  # {origin}: {detail}"
        for key, (origin, detail) in sorted(get_sources(cfg).items())
        if values[key] != defaults.get(key, ...) or (origin, detail) == OVERRIDE
    )
