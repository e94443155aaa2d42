"""What a run directory records about the training of its model."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..config import flatten_config
from ..errors import UserError
from ..utils.files import read_json, read_text

_MAX_CONFIG_BYTES = 2**24


class TrainingFacts(NamedTuple):
    config: dict[str, Any]  # by dotted key
    image_count: int
    object_counts: Counter[str]  # by class name


def read_training_facts(run_directory: Path) -> TrainingFacts | None:
    """Read `config.yaml` and `check.json`.

    Returns:
        None if they do not describe the training data, as for a checkpoint that was copied out of
        its run directory or was trained on a registered data set.
    """
    object_counts, image_count = Counter[str](), 0
    try:
        text = read_text(run_directory / "config.yaml", _MAX_CONFIG_BYTES)
        config = flatten_config(yaml.safe_load(text))
        summaries = read_json(run_directory / "check.json")
        for path, _, split in (name.rpartition(":") for name in config["DATASETS.TRAIN"]):
            object_counts.update(summaries[path]["splits"][split]["objects_per_class"])
            image_count += summaries[path]["splits"][split]["images"]
    except (UserError, yaml.YAMLError, KeyError):
        return None
    return TrainingFacts(config, image_count, object_counts)
