"""This project's configs by name, as `detectron2.model_zoo` has Detectron2's."""

from detectron2.config import CfgNode
from torch import nn

from .checkpoint import load_weights, read_checkpoint
from .config import find_config, load_config
from .errors import UserError
from .modeling.build import build_model


def get_config_file(config_path: str) -> str:
    """The path of a config such as "COCO-Detection/accurate_rcnn_R_50_FPN_1x.yaml"."""
    return str(find_config(config_path))


def get_checkpoint_url(config_path: str) -> str:
    raise UserError(
        f"No trained weights are published for {config_path}. To warm-start from Detectron2's COCO "
        "model, train with the config finetune/accurate_rcnn_R_50_FPN_from_coco.yaml."
    )


def get_config(config_path: str, trained: bool = False) -> CfgNode:
    cfg = load_config(config_path)
    if trained:
        cfg.MODEL.WEIGHTS = get_checkpoint_url(config_path)
    return cfg


def get(config_path: str, trained: bool = False, device: str | None = None) -> nn.Module:
    """The model with the weights that its training starts from."""
    cfg = get_config(config_path, trained)
    cfg.MODEL.DEVICE = device or cfg.MODEL.DEVICE
    model = build_model(cfg)
    if cfg.MODEL.WEIGHTS:
        load_weights(model, read_checkpoint(cfg.MODEL.WEIGHTS), warm_start=True)
    return model
