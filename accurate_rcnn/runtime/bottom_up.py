"""The backbone contract: the optional members of a backbone, and the defaults without them.

The bottom-up network is the pretrained part of a backbone, without the FPN. Either may define:

    load_pretrained(weights): load a file that holds no detector, such as ImageNet weights.
    get_lr_factors(factor, decay): return the learning rate's factor by parameter, given
        `SOLVER.BACKBONE_LR_FACTOR` and `SOLVER.LAYER_LR_DECAY`.

The backbone itself may define `supports_margin()`; see `can_ignore_margin`. The config is
resolved before any module exists, so `get_preprocessing(cfg)` is an attribute of the class or
function in `BACKBONE_REGISTRY`.
"""

from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, ResNet
from torch import Tensor, nn


def find_bottom_up(model: nn.Module) -> nn.Module | None:
    """Return the network under `model`'s FPN or `SimpleFeaturePyramid`, or a lone ResNet."""
    for name, module in model.named_modules():
        if name.endswith(".bottom_up") or name == "backbone.net" or isinstance(module, ResNet):
            return module
    return None


def find_backbone_method(model: nn.Module, name: str) -> Any:
    """Return the method `name` of `model`'s backbone or bottom-up network, or None."""
    owners = getattr(model, "backbone", None), find_bottom_up(model)
    return next((getattr(owner, name) for owner in owners if hasattr(owner, name)), None)


def get_lr_factors(model: nn.Module, factor: float, decay: float) -> dict[Tensor, float]:
    """Return the factors of `model`'s backbone. By default its bottom-up network has `factor`."""
    if method := find_backbone_method(model, "get_lr_factors"):
        return method(factor, decay)
    bottom_up = find_bottom_up(model)
    return {} if bottom_up is None else dict.fromkeys(bottom_up.parameters(), factor)


def get_backbone_preprocessing(cfg: CfgNode) -> dict[str, Any]:
    """Return the `MODEL.PIXEL_*` and `INPUT.FORMAT` values that `cfg`'s backbone declares."""
    builder: Any = dict(BACKBONE_REGISTRY).get(cfg.MODEL.BACKBONE.NAME)
    return builder.get_preprocessing(cfg) if hasattr(builder, "get_preprocessing") else {}


def can_ignore_margin(backbone: Any) -> bool:
    """Return whether `backbone` declares that its `compute_pyramid` is unaffected by a margin."""
    return hasattr(backbone, "supports_margin") and backbone.supports_margin()
