"""This project's config keys. Checkpoints store only their differences from these defaults,
so changing a default that shapes the model needs a new checkpoint format version."""

from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg


def add_keys(cfg: CfgNode) -> None:
    """Add this project's keys to a Detectron2 config, with their defaults."""
    model, solver = cfg.MODEL, cfg.SOLVER
    if model.DEVICE == "cuda" and not torch.cuda.is_available():
        model.DEVICE = "cpu"

    model.EIOU = CfgNode()
    # Choose the RPN's positive anchors by EIoU.
    model.EIOU.MATCH_ON = False
    # Suppress the RPN's proposals by EIoU.
    model.EIOU.NMS_ON = False
    # Choose the RoI heads' foreground by EIoU too.
    model.EIOU.ROI_MATCH_ON = False
    # EIoU = IoU * centerness ** CENTERNESS_POWER
    model.EIOU.CENTERNESS_POWER = 1.0
    # EIoU is lower than IoU, so it has its own thresholds. With MATCH_ON and NMS_ON these are added
    # to the RPN's threshold for positive anchors and to its NMS_THRESH.
    model.EIOU.MATCH_THRESH_SHIFT = 0.0
    model.EIOU.NMS_THRESH_SHIFT = 0.0

    # A deformable convolution before each top-down sum.
    model.FPN.DEFORM_ON = False

    # For the backbones build_timm_fpn_backbone and build_resnet_trunk_fpn_backbone.
    model.TIMM = CfgNode()
    model.TIMM.NAME = ""
    # Take the weights and the preprocessing from timm, if MODEL.WEIGHTS is empty. A frozen ViT
    # takes timm's weights unless MODEL.WEIGHTS has them.
    model.TIMM.PRETRAINED = True
    model.TIMM.DROP_PATH_RATE = 0.0

    model.FRM = CfgNode()
    # Shift the sampling points of the box and mask poolers.
    model.FRM.ENABLED = False
    # Width of the reduced features. Each of the geometry code's five paths has half as many.
    model.FRM.CHANNELS = 16

    # Predict how well each box fits its object, and multiply its score by the root of that.
    model.ROI_BOX_HEAD.QUALITY_ON = False
    # Also classify each RoI from the tokens of build_resnet_trunk_fpn_backbone's frozen ViT.
    model.ROI_BOX_HEAD.DIRECT_CLASSES_ON = False
    # Add this many randomly moved copies of an image's objects to its training proposals.
    model.ROI_HEADS.JITTERED_GT_COUNT = 0
    # Run the box head again on its own boxes, this many times in all, and average the scores.
    model.ROI_HEADS.PASS_COUNT_TEST = 1
    # Average each detection with the boxes of its class above this IoU with it. 0 is off.
    model.ROI_HEADS.VOTE_THRESH_TEST = 0.0

    # The weight of the aspect term when a BBOX_REG_LOSS_TYPE is "aiou".
    model.AIOU_ALPHA = 0.1
    # "auto", "fp32", "bf16", "fp16", or for inference on a CPU "int8". Coordinates and scores are
    # always fp32.
    model.PRECISION = "auto"
    # "auto"; "torch", which needs only torch and torchvision; "cpu"; or "triton", with CUDA graphs.
    # They compute the same. On a GPU "auto" checks "triton" against "torch" before it uses it.
    model.BACKEND = "auto"
    # The name of each class. Training fills these in, with NUM_CLASSES, from the data.
    model.ROI_HEADS.CLASS_NAMES = []

    # The classes to keep from each DIRECTORY:SPLIT, as NAME or NEW=OLD. Empty keeps all.
    cfg.DATASETS.CLASSES = ()

    # The values for black and white in images with more than 8 bits. Training takes them from the
    # data. Without them, each image is scaled by the depth that its own maximum suggests.
    cfg.INPUT.PIXEL_RANGE = ()
    # Whether those values are floats, so that an exported file must not take integers.
    cfg.INPUT.FLOAT_PIXELS = False
    # Train on crops, and predict on tiles, of this side in the image's own pixels. 0 is off.
    cfg.INPUT.TILE_SIZE = 0
    # The range of a random scale, after which the image is cropped to the size that it had.
    cfg.INPUT.SCALE_JITTER = ()
    # Brightness, contrast and saturation change by up to this fraction.
    cfg.INPUT.COLOR_JITTER = 0.0
    # Rotate by up to this many degrees either way.
    cfg.INPUT.ROTATION = 0.0
    # The probabilities of a vertical flip, of a mosaic of four images, and of pasting the objects
    # of another image.
    cfg.INPUT.VERTICAL_FLIP = 0.0
    cfg.INPUT.MOSAIC = 0.0
    cfg.INPUT.COPY_PASTE = 0.0
    # Repeat this many random augmentations of each image or tile, so that a frozen ViT's features
    # can be cached. 0 draws a new one each time.
    cfg.INPUT.VARIANT_COUNT = 0

    # "SGD" or "AdamW".
    solver.OPTIMIZER = "SGD"
    # Split each batch of IMS_PER_BATCH images into this many microbatches, to save memory.
    solver.ACCUMULATE_STEPS = 1
    # The rate of the bottom-up network, as a multiple of BASE_LR.
    solver.BACKBONE_LR_FACTOR = 1.0
    # In a timm model, each stage or block has this multiple of the rate of the one above it.
    solver.LAYER_LR_DECAY = 1.0
    # The rate of the deformable kernels and of the layers that predict offsets.
    solver.OFFSET_LR_FACTOR = 0.1
    # Validate and save an exponential moving average of the weights, with this decay. 0 is off.
    solver.EMA_DECAY = 0.0
    # Fit the schedule to this many minutes, in place of MAX_ITER. 0 is off.
    solver.MAX_MINUTES = 0.0
    # Stop after this many validations without a better AP. 0 never stops early.
    solver.EARLY_STOP_PATIENCE = 0
    # How many periodic checkpoints to keep. 0 keeps all.
    solver.KEEP_CHECKPOINTS = 0


def get_default_config() -> CfgNode:
    cfg = get_cfg()
    add_keys(cfg)
    return cfg


def flatten_config(node: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"MODEL": {"DEVICE": x}} -> {"MODEL.DEVICE": x}"""
    flat: dict[str, Any] = {}
    for key, value in node.items():
        if isinstance(value, dict):
            flat |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def get_config_overrides(cfg: CfgNode) -> dict[str, Any]:
    """Return the values that differ from the defaults, by dotted key.

    Versions of Detectron2 have different keys, so a whole config from one does not load in another.
    """
    defaults = flatten_config(get_default_config())
    return {key: x for key, x in flatten_config(cfg).items() if defaults.get(key, ...) != x}
