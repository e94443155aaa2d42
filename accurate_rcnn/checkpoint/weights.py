"""Loading a checkpoint's weights into a model. A mismatch is an error, never a warning."""

import re
from collections.abc import Sequence
from typing import Any

from detectron2.modeling import ResNet
from torch import nn

from ..errors import UserError, format_names
from ..runtime.bottom_up import find_backbone_method, find_bottom_up
from ..utils.log import logger
from .classes import transfer_classes
from .converters.base import Weights
from .converters.resnet import convert_resnet_names
from .files import Checkpoint

QUALITY_HEAD = re.compile(r"box_predictor\.(\d\.)?quality\.")
# These start as the identity, so a stock checkpoint needs none of them.
_IDENTITY_LAYERS = re.compile(r"\.fpn_deform\d|\.frm\.")
# Buffers that the config determines.
_DERIVED = re.compile(r"^pixel_(mean|std)$|\.cell_anchors")
# Stock one-stage models store no loss normalizer, and a frozen batch norm no step counter.
_OPTIONAL_BUFFERS = re.compile(r"^loss_normalizer$|\.num_batches_tracked$")
# A frozen ViT takes this buffer, or its absence, from a detector's checkpoint.
_INPUT_TRANSFORM = ".trunk.input_transform"
# What Detectron2's Swin and ViT add to an ImageNet model, and what they and RegNet leave out of it.
_DETECTION_LAYERS = re.compile(r"^norm\d\.|\.rel_pos_|\.relative_position_index$|\.residual\.")
_CLASSIFIER_LAYERS = re.compile(r"^(head|fc|fc_norm|norm)\.|^cls_token$|\.attn_mask$")


def load_weights(
    model: nn.Module,
    checkpoint: Checkpoint,
    warm_start: bool = False,
    class_names: Sequence[str] = (),
) -> None:
    """Load `checkpoint` into `model`, or raise a UserError that names each mismatch.

    Args:
        warm_start: also accept ImageNet weights, other classes, and a missing head.
        class_names: `model`'s, by which a warm start matches the predictor's rows.
    """
    if checkpoint.is_detector:
        _load_detector(model, checkpoint, warm_start, class_names)
    elif not warm_start:
        raise UserError(f"{checkpoint.path} holds no trained detector. Give a run directory.")
    elif load_pretrained := find_backbone_method(model, "load_pretrained"):
        try:
            load_pretrained(checkpoint.weights)
        except (RuntimeError, KeyError) as error:  # as from `load_state_dict`
            raise _build_mismatch_error(checkpoint, [f"  {error!s:.500}"]) from error
    else:
        _load_bottom_up(model, checkpoint)


def _load_bottom_up(model: Any, checkpoint: Checkpoint) -> None:
    """The default of `load_pretrained`. The names are converted only for a ResNet."""
    network: Any = next((x for x in model.modules() if isinstance(x, ResNet)), None)
    if network is None:
        network, loaded = find_bottom_up(model) or model.backbone, checkpoint.weights
    else:
        layers = dict(network.named_children())
        if res5 := getattr(getattr(model, "roi_heads", None), "res5", None):  # a C4 model
            layers["res5"] = res5
        network, unused_stages = nn.ModuleDict(layers), {"res4", "res5"} - layers.keys()
        # Caffe2's files have the batch statistics folded into the weights.
        loaded = {name: x for name, x in network.state_dict().items() if ".running_" in name}
        loaded |= convert_resnet_names(checkpoint.weights)
        loaded = {name: x for name, x in loaded.items() if name.split(".")[0] not in unused_stages}
    state = network.state_dict()
    expected = _drop_unmatched(state, loaded, _DETECTION_LAYERS)
    loaded = _drop_unmatched(loaded, state, _CLASSIFIER_LAYERS)
    network.load_state_dict(state | _require_match(checkpoint, expected, loaded))


def _load_detector(
    model: nn.Module, checkpoint: Checkpoint, warm_start: bool, class_names: Sequence[str]
) -> None:
    state = {k: x for k, x in model.state_dict().items() if not k.endswith(_INPUT_TRANSFORM)}
    expected, loaded = (_drop_unmatched(x, {}, _DERIVED) for x in (state, checkpoint.weights))
    expected |= {name: x for name, x in loaded.items() if name.endswith(_INPUT_TRANSFORM)}
    if warm_start or checkpoint.config is None:
        expected = _drop_unmatched(expected, loaded, _IDENTITY_LAYERS)
    for head in ("mask", "keypoint"):
        pattern, head_name = re.compile(rf"\.{head}_"), f".{head}_head."
        if not any(head_name in name for name in expected):
            loaded = _drop_unmatched(loaded, expected, pattern)
        elif warm_start and not any(head_name in name for name in loaded):
            logger.info(f"{checkpoint.path.name} has no {head} head, so that starts untrained.")
            expected = _drop_unmatched(expected, loaded, pattern)
    if warm_start:
        expected = _drop_unmatched(expected, loaded, QUALITY_HEAD)
        loaded = _drop_unmatched(loaded, expected, QUALITY_HEAD)
        loaded |= transfer_classes(checkpoint, expected, class_names)
    model.load_state_dict(state | _require_match(checkpoint, expected, loaded))


def _drop_unmatched(weights: Weights, other: Weights, pattern: re.Pattern[str]) -> Weights:
    """Return `weights` without the names that match `pattern` and that `other` lacks."""
    return {name: x for name, x in weights.items() if name in other or not pattern.search(name)}


def _require_match(checkpoint: Checkpoint, expected: Weights, loaded: Weights) -> Weights:
    """Return `loaded` if it has the names and shapes of `expected`, apart from optional buffers."""
    expected = _drop_unmatched(expected, loaded, _OPTIONAL_BUFFERS)
    loaded = _drop_unmatched(loaded, expected, _OPTIONAL_BUFFERS)
    mismatches = {
        "missing from the file": [name for name in expected if name not in loaded],
        "not in the model": [name for name in loaded if name not in expected],
        "of another shape": [
            f"{name} {list(value.shape)}, not {list(expected[name].shape)}"
            for name, value in loaded.items()
            if name in expected and value.shape != expected[name].shape
        ],
    }
    if lines := [f"  {title}: {format_names(x, 4)}" for title, x in mismatches.items() if x]:
        raise _build_mismatch_error(checkpoint, lines)
    return loaded


def _build_mismatch_error(checkpoint: Checkpoint, lines: list[str]) -> UserError:
    advice = "Use the config that they were trained with, or other MODEL.WEIGHTS."
    summary = f"The weights in {checkpoint.path} do not fit the model. {advice}"
    return UserError("\n".join([summary, *lines]))
