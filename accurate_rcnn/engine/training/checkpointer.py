from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from torch import nn

from ...checkpoint import Checkpoint, load_weights, read_checkpoint, write_checkpoint
from ...data.splits.history import History, merge_image_keys
from ...errors import UserError, format_names
from .step_log import build_divergence_error


class Checkpointer(DetectionCheckpointer):
    """Saves atomically and in our format, and leaves `last_checkpoint` to the trainer."""

    def __init__(self, model: nn.Module, cfg: CfgNode, history: History) -> None:
        super().__init__(model, cfg.OUTPUT_DIR)
        self.cfg, self.history = cfg, history

    def save(self, name: str, **extras: Any) -> None:
        if not self.save_to_disk:
            return
        # Losses are read late, and a gradient can overflow under a finite loss.
        if not all(value.isfinite().all() for value in self.model.state_dict().values()):
            raise build_divergence_error(f"before {name}", "The weights are not finite.", [])
        path = Path(self.save_dir, f"{name}.pth")
        held_out, trained_on = list(self.history.held_out), torch.tensor(self.history.trained_on)
        write_checkpoint(
            path, self.model, self.cfg, held_out=held_out, trained_on=trained_on, **extras
        )

    def inherit_history(self, checkpoint: Checkpoint) -> None:
        keys = merge_image_keys(self.history.trained_on, checkpoint.get_history().trained_on)
        self.history = self.history._replace(trained_on=keys)

    def load(self, path: str, *_args: Any, **_options: Any) -> dict[str, Any]:
        """Load `path` as a warm start. `Trainer.resume_or_load` resumes a run instead."""
        if path:
            checkpoint, class_names = read_checkpoint(path), self.cfg.MODEL.ROI_HEADS.CLASS_NAMES
            load_weights(self.model, checkpoint, warm_start=True, class_names=class_names)
            self.inherit_history(checkpoint)
        return {}


def require_resumable(checkpoint: Checkpoint, cfg: CfgNode) -> dict[str, Any]:
    """Return the trainer's state in `checkpoint`, if a run with `cfg` can continue from it."""
    path, class_names = checkpoint.path, cfg.MODEL.ROI_HEADS.CLASS_NAMES
    if checkpoint.trainer is None or checkpoint.config is None:
        raise UserError(f"{path} cannot be resumed. Use it as MODEL.WEIGHTS of a new run.")
    if checkpoint.class_names != class_names:
        raise UserError(
            f"The run has the classes {format_names(checkpoint.class_names or [])}, and the data "
            f"now has {format_names(class_names)}. Start a new run with MODEL.WEIGHTS {path}."
        )
    return checkpoint.trainer
