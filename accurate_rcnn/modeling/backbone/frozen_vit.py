"""A backbone of a frozen ViT and the first stages of a ResNet.

The ViT supplies semantic features at strides 16 and 32, and the ResNet the finer levels. In the
registry, the config files and the stored keys, the ViT is called the trunk.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_resnet_backbone
from torch import Tensor, nn

from ...errors import UserError
from ...runtime.capabilities import can_capture_children
from ...structures.padded import round_up
from .feature_cache import FeatureCache
from .fpn import DeformableFPN, build_deformable_fpn
from .timm_models import (
    PATCH_SIZE,
    can_capture_timm_model,
    choose_model_options,
    compute_token_maps,
    create_timm_model,
    get_pretrained_preprocessing,
    refuse_on_error,
)

FROZEN_VIT_BACKBONE_NAME = "build_resnet_trunk_fpn_backbone"
# The name of the feature map that holds the tokens of the ViT's last block.
VIT_FEATURE = "trunk"
_CANVAS_MULTIPLE = 32
_RANDOM_KEYS = "TILE_SIZE", "SCALE_JITTER", "COLOR_JITTER", "ROTATION", "MOSAIC", "COPY_PASTE"


class FrozenViT(nn.Module):
    """A ViT that is not trained, so that its outputs can be cached.

    Args:
        model: timm's ViT, with patches of `PATCH_SIZE` pixels.
        is_cached: on a CPU, cache all outputs from the first training step on, also in validation.
        input_transform: Tensor[3, 4], the affine map from the detector's normalised pixels to the
            ViT's, or None if they are equal. Loading the ViT's weights also replaces this.
    """

    input_transform: Tensor | None

    def __init__(self, model: Any, is_cached: bool, input_transform: Tensor | None = None) -> None:
        super().__init__()
        self.model, self.is_cached = model.requires_grad_(False), is_cached
        self.cache: FeatureCache | None = None
        self.register_buffer("input_transform", input_transform)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # The heads depend on the transform that they were trained with. Up to 0.4.0 there was none.
        if any(name.startswith(f"{prefix}model.") for name in state):
            transform = state.get(f"{prefix}input_transform")
            device = next(self.parameters()).device
            self.input_transform = None if transform is None else transform.to(device, copy=True)
            self.cache = None
        super()._load_from_state_dict(state, prefix, *args)

    def supports_capture(self) -> bool:
        return can_capture_timm_model(self.model)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        """Tensor[N, 3, H, W] -> Tensor[N, 4 * C, H / 16, W / 16], the tokens at four depths."""
        is_cached = self.is_cached and x.device.type == "cpu"
        if is_cached and self.training and self.cache is None:
            self.cache = FeatureCache()
        if not is_cached or self.cache is None:
            return self._compute_tokens(x).permute(0, 3, 1, 2)
        height, width = (side // PATCH_SIZE for side in x.shape[2:])
        tokens = x.new_zeros(len(x), height, width, 4 * self.model.embed_dim)
        for destination, image in zip(tokens, x.split(1)):
            # The padding depends on the batch, and must not change the image's cache key.
            image = _crop_padding(image) if self.training else image
            features = self.cache.get_or_compute(image, self._compute_tokens)[0]
            destination[: features.shape[0], : features.shape[1]] = features
        return tokens.permute(0, 3, 1, 2)

    def _compute_tokens(self, x: Tensor) -> Tensor:
        if (transform := self.input_transform) is not None:
            x = F.conv2d(x, transform[:, :3, None, None], transform[:, 3])
        maps = compute_token_maps(self.model, x)
        return torch.cat([level.permute(0, 2, 3, 1) for level in maps], 3)


def _compute_input_transform(cfg: CfgNode) -> Tensor | None:
    """Return `FrozenViT`'s `input_transform`, from the preprocessing in `cfg` to timm's."""
    expected = get_pretrained_preprocessing(cfg.MODEL.TIMM.NAME)
    vit_mean, vit_std = (torch.tensor(expected[f"MODEL.PIXEL_{x}"]) for x in ("MEAN", "STD"))
    mean, std = (torch.tensor(cfg.MODEL[f"PIXEL_{x}"]).float().expand(3) for x in ("MEAN", "STD"))
    to_pixels = torch.column_stack([std.diag(), mean])
    to_rgb = to_pixels.flip(0) if cfg.INPUT.FORMAT == "BGR" else to_pixels
    transform = (to_rgb - F.pad(vit_mean[:, None], (3, 0))) / vit_std[:, None]
    return None if torch.allclose(transform, torch.eye(3, 4), atol=1e-4) else transform


def _crop_padding(image: Tensor) -> Tensor:
    """Crop Tensor[1, 3, H, W] to its padded size in a batch of one. The padding is exactly 0."""
    is_content = image[0, 0] != 0
    height, width = (
        round_up(int(is_content.any(dim).cumsum(0).argmax()) + 1, _CANVAS_MULTIPLE)
        for dim in (1, 0)
    )
    return image[:, :, :height, :width]


class ResNetWithViT(Backbone):
    """The ViT's tokens are res4 and res5, concatenated with `resnet`'s if it has those stages."""

    supports_capture = can_capture_children

    def __init__(self, resnet: Backbone, trunk: FrozenViT) -> None:
        super().__init__()
        self.resnet, self.trunk, width = resnet, trunk, trunk.model.embed_dim
        shapes = resnet.output_shape()
        channels = {name: shape.channels for name, shape in shapes.items()}
        channels |= {name: channels.get(name, 0) + 4 * width for name in ("res4", "res5")}
        strides = {name: shape.stride for name, shape in shapes.items()}
        self._out_feature_channels = channels | {VIT_FEATURE: width}
        self._out_feature_strides = strides | {"res4": 16, "res5": 32, VIT_FEATURE: 16}
        self._out_features = list(self._out_feature_channels)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        features, tokens = self.resnet(x), self.trunk(x)
        for name, level in {"res4": tokens, "res5": F.avg_pool2d(tokens, 2)}.items():
            features[name] = torch.cat([features[name], level], 1) if name in features else level
        return features | {VIT_FEATURE: tokens[:, -self.trunk.model.embed_dim :]}


def repeats_images(cfg: CfgNode) -> bool:
    """Return whether the augmentations have few outcomes, so that training images repeat."""
    settings = cfg.INPUT
    is_range = settings.MIN_SIZE_TRAIN_SAMPLING == "range" and len({*settings.MIN_SIZE_TRAIN}) > 1
    is_random = settings.CROP.ENABLED or any(settings[key] for key in _RANDOM_KEYS)
    return bool(settings.VARIANT_COUNT) or not (is_range or is_random)


@BACKBONE_REGISTRY.register()
def build_resnet_trunk_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> DeformableFPN:
    """Return the FPN on the stages `MODEL.RESNETS.OUT_FEATURES` and a frozen `MODEL.TIMM.NAME`."""
    name = cfg.MODEL.TIMM.NAME
    with refuse_on_error(name):
        if "patch_size" not in (options := choose_model_options(name)):
            raise UserError(
                f"MODEL.TIMM.NAME is {name!r}, and the frozen model must be a plain ViT."
            )
        model = create_timm_model(name, cfg.MODEL.TIMM.PRETRAINED, **options)
    with torch.device("cpu"):  # a model may be built on the meta device, which has no values
        input_transform = _compute_input_transform(cfg)
    trunk = FrozenViT(model, repeats_images(cfg), input_transform)
    bottom_up = ResNetWithViT(build_resnet_backbone(cfg, input_shape), trunk)
    return build_deformable_fpn(cfg, bottom_up, passed_features=[VIT_FEATURE])
