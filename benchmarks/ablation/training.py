"""Training one run of a study, from wherever it was stopped."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from detectron2.config import CfgNode

from accurate_rcnn.checkpoint import read_checkpoint
from accurate_rcnn.config import build_config_from_overrides, flatten_config
from accurate_rcnn.data.records import Dataset
from accurate_rcnn.engine.launch import Cluster, launch
from accurate_rcnn.engine.run import set_up_rank
from accurate_rcnn.engine.run_directory import RunDirectory
from accurate_rcnn.engine.trainer import Trainer
from accurate_rcnn.errors import UserError, format_names

# These say where things are, or the trainer fills them in from the data.
_IGNORED_KEYS = (
    "DATASETS.",
    "OUTPUT_DIR",
    "MODEL.DEVICE",
    "MODEL.WEIGHTS",
    "MODEL.ROI_HEADS.CLASS_NAMES",
    "MODEL.ROI_HEADS.NUM_CLASSES",
)


def train(cfg: CfgNode, datasets: Mapping[str, Dataset], cluster: Cluster) -> None:
    directory = RunDirectory(cfg.OUTPUT_DIR)
    if last := directory.find_last_checkpoint():
        _require_same_settings(cfg, last)
    if not directory.final.exists():
        launch(partial(_train_rank, cfg, datasets), cluster, cfg.MODEL.DEVICE)


def _train_rank(cfg: CfgNode, datasets: Mapping[str, Dataset]) -> None:
    with set_up_rank(cfg):
        trainer = Trainer(cfg, datasets)
        trainer.resume_or_load(resume=True)
        trainer.train()


def _require_same_settings(cfg: CfgNode, checkpoint: Path) -> None:
    stored = flatten_config(build_config_from_overrides(read_checkpoint(checkpoint).config or {}))
    changed = [
        key
        for key, value in flatten_config(cfg).items()
        if stored.get(key) != value and not key.startswith(_IGNORED_KEYS)
    ]
    if changed:
        raise UserError(
            f"{checkpoint.parent} was trained with another {format_names(changed)}. "
            "Delete that directory, or choose another --output."
        )
