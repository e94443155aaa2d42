"""Models from timm as the bottom-up network of the FPN, with outputs at strides 4, 8, 16 and 32."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from ..errors import UserError
from .fpn import DeformableFPN, build_deformable_fpn

BACKBONE_NAME = "build_timm_fpn_backbone"
_STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}
PATCH_SIZE = 16


class TimmBottomUp(Backbone):
    """`model` is timm's. `get_layers` lists its parameters from the input to the output."""

    def __init__(self, model: Any, channels: list[int]) -> None:
        super().__init__()
        self.model = model
        self._out_features, self._out_feature_strides = list(_STRIDES), _STRIDES
        self._out_feature_channels = dict(zip(_STRIDES, channels))

    def get_layers(self) -> list[list[nn.Parameter]]:
        raise NotImplementedError

    def freeze(self, layer_count: int) -> None:
        """Freeze the first `layer_count` layers, and what no output depends on, as DDP requires."""
        self.model.requires_grad_(False)
        for parameter in (x for layer in self.get_layers()[layer_count:] for x in layer):
            parameter.requires_grad_(True)

    def compute_rate_factors(self, top_factor: float, decay: float) -> dict[Tensor, float]:
        """Return each parameter's factor: `top_factor`, times `decay` for each layer below the top.

        Parameters that are not pretrained have the factor 1.
        """
        factors: dict[Tensor, float] = dict.fromkeys(self.parameters(), 1.0)
        for depth, layer in enumerate(reversed(self.get_layers())):
            factors |= dict.fromkeys(layer, top_factor * decay**depth)
        return factors


class TimmStages(TimmBottomUp):
    """A convolutional or hierarchical model. Its layers are its four stages, with the stem."""

    def __init__(self, model: Any) -> None:
        reductions, channels = model.feature_info.reduction(), model.feature_info.channels()
        indices = {stride: index for index, stride in enumerate(reductions)}
        if not indices.keys() >= set(_STRIDES.values()):
            raise UserError(
                f"MODEL.TIMM.NAME has the strides {reductions}, and not 4, 8, 16 and 32."
            )
        self._indices = [indices[stride] for stride in _STRIDES.values()]
        super().__init__(model, [channels[index] for index in self._indices])
        self._is_channels_last = str(getattr(model, "output_fmt", "")).endswith("NHWC")
        # Models name their stages in many ways, so the autograd graph assigns the parameters.
        names, self._layer_names = {x: name for name, x in model.named_parameters()}, []
        with torch.inference_mode(False), torch.enable_grad():
            outputs = self.eval()(torch.zeros(1, 3, 224, 224)).values()
        visited: set[Any] = set()
        for output in outputs:
            self._layer_names.append([names[x] for x in _find_leaves(output, visited)])
        self.train()

    def supports_capture(self) -> bool:
        return can_capture_timm_model(self.model)

    def get_layers(self) -> list[list[nn.Parameter]]:
        return [list(map(self.model.get_parameter, names)) for names in self._layer_names]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        outputs = self.model(x)
        levels = (outputs[index] for index in self._indices)
        return {
            name: level.permute(0, 3, 1, 2) if self._is_channels_last else level
            for name, level in zip(_STRIDES, levels)
        }


def _find_leaves(output: Tensor, visited: set[Any]) -> Iterator[Tensor]:
    """Yield the parameters that `output` depends on, apart from those behind `visited` nodes."""
    nodes: list[Any] = [output.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in visited:
            visited.add(node)
            nodes += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


class TimmTransformer(TimmBottomUp):
    """A plain ViT, whose tokens after each quarter of its blocks are resampled to one stride.

    Its layers are the embedding and then the blocks.
    """

    def __init__(self, model: Any) -> None:
        width = model.embed_dim
        super().__init__(model, [width // 4, width // 2, width, width])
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

    def get_layers(self) -> list[list[nn.Parameter]]:
        model = self.model
        embedding = [*model.parameters(recurse=False), *model.patch_embed.parameters()]
        layers = [[*embedding, *model.norm_pre.parameters()]]
        layers += [list(block.parameters()) for block in model.blocks]
        layers[-1] += model.norm.parameters()
        return layers

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        levels = compute_token_maps(self.model, x)
        return {name: resample(x) for name, resample, x in zip(_STRIDES, self.resamplers, levels)}


def can_capture_timm_model(model: nn.Module) -> bool:
    """Return whether `model` is a plain ViT or a ConvNeXt, which read no value on the host."""
    families = "layers.", "models._features", "models.convnext", "models.vision_transformer"
    prefixes = "torch.nn.", *(f"timm.{name}" for name in families)
    return all(type(module).__module__.startswith(prefixes) for module in model.modules())


def compute_token_maps(model: Any, x: Tensor) -> list[Tensor]:
    """Return the ViT's normalised tokens after each quarter of its blocks, Tensor[N, C, H, W]."""
    patches = model.patch_embed.proj(x)
    height, width = patches.shape[2:]
    tokens, levels = model.norm_pre(_embed_patches(model, patches)), []
    ends = [-(-quarter * len(model.blocks) // 4) for quarter in range(1, 5)]
    for count, block in enumerate(model.blocks, 1):
        tokens = block(tokens)
        for _ in range(ends.count(count)):
            level = model.norm(tokens[:, model.num_prefix_tokens :]).transpose(1, 2)
            levels.append(level.reshape(-1, model.embed_dim, height, width))
    return levels


def _embed_patches(model: Any, patches: Tensor) -> Tensor:
    """Tensor[N, C, H, W] -> Tensor[N, prefix + H * W, C], with the position embedding."""
    prefix_count = 0 if model.no_embed_class else model.num_prefix_tokens
    grid = model.pos_embed[:, prefix_count:].transpose(1, 2)
    grid = grid.reshape(1, model.embed_dim, *model.patch_embed.grid_size)
    # timm's own resampling is antialiased, which the ONNX exporter lacks.
    positions = F.interpolate(grid.float(), patches.shape[2:], mode="bicubic")
    tokens = model.patch_embed.norm(patches.flatten(2).transpose(1, 2))
    tokens = tokens + positions.flatten(2).transpose(1, 2)
    if not model.num_prefix_tokens:
        return tokens
    prefix = torch.cat([x for x in (model.cls_token, model.reg_token) if x is not None], 1)
    prefix = prefix + model.pos_embed[:, :prefix_count] if prefix_count else prefix
    return torch.cat([prefix.expand(tokens.shape[0], -1, -1), tokens], 1)


def uses_timm_weights(cfg: CfgNode) -> bool:
    """Return whether timm supplies the backbone's weights, and with them the preprocessing."""
    is_timm = cfg.MODEL.BACKBONE.NAME == BACKBONE_NAME
    return is_timm and cfg.MODEL.TIMM.PRETRAINED and not cfg.MODEL.WEIGHTS


def get_timm_preprocessing(cfg: CfgNode) -> dict[str, Any]:
    """Return the config values that timm's weights were trained with, if `cfg` uses them."""
    return get_pretrained_preprocessing(cfg.MODEL.TIMM.NAME) if uses_timm_weights(cfg) else {}


def get_pretrained_preprocessing(name: str) -> dict[str, Any]:
    """Return the preprocessing of timm's weights `name`, by config key."""
    settings = _get_pretrained_settings(name)
    return {
        "MODEL.PIXEL_MEAN": [round(255.0 * value, 4) for value in settings.mean],
        "MODEL.PIXEL_STD": [round(255.0 * value, 4) for value in settings.std],
        "INPUT.FORMAT": "RGB",
    }


def _get_pretrained_settings(name: str) -> Any:
    import timm

    try:
        if timm.is_model(name):
            return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:  # an unknown tag
        pass
    raise UserError(f"MODEL.TIMM.NAME is {name!r}, which `timm.list_pretrained()` does not have.")


def _get_family(name: str) -> str:
    import timm

    _get_pretrained_settings(name)
    return timm.models.model_entrypoint(name).__module__.rpartition(".")[2]


def is_transformer(name: str) -> bool:
    """Return whether timm's model `name` is a plain ViT."""
    return _get_family(name) == "vision_transformer"


def create_timm_model(name: str, pretrained: bool = False, **options: Any) -> Any:
    """`timm.create_model`, with a UserError for weights that cannot be loaded."""
    import timm
    from huggingface_hub import try_to_load_from_cache

    # The cache comes first: it needs no network, and every job gets the same weights.
    repository = pretrained and _get_pretrained_settings(name).hf_hub_id
    if repository and isinstance(
        path := try_to_load_from_cache(repository, "model.safetensors"), str
    ):
        options["pretrained_cfg_overlay"] = {"file": path, "custom_load": False}
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except OSError as error:
        raise UserError(
            f"Cannot load the weights of timm's {name}: {error}\nCopy Hugging Face's cache from "
            "another machine. Training also works with a ResNet's file as MODEL.WEIGHTS."
        ) from error


def create_transformer(name: str, **options: Any) -> Any:
    """Return timm's plain ViT `name` with patches of 16 pixels. `options` are `create_model`'s."""
    with torch.device("meta"):
        grid_size = create_timm_model(name).patch_embed.grid_size
    # timm resamples the patch embedding. The position embedding keeps its grid.
    size = tuple(PATCH_SIZE * side for side in grid_size)
    return create_timm_model(name, patch_size=PATCH_SIZE, img_size=size, num_classes=0, **options)


def _create_bottom_up(cfg: CfgNode) -> TimmBottomUp:
    import timm

    name, rate = cfg.MODEL.TIMM.NAME, cfg.MODEL.TIMM.DROP_PATH_RATE
    options: dict[str, Any] = {"pretrained": uses_timm_weights(cfg)} | (
        {"drop_path_rate": rate} if rate else {}
    )
    if is_transformer(name):
        return TimmTransformer(create_transformer(name, **options))
    if _get_family(name).startswith("swin"):
        options |= {"strict_img_size": False, "always_partition": True}
    model = create_timm_model(name, features_only=True, **options)
    if cfg.MODEL.RESNETS.NORM == "FrozenBN":
        timm.layers.freeze_batch_norm_2d(model)
    return TimmStages(model)


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> DeformableFPN:
    """Return the FPN on `MODEL.TIMM.NAME`. `MODEL.BACKBONE.FREEZE_AT` counts the stem as 1."""
    bottom_up, count = _create_bottom_up(cfg), cfg.MODEL.BACKBONE.FREEZE_AT
    bottom_up.freeze(count if isinstance(bottom_up, TimmTransformer) else max(count - 1, 0))
    return build_deformable_fpn(cfg, bottom_up)
