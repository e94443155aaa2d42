"""The config with which a checkpoint predicts."""

import os
from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode

from ..checkpoint import Checkpoint
from ..config import (
    Origin,
    Source,
    apply_overrides,
    build_config_from_overrides,
    get_config_overrides,
    get_default_config,
    load_config,
    merge_values,
)
from ..errors import UserError


def build_inference_config(
    checkpoint: Checkpoint,
    config: str | os.PathLike | CfgNode | None = None,
    overrides: Sequence[Any] = (),
    device: str | None = None,
) -> CfgNode:
    """Return the unresolved config that runs `checkpoint`: its own, or else `config`.

    Args:
        config: a file, a zoo name or a config object.
        overrides: KEY, VALUE pairs.
        device: by default a GPU if there is one, wherever the model was trained.
    """
    if isinstance(config, CfgNode):
        source = Source(Origin.USER, "config=")
        cfg = build_config_from_overrides(get_config_overrides(config), source)
    elif config is not None:
        cfg = load_config(os.fspath(config))
    elif checkpoint.config is not None:
        cfg = build_config_from_overrides(checkpoint.config)
    elif checkpoint.zoo_config:
        cfg = load_config(checkpoint.zoo_config)
    else:
        raise UserError(
            f"{checkpoint.path} was not written by Accurate R-CNN, so it needs its config: "
            "--config, or config= in Python, such as COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml."
        )
    values = {"MODEL.DEVICE": device or get_default_config().MODEL.DEVICE}
    if config is None and cfg.MODEL.PRECISION != "fp32":
        values["MODEL.PRECISION"] = "auto"
    merge_values(cfg, values, Source(Origin.MACHINE, "the device"))
    apply_overrides(cfg, ["MODEL.WEIGHTS", checkpoint.path, *overrides])
    return cfg
