"""ResNet weights: their conversion to Detectron2's names, and the config that they imply."""

import re
from collections.abc import Iterable
from typing import Any

from detectron2.checkpoint.c2_model_loading import convert_basic_c2_names

from .base import Weights

# By whether the blocks are bottlenecks, and by the number of blocks in res4.
_DEPTHS = {(False, 2): 18, (False, 6): 34, (True, 6): 50, (True, 23): 101, (True, 36): 152}
# The classifier, and the bias of MSRA's stem, which Detectron2's stem lacks and also ignores.
_UNUSED_RESNET_WEIGHTS = re.compile(r"(stem\.)?(fc|linear|pred)|stem\.conv1\.bias")


def is_caffe2(names: Iterable[str]) -> bool:
    return any(name.startswith("conv1_w") for name in names)


def convert_resnet_names(weights: Weights) -> Weights:
    """Return torchvision's or Caffe2's ResNet `weights` under Detectron2's names."""
    weights = {name: value for name, value in weights.items() if not name.endswith("_momentum")}
    if is_caffe2(weights):
        names = convert_basic_c2_names(list(weights))
    else:
        names = list(map(_convert_torchvision_name, weights))
    pairs = zip(names, weights.values())
    return {name: value for name, value in pairs if not _UNUSED_RESNET_WEIGHTS.match(name)}


def _convert_torchvision_name(name: str) -> str:
    name = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", name)
    name = re.sub(r"^(?=conv1\.|bn1\.)", "stem.", name)
    name = re.sub(r"\bbn(\d)", r"conv\1.norm", name)
    return name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")


def infer_resnet_config(weights: Weights) -> dict[str, Any]:
    """Return the `MODEL.RESNETS` depth and widths for `weights` in Detectron2's names, if any."""
    is_bottleneck = "res2.0.conv3.weight" in weights
    block_count = sum(x.startswith("res4.") and x.endswith("conv1.weight") for x in weights)
    depth = _DEPTHS.get((is_bottleneck, block_count))
    if not depth or "stem.conv1.weight" not in weights:
        return {}
    width, group_width = weights["res2.0.conv2.weight"].shape[:2]
    values = {"DEPTH": depth, "STEM_OUT_CHANNELS": len(weights["stem.conv1.weight"])}
    values["RES2_OUT_CHANNELS"] = len(weights["res2.0.conv3.weight"]) if is_bottleneck else width
    if is_bottleneck:
        values |= {"WIDTH_PER_GROUP": group_width, "NUM_GROUPS": width // group_width}
    return {f"MODEL.RESNETS.{key}": value for key, value in values.items()}


def get_zoo_preprocessing(weights: Weights) -> dict[str, Any]:
    """Return the preprocessing of a ResNet or ResNeXt from Caffe2 or Detectron2's zoo."""
    kernels = (value for value in weights.values() if value.shape[2:] == (3, 3))
    is_resnext = any(len(kernel) >= 32 * kernel.shape[1] for kernel in kernels)
    config = infer_resnet_config(weights)
    depth, group_count = (config.get(f"MODEL.RESNETS.{key}") for key in ("DEPTH", "NUM_GROUPS"))
    # All but X-101-32x8d have the standard deviation folded into the stem's weights.
    is_folded = not is_resnext or depth == 152 or group_count == 64
    return {
        "MODEL.PIXEL_MEAN": [103.53, 116.28, 123.675],
        "MODEL.PIXEL_STD": [1.0, 1.0, 1.0] if is_folded else [57.375, 57.12, 58.395],
        "INPUT.FORMAT": "BGR",
        "MODEL.RESNETS.STRIDE_IN_1X1": not is_resnext,
    }
