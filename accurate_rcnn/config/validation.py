"""Checks of config values for which Detectron2 has only an assertion, or no check."""

import math
from collections.abc import Sequence

import torch
from detectron2.config import CfgNode

from ..errors import UserError
from .defaults import flatten_config

_CHOICES = {
    "MODEL.PRECISION": ("auto", "fp32", "bf16", "fp16", "int8"),
    "MODEL.BACKEND": ("auto", "torch", "cpu", "triton"),
    "MODEL.RESNETS.DEPTH": (18, 34, 50, 101, 152),
    "INPUT.FORMAT": ("RGB", "BGR"),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "none"),
    "SOLVER.OPTIMIZER": ("SGD", "AdamW"),
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": ("value", "norm", "full_model"),
    "DATALOADER.SAMPLER_TRAIN": ("TrainingSampler", "RepeatFactorTrainingSampler"),
    "MODEL.LOAD_PROPOSALS": (False,),
}
_MINIMA = {
    "INPUT.VARIANT_COUNT": 0,
    "MODEL.EIOU.CENTERNESS_POWER": 0,
    "MODEL.FRM.CHANNELS": 2,
    "MODEL.ROI_HEADS.JITTERED_GT_COUNT": 0,
    "MODEL.ROI_HEADS.PASS_COUNT_TEST": 1,
    "SOLVER.ACCUMULATE_STEPS": 1,
    "SOLVER.CHECKPOINT_PERIOD": 1,
    "SOLVER.IMS_PER_BATCH": 1,
    "SOLVER.MAX_ITER": 1,
    "TEST.DETECTIONS_PER_IMAGE": 1,
}
_RANGES = {
    "INPUT.COLOR_JITTER": (0, 1),
    "INPUT.COPY_PASTE": (0, 1),
    "INPUT.MOSAIC": (0, 1),
    "INPUT.ROTATION": (0, 180),
    "INPUT.VERTICAL_FLIP": (0, 1),
    "MODEL.ROI_HEADS.VOTE_THRESH_TEST": (0, 1),
}
MIN_TILE_SIZE = 32


def validate_config(cfg: CfgNode) -> None:
    """Raise a UserError that names the first key of `cfg` with an invalid value."""
    values = flatten_config(cfg)
    for key, choices in _CHOICES.items():
        if values[key] not in choices:
            raise UserError(f"{key} is {values[key]!r}; use {' or '.join(map(str, choices))}.")
    for key, minimum in _MINIMA.items():
        if values[key] < minimum:
            raise UserError(f"{key} is {values[key]}; it must be at least {minimum}.")
    for key, (minimum, maximum) in _RANGES.items():
        if not minimum <= values[key] <= maximum:
            raise UserError(f"{key} is {values[key]}; it must be from {minimum} to {maximum}.")
    if (tile_size := cfg.INPUT.TILE_SIZE) and tile_size < MIN_TILE_SIZE:
        raise UserError(
            f"INPUT.TILE_SIZE is {tile_size}; give at least {MIN_TILE_SIZE} pixels, or 0 for none."
        )
    scales, levels = cfg.INPUT.SCALE_JITTER, cfg.INPUT.PIXEL_RANGE
    if scales and not (_is_number_pair(scales) and 0 < scales[0] <= scales[1] < math.inf):
        raise UserError(f"INPUT.SCALE_JITTER is {scales}; give (MIN, MAX), as in (0.5, 2).")
    if not 0 <= (decay := cfg.SOLVER.EMA_DECAY) < 1:
        raise UserError(f"SOLVER.EMA_DECAY is {decay}; it must be at least 0 and below 1.")
    if not 0 <= (minutes := cfg.SOLVER.MAX_MINUTES) < math.inf:
        raise UserError(f"SOLVER.MAX_MINUTES is {minutes}; give a number above 0, or 0 for none.")
    if not cfg.SOLVER.BASE_LR > 0:
        raise UserError(f"SOLVER.BASE_LR is {cfg.SOLVER.BASE_LR}; it must be above 0.")
    if levels and not (_is_number_pair(levels) and levels[0] < levels[1]):
        raise UserError(f"INPUT.PIXEL_RANGE is {levels}; give (BLACK, WHITE), as in (0, 4095).")
    resnet = cfg.MODEL.RESNETS
    if resnet.DEPTH < 50 and resnet.RES2_OUT_CHANNELS != 64:
        raise UserError(f"ResNet-{resnet.DEPTH} needs MODEL.RESNETS.RES2_OUT_CHANNELS 64.")
    # Only the name is checked: using a GPU here would create a CUDA context on it in every rank.
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if cfg.MODEL.DEVICE not in devices:
        raise UserError(
            f"The device is {cfg.MODEL.DEVICE!r}; this machine has {', '.join(devices)}."
        )


def _is_number_pair(values: Sequence[object]) -> bool:
    return len(values) == 2 and all(isinstance(value, int | float) for value in values)
