"""The summary of its settings that `accurate-rcnn train` prints before it starts."""

import torch
from detectron2.config import CfgNode

from ..data.records import Record
from ..data.transforms.crops import split_into_tiles
from ..modeling.backbone.frozen_vit import FROZEN_VIT_BACKBONE_NAME
from ..modeling.backbone.timm_backbone import uses_timm_weights
from ..modeling.meta_arch.dense import is_one_stage
from ..runtime.precision import resolve_dtype
from .recipe import count_epoch_steps

_AUGMENTATION_NAMES = {
    "SCALE_JITTER": "scale",
    "COLOR_JITTER": "colour",
    "ROTATION": "rotation",
    "VERTICAL_FLIP": "vertical flips",
    "MOSAIC": "mosaic",
    "COPY_PASTE": "copy-paste",
    "VARIANT_COUNT": "variants",
}


def describe_recipe(cfg: CfgNode, records: list[Record]) -> str:
    """Return one line for each group of settings in `cfg`, for the training `records`."""
    model, solver, sizes = cfg.MODEL, cfg.SOLVER, cfg.INPUT
    switches = {
        "EIoU": model.EIOU.MATCH_ON or model.EIOU.NMS_ON,
        "deformable FPN": model.FPN.DEFORM_ON,
        "FRM": model.FRM.ENABLED,
        "quality head": model.ROI_BOX_HEAD.QUALITY_ON,
        model.META_ARCHITECTURE.removeprefix("Accurate"): is_one_stage(cfg),
        "masks": model.MASK_ON,
    }
    dtype = str(resolve_dtype(model.PRECISION, torch.device(model.DEVICE))).removeprefix("torch.")
    flip = "no flips"
    if sizes.RANDOM_FLIP != "none":
        flip = f"{sizes.RANDOM_FLIP} flips (INPUT.RANDOM_FLIP none turns them off)"
    tiles, sides = split_into_tiles(records, sizes.TILE_SIZE), sizes.MIN_SIZE_TRAIN
    unit = "a tile" if sizes.TILE_SIZE else "an image"
    augmentations = [
        f"short side {' to '.join(map(str, sorted({min(sides), max(sides)})))}",
        flip,
        *(f"{name} {sizes[key]}" for key, name in _AUGMENTATION_NAMES.items() if sizes[key]),
    ]
    budget = f"{solver.MAX_MINUTES:g} minutes, and at most " if solver.MAX_MINUTES else ""
    period = f"every {cfg.TEST.EVAL_PERIOD or solver.MAX_ITER} steps"
    average = f", weights averaged with decay {solver.EMA_DECAY}" if solver.EMA_DECAY else ""
    resnet = f"ResNet-{model.RESNETS.DEPTH}"
    backbone = model.TIMM.NAME or resnet
    if model.BACKBONE.NAME == FROZEN_VIT_BACKBONE_NAME:
        backbone = f"{resnet} beside a frozen {model.TIMM.NAME}"
    lines = {
        "model": ", ".join([backbone, *(name for name, is_on in switches.items() if is_on)]),
        "weights": model.WEIGHTS or ("timm's" if uses_timm_weights(cfg) else "random"),
        "device": f"{model.DEVICE}, {dtype}",
        "image size": f"short side {sizes.MIN_SIZE_TEST}, long side up to {sizes.MAX_SIZE_TEST}",
        "tiles": sizes.TILE_SIZE
        and (
            f"{sizes.TILE_SIZE} pixels, each resized as an image; {len(tiles):,} crops an epoch "
            "(--tile 0 turns them off)"
        ),
        "augmentation": ", ".join(augmentations),
        "schedule": (
            f"{budget}{solver.MAX_ITER / count_epoch_steps(cfg, tiles):.4g} epochs: "
            f"{solver.MAX_ITER} steps of {solver.IMS_PER_BATCH} images, "
            f"{solver.WARMUP_ITERS} to warm up"
        ),
        "optimizer": f"{solver.OPTIMIZER} at rate {solver.BASE_LR:.2g}{average}",
        "validation": (
            f"{'as time allows' if budget else period}, "
            f"up to {cfg.TEST.DETECTIONS_PER_IMAGE} detections {unit}"
        ),
    }
    return "\n".join(f"{name + ':':14}{text}" for name, text in lines.items() if text)
