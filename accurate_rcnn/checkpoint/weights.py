"""Fitting a checkpoint's weights to a model. What does not fit is an error, never a warning."""

import re
from collections.abc import Sequence

from detectron2.modeling import ResNet
from torch import Tensor, nn

from ..errors import UserError, format_names
from ..log import logger
from .classes import transfer_classes
from .files import Checkpoint
from .names import QUALITY_HEAD, convert_resnet_names, is_detector

Weights = dict[str, Tensor]

# These start as the identity, so a stock checkpoint needs none of them.
_IDENTITY_LAYERS = re.compile(r"\.fpn_deform\d|\.frm\.")
_DERIVED = re.compile(r"^pixel_(mean|std)$|\.cell_anchors|\.num_batches_tracked$")
# A frozen ViT takes this buffer, or its absence, from a detector's checkpoint.
_INPUT_TRANSFORM = ".trunk.input_transform"
# Stock's one-stage models do not store theirs.
_LOSS_NORMALIZER = re.compile(r"^loss_normalizer$")
_BOTTOM_UP_PREFIXES = "backbone.bottom_up.", "backbone.net.", "backbone."
# What Detectron2's Swin and ViT add to an ImageNet model, and what they and RegNet leave out of it.
_DETECTION_LAYERS = re.compile(r"^norm\d\.|\.rel_pos_|\.relative_position_index$|\.residual\.")
_CLASSIFIER_LAYERS = re.compile(r"^(head|fc|fc_norm|norm)\.|^cls_token$|\.attn_mask$")
_OPTIONAL_HEADS = "mask", "keypoint"


def load_weights(
    model: nn.Module,
    checkpoint: Checkpoint,
    warm_start: bool = False,
    class_names: Sequence[str] = (),
) -> None:
    """Load `checkpoint` into `model`, or raise a UserError that names each misfit.

    Args:
        warm_start: also accept ImageNet weights, other classes, and a missing head.
        class_names: `model`'s, by which a warm start matches the predictor's rows.
    """
    state = model.state_dict()
    expected = {name: value for name, value in state.items() if not _DERIVED.search(name)}
    loaded = {name: x for name, x in checkpoint.weights.items() if not _DERIVED.search(name)}
    if not is_detector(loaded):
        if not warm_start:
            raise UserError(f"{checkpoint.path} holds no trained detector. Give a run directory.")
        if any(".bottom_up.model." in name for name in expected):
            raise UserError(
                f"{checkpoint.path} is not a detector. For timm's own weights, set MODEL.WEIGHTS "
                f"''."
            )
        is_resnet = any(isinstance(module, ResNet) for module in model.modules())
        expected, loaded = (_match_resnet if is_resnet else _match_bottom_up)(expected, loaded)
    else:
        state = {name: x for name, x in state.items() if not name.endswith(_INPUT_TRANSFORM)}
        expected = {name: x for name, x in expected.items() if name in state}
        expected |= {name: x for name, x in loaded.items() if name.endswith(_INPUT_TRANSFORM)}
        expected, loaded = _match_heads(checkpoint, expected, loaded, warm_start)
        if warm_start:
            loaded |= transfer_classes(checkpoint, expected, class_names)
    _require_fit(checkpoint, expected, loaded)
    counters = {
        k: x for k, x in checkpoint.weights.items() if k.endswith("_tracked") and k in state
    }
    model.load_state_dict(state | loaded | counters)


def _match_resnet(expected: Weights, loaded: Weights) -> tuple[Weights, Weights]:
    """Return the model's ResNet weights, and the ImageNet file's under the same names."""
    stem_name = next((name for name in expected if "stem." in name), "backbone.stem.")
    prefixes = [stem_name.partition("stem.")[0], "roi_heads.res5."]
    has_res5_head = any(name.startswith(prefixes[1]) for name in expected)  # as C4 models have
    loaded = {
        ("roi_heads." if has_res5_head and name.startswith("res5.") else prefixes[0]) + name: value
        for name, value in convert_resnet_names(loaded).items()
    }
    if any(".trunk." in name for name in expected):  # which replaces the last stages
        stages = {name.removeprefix(prefixes[0]).partition(".")[0] for name in expected}
        absent = tuple(f"{prefixes[0]}{x}." for x in ("res4", "res5") if x not in stages)
        loaded = {name: value for name, value in loaded.items() if not name.startswith(absent)}
    # Caffe2's files have the batch statistics folded in.
    expected = {
        name: value
        for name, value in expected.items()
        if name.startswith(tuple(prefixes)) and (name in loaded or ".running_" not in name)
    }
    return expected, loaded


def _match_bottom_up(expected: Weights, loaded: Weights) -> tuple[Weights, Weights]:
    """`_match_resnet` for another network, whose names the ImageNet file already has."""
    prefix = next(x for x in _BOTTOM_UP_PREFIXES if any(name.startswith(x) for name in expected))
    expected = {
        name: value
        for name, value in expected.items()
        if name.startswith(prefix)
        and (
            (suffix := name.removeprefix(prefix)) in loaded or not _DETECTION_LAYERS.search(suffix)
        )
    }
    return expected, {
        prefix + name: value
        for name, value in loaded.items()
        if prefix + name in expected or not _CLASSIFIER_LAYERS.search(name)
    }


def _match_heads(
    checkpoint: Checkpoint, expected: Weights, loaded: Weights, warm_start: bool
) -> tuple[Weights, Weights]:
    """Return both without the layers that either may lack."""

    def select_names(weights: Weights, other: Weights, pattern: re.Pattern[str]) -> Weights:
        return {name: x for name, x in weights.items() if name in other or not pattern.search(name)}

    expected = select_names(expected, loaded, _LOSS_NORMALIZER)
    if warm_start or checkpoint.config is None:
        expected = select_names(expected, loaded, _IDENTITY_LAYERS)
    if warm_start:
        expected = select_names(expected, loaded, QUALITY_HEAD)
        loaded = select_names(loaded, expected, QUALITY_HEAD)
    for head in _OPTIONAL_HEADS:
        pattern, head_name = re.compile(rf"\.{head}_"), f".{head}_head."
        if not any(head_name in name for name in expected):
            loaded = select_names(loaded, {}, pattern)
        elif warm_start and not any(head_name in name for name in loaded):
            logger.info(f"{checkpoint.path.name} has no {head} head, so that starts untrained.")
            expected = select_names(expected, {}, pattern)
    return expected, loaded


def _require_fit(checkpoint: Checkpoint, expected: Weights, loaded: Weights) -> None:
    misfits = {
        "missing from the file": [name for name in expected if name not in loaded],
        "not in the model": [name for name in loaded if name not in expected],
        "of another shape": [
            f"{name} {list(value.shape)}, not {list(expected[name].shape)}"
            for name, value in loaded.items()
            if name in expected and value.shape != expected[name].shape
        ],
    }
    if lines := [f"  {title}: {format_names(x, 4)}" for title, x in misfits.items() if x]:
        advice = "Use the config that they were trained with, or other MODEL.WEIGHTS."
        summary = f"The weights in {checkpoint.path} do not fit the model. {advice}"
        raise UserError("\n".join([summary, *lines]))
