"""The component contract, and the only code that inspects overrides and hooks.

`supports_padding()` declares that a component's padded methods compute what its Detectron2 steps
would. `supports_capture()` declares that a CUDA graph may replay it without its Python code.
A declaration covers only the class that makes it, so a subclass that changes a step and declares
nothing takes the slower path that runs its code.
"""

from collections.abc import Iterable
from typing import Any

from detectron2 import layers
from detectron2.layers import batch_norm
from detectron2.modeling import (
    BaseMaskRCNNHead,
    FastRCNNOutputLayers,
    GeneralizedRCNN,
    ResNet,
    StandardROIHeads,
)
from detectron2.modeling.anchor_generator import BufferList, DefaultAnchorGenerator
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.meta_arch.dense_detector import DenseDetector
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator.rpn import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import FastRCNNConvFCHead, MaskRCNNConvUpsampleHead
from fvcore.nn.precise_bn import get_bn_modules
from torch import nn

# By Detectron2 class: the methods that the padded path does not call.
_STEPS = {
    GeneralizedRCNN: "preprocess_image",
    DenseDetector: "preprocess_image forward_inference inference_single_image",
    DefaultAnchorGenerator: "forward _grid_anchors",
    Matcher: "__call__ set_low_quality_matches_ match_boxes",
    RPN: "forward predict_proposals",
    StandardROIHeads: "forward forward_with_given_boxes _forward_box _forward_mask "
    "_forward_keypoint _run_stage _create_proposals_from_boxes",
    ROIPooler: "forward",
    FastRCNNOutputLayers: "inference predict_boxes predict_probs",
    BaseMaskRCNNHead: "forward",
}
# Further methods that only training calls. Overriding them does not affect inference or export.
_TRAINING_STEPS = {
    DenseDetector: "forward_training label_anchors losses match_anchors _match_anchors "
    "compute_ctrness_targets",
    RPN: "label_and_sample_anchors _subsample_labels losses",
    StandardROIHeads: "label_and_sample_proposals _sample_proposals _match_and_label_boxes",
    FastRCNNOutputLayers: "losses box_reg_loss predict_boxes_for_gt_classes",
}
# A graph captures `PaddedDetector.run_stages`, and skips these callers of it.
_ENTRY_POINTS = "forward", "inference", "detect", "compute_losses", "compute_training_outputs"
# Detectron2's classes cannot declare anything, so these two lists do it for them.
_PADDED_STOCK_CLASSES = DefaultAnchorGenerator, Matcher, BaseMaskRCNNHead
_CAPTURABLE_STOCK_CLASSES = (
    BufferList,
    DefaultAnchorGenerator,
    FastRCNNConvFCHead,
    LastLevelMaxPool,
    MaskRCNNConvUpsampleHead,
    Matcher,
    ResNet,
    StandardRPNHead,
)


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module` itself has a forward or a backward hook."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def inherits_methods(value: Any, base: type, *names: str) -> bool:
    """Return whether `value`, an instance or a class, has all of `base`'s methods `names`."""

    def get_function(owner: Any, name: str) -> Any:
        method = getattr(owner, name, None)
        return getattr(method, "__func__", method)

    is_derived = issubclass(value, base) if isinstance(value, type) else isinstance(value, base)
    return is_derived and all(get_function(value, x) is get_function(base, x) for x in names)


def can_bypass(module: Any, base: type, *names: str) -> bool:
    """Return whether calling `module` runs only `base`'s `forward` and methods `names`."""
    return inherits_methods(module, base, "forward", *names) and not has_hooks(module)


def is_unmodified(module: nn.Module, *classes: type) -> bool:
    """Return whether `module` and its descendants are exactly `classes`, and have no hooks."""
    return all(type(child) in classes and not _is_intercepted(child) for child in module.modules())


def _is_intercepted(module: nn.Module) -> bool:
    return "forward" in vars(module) or has_hooks(module)


def can_run_padded(component: Any, is_in_forward: bool = False, for_losses: bool = False) -> bool:
    """Return whether the padded path may replace the steps of `component` in its current mode.

    Args:
        is_in_forward: the caller is `component.forward`, whose overrides and hooks have run.
        for_losses: check the training steps in evaluation mode too.
    """
    is_training = for_losses or getattr(component, "training", True)
    tables = [_STEPS, _TRAINING_STEPS] if is_training else [_STEPS]
    steps = [x for table in tables for base, x in table.items() if isinstance(component, base)]
    names = set(" ".join(steps).split()) - ({"forward"} if is_in_forward else set())
    if "forward" in names and has_hooks(component):
        return False
    if owner := next((x for x in type(component).__mro__ if "supports_padding" in vars(x)), None):
        return inherits_methods(component, owner, *names) and component.supports_padding()
    return any(inherits_methods(component, base, *names) for base in _PADDED_STOCK_CLASSES)


def can_capture_children(component: Any) -> bool:
    """A `supports_capture` for a class whose own code is capturable and whose children may vary."""
    return _declares_capture(component) and not _find_uncapturable(_list_children(component))


def get_capture_blocker(model: Any) -> str | None:
    """Return why `model` cannot run as a CUDA graph, or None if it can."""
    if not can_run_padded(model):
        return "it has a stock component, or one with a hook or an overridden step"
    base = next(x for x in reversed(type(model).__mro__) if "run_stages" in vars(x))
    if not inherits_methods(model, base, *_ENTRY_POINTS):
        return "it overrides a method that a graph would skip, such as `compute_losses` or `detect`"
    if get_bn_modules(model):
        return "padding would change its batch statistics"
    if any(map(_is_intercepted, model.modules())):
        return "a module has a hook or a replaced `forward`"
    if name := _find_uncapturable([model]):
        return f"{name} does not declare `supports_capture()`, or returns False"
    return None


def _declares_capture(component: Any) -> bool:
    return "supports_capture" in vars(type(component))


def _list_children(component: Any) -> list[Any]:
    matchers = [value for value in vars(component).values() if isinstance(value, Matcher)]
    return [*component.children(), *matchers] if isinstance(component, nn.Module) else []


def _find_uncapturable(components: Iterable[Any]) -> str | None:
    """Return the class name of the innermost component that prevents a capture, if any does."""
    for component in components:
        cls, is_declared = type(component), _declares_capture(component)
        if is_declared and component.supports_capture():
            continue
        is_layer = any(getattr(x, cls.__name__, None) is cls for x in (nn, layers, batch_norm))
        if not (is_declared or is_layer or cls in _CAPTURABLE_STOCK_CLASSES):
            return cls.__name__
        if (name := _find_uncapturable(_list_children(component))) or is_declared:
            return name or cls.__name__
    return None


def is_padded_rcnn(model: Any) -> bool:
    """Return whether `model` is an R-CNN with the padded path, as `AccurateRCNN` is."""
    return isinstance(model, GeneralizedRCNN) and hasattr(model, "run_stages")
