"""Which models can run as a graph. A graph replays kernels, and none of their Python code."""

from typing import Any

from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import ResNet
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from fvcore.nn.precise_bn import get_bn_modules

from ..modeling import AccurateRCNN, DeformableFPN
from ..modeling.fpn import can_ignore_margin
from ..modeling.introspection import is_unmodified

_TIMM_PACKAGES = tuple(
    f"timm.{name}"
    for name in ("layers.", "models._features", "models.convnext", "models.vision_transformer")
)
_KNOWN_PACKAGES = "torch.nn.", "detectron2.", "accurate_rcnn.", *_TIMM_PACKAGES
# Detectron2's other backbones build indices on the host.
_KNOWN_STOCK_BACKBONE_CLASSES = FrozenBatchNorm2d, LastLevelMaxPool, ResNet


def find_obstacle(model: Any) -> str | None:
    """Return why `model` cannot run as a graph, or None if it can."""
    if not isinstance(model, AccurateRCNN) or not model.supports_padding():
        return "it has a stock component, or one with a hook or an overridden step"
    for module in model.modules():
        matchers = [value for value in vars(module).values() if isinstance(value, Matcher)]
        for component_class in map(type, (module, *matchers)):
            if component_class is ROIPooler or not component_class.__module__.startswith(
                _KNOWN_PACKAGES
            ):
                return f"{component_class.__name__} may depend on the host"
    if not is_unmodified(model, *set(map(type, model.modules()))):
        return "a module has a hook or a replaced `forward`"
    if get_bn_modules(model):
        return "padding would change its batch statistics"
    if not isinstance(model.backbone, DeformableFPN):
        return f"{type(model.backbone).__name__} may depend on the host"
    for layer_class in map(type, model.backbone.modules()):
        is_stock = layer_class.__module__.startswith("detectron2.")
        if is_stock and layer_class not in _KNOWN_STOCK_BACKBONE_CLASSES:
            return f"{layer_class.__name__} may depend on the host"
    return None


def needs_exact_shapes(model: Any) -> bool:
    return not can_ignore_margin(getattr(model, "backbone", None))
