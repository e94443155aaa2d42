"""Models from timm as the bottom-up network of the FPN, with outputs at strides 4, 8, 16 and 32."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from ...errors import UserError
from .fpn import DeformableFPN, build_deformable_fpn
from .timm_models import (
    PATCH_SIZE,
    PROBE_SIZE,
    can_capture_timm_model,
    choose_model_options,
    compute_token_maps,
    create_timm_model,
    get_pretrained_preprocessing,
    refuse_on_error,
)

_STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}


class TimmBottomUp(Backbone):
    """timm's `model`, whose parameters are grouped into layers from the input to the output."""

    _layer_names: list[list[str]]

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._out_features, self._out_feature_strides = list(_STRIDES), _STRIDES

    def load_pretrained(self, weights: dict[str, Tensor]) -> None:
        """Refuse a file, since timm converts and loads its weights while it creates the model."""
        raise UserError("MODEL.WEIGHTS is not a detector. For timm's own weights, set it to ''.")

    def get_lr_factors(self, factor: float, decay: float) -> dict[Tensor, float]:
        """Return `factor` for the last layer, multiplied by `decay` for each earlier one."""
        return {
            self.model.get_parameter(name): factor * decay**depth
            for depth, names in enumerate(reversed(self._layer_names))
            for name in names
        }

    def freeze(self, layer_count: int) -> None:
        """Freeze the first `layer_count` layers, and what no output depends on, as DDP requires."""
        trained_names = {name for names in self._layer_names[layer_count:] for name in names}
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name in trained_names)

    def _probe(self, compute: Any, strides: list[int]) -> tuple[list[int], list[list[str]]]:
        """Run `compute` on a blank image, and verify that its feature maps have `strides`.

        Returns:
            Each map's channel count, and the names of its parameters that no earlier map uses.
        """
        self.eval()
        with torch.inference_mode(False), torch.enable_grad():
            maps = compute(torch.zeros(1, 3, *PROBE_SIZE))
        self.train()
        expected = [tuple(side // stride for side in PROBE_SIZE) for stride in strides]
        if (sizes := [tuple(level.shape[2:]) for level in maps]) != expected:
            raise ValueError(f"its feature maps have the sizes {sizes}, not {expected}.")
        names, visited = {x: name for name, x in self.model.named_parameters()}, set[Any]()
        groups = [[names[x] for x in _find_leaves(level, visited)] for level in maps]
        return [level.shape[1] for level in maps], groups


def _find_leaves(output: Tensor, visited: set[Any]) -> Iterator[Tensor]:
    """Yield the parameters that `output` depends on, apart from those behind `visited` nodes."""
    nodes: list[Any] = [output.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in visited:
            visited.add(node)
            nodes += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


class TimmStages(TimmBottomUp):
    """A hierarchical model. Its layers are the four stages, with the stem in the first."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        strides = model.feature_info.reduction()
        indices = {stride: index for index, stride in enumerate(strides)}
        if not indices.keys() >= set(_STRIDES.values()):
            raise ValueError(f"its strides are {strides}.")
        self._indices = [indices[stride] for stride in _STRIDES.values()]
        self._is_channels_last = str(getattr(model, "output_fmt", "")).endswith("NHWC")
        # `group_matcher` does not apply to a `features_only` model, which renames the stages.
        strides = list(_STRIDES.values())
        channels, self._layer_names = self._probe(lambda x: list(self(x).values()), strides)
        self._out_feature_channels = dict(zip(_STRIDES, channels))

    def supports_capture(self) -> bool:
        return can_capture_timm_model(self.model)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        outputs = self.model(x)
        levels = (outputs[index] for index in self._indices)
        return {
            name: level.permute(0, 3, 1, 2) if self._is_channels_last else level
            for name, level in zip(_STRIDES, levels)
        }


class TimmTransformer(TimmBottomUp):
    """A model with a single stride, whose tokens at four depths are resampled to the four strides.

    Its layers are the embedding and then the blocks.
    """

    def __init__(self, model: Any) -> None:
        from timm.models import group_parameters

        super().__init__(model)
        (width, *_), groups = self._probe(partial(compute_token_maps, model), [PATCH_SIZE] * 4)
        layers = list(group_parameters(model, model.group_matcher()).values())
        # Some matchers omit a prefix token, which would then count as the last layer.
        token_names = dict(model.named_parameters(recurse=False)).keys()
        layers = [{*layers[0], *token_names}, *(set(names) - token_names for names in layers[1:])]
        used_names = {name for names in groups for name in names}
        self._layer_names = [sorted(used) for names in layers if (used := names & used_names)]
        self._out_feature_channels = dict(zip(_STRIDES, [width // 4, width // 2, width, width]))
        self.resamplers = nn.ModuleList(
            [
                nn.ConvTranspose2d(width, width // 4, 4, stride=4),
                nn.ConvTranspose2d(width, width // 2, 2, stride=2),
                nn.Identity(),
                nn.MaxPool2d(2),
            ]
        )

    def supports_capture(self) -> bool:
        return can_capture_timm_model(self.model)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        levels = compute_token_maps(self.model, x)
        return {name: resample(x) for name, resample, x in zip(_STRIDES, self.resamplers, levels)}


def uses_timm_weights(cfg: CfgNode) -> bool:
    """Return whether timm downloads the weights of the whole bottom-up network."""
    is_timm = cfg.MODEL.BACKBONE.NAME == "build_timm_fpn_backbone"
    return is_timm and cfg.MODEL.TIMM.PRETRAINED and not cfg.MODEL.WEIGHTS


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> DeformableFPN:
    """Return the FPN on `MODEL.TIMM.NAME`. `MODEL.BACKBONE.FREEZE_AT` counts the stem as 1."""
    from timm.layers import freeze_batch_norm_2d

    name, frozen_count = cfg.MODEL.TIMM.NAME, cfg.MODEL.BACKBONE.FREEZE_AT
    with refuse_on_error(name):
        options = choose_model_options(name)
        if cfg.MODEL.TIMM.DROP_PATH_RATE:
            options["drop_path_rate"] = cfg.MODEL.TIMM.DROP_PATH_RATE
        model = create_timm_model(name, uses_timm_weights(cfg), **options)
        if cfg.MODEL.RESNETS.NORM == "FrozenBN":
            freeze_batch_norm_2d(model)
        has_stages = "features_only" in options
        bottom_up = TimmStages(model) if has_stages else TimmTransformer(model)
    bottom_up.freeze(max(frozen_count - 1, 0) if has_stages else frozen_count)
    return build_deformable_fpn(cfg, bottom_up)


def _get_preprocessing(cfg: CfgNode) -> dict[str, Any]:
    return get_pretrained_preprocessing(cfg.MODEL.TIMM.NAME) if uses_timm_weights(cfg) else {}


build_timm_fpn_backbone.get_preprocessing = _get_preprocessing
