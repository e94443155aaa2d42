"""The input and the output of a weights converter."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

Weights = dict[str, Tensor]
ZOO_AUTHOR = "Detectron2 Model Zoo"


class WeightsFile(NamedTuple):
    path: Path
    weights: Weights
    author: str  # the `__author__` entry of Detectron2's files, or ""
    zoo_config: str  # the name of its config in Detectron2's zoo if the source states it, or ""


class Conversion(NamedTuple):
    weights: Weights  # a detector's have Detectron2's names
    config: dict[str, Any]  # the known values of its training config, by dotted key
    class_names: list[str] | None
    is_detector: bool


# Returns None for a file of another format.
Converter = Callable[[WeightsFile], Conversion | None]
