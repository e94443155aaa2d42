"""Creation of timm's models, and the feature maps of those with a single stride, such as ViTs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import UserError

PATCH_SIZE = 16
# Odd multiples of the FPN's largest stride, which a model with a fixed size or window rejects.
PROBE_SIZE = 96, 160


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


def create_timm_model(name: str, pretrained: bool = False, **options: Any) -> Any:
    """`timm.create_model`, with a UserError for weights that cannot be loaded."""
    import timm
    from huggingface_hub import try_to_load_from_cache

    # The cache comes first: it needs no network, and every job gets the same weights.
    repository = _get_pretrained_settings(name).hf_hub_id
    path = pretrained and repository and try_to_load_from_cache(repository, "model.safetensors")
    if isinstance(path, str):
        options["pretrained_cfg_overlay"] = {"file": path, "custom_load": False}
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except OSError as error:
        raise UserError(
            f"Cannot load the weights of timm's {name}: {error}\nCopy Hugging Face's cache from "
            "another machine. Training also works with a ResNet's file as MODEL.WEIGHTS."
        ) from error


def choose_model_options(name: str) -> dict[str, Any]:
    """Return the arguments with which timm's model `name` gives feature maps at any image size.

    Returns:
        For a hierarchical model they include `features_only`. A model with a single stride stays
        whole for `compute_token_maps`, and gets patches of `PATCH_SIZE` pixels if it allows that.
    """
    with torch.device("meta"):
        model = create_timm_model(name)
    if len({level["reduction"] for level in model.feature_info}) > 1:
        has_windows = any(hasattr(module, "always_partition") for module in model.modules())
        window_options = {"strict_img_size": False, "always_partition": True} if has_windows else {}
        return {"features_only": True} | window_options
    if not hasattr(model, "dynamic_img_size"):
        return {"num_classes": 0}
    # timm resamples the patch embedding. The position embedding keeps its grid.
    size = tuple(PATCH_SIZE * side for side in model.patch_embed.grid_size)
    return {"num_classes": 0, "dynamic_img_size": True, "patch_size": PATCH_SIZE, "img_size": size}


@contextmanager
def refuse_on_error(name: str) -> Iterator[None]:
    """Convert an error in building or probing timm's model `name` to a UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # timm's models reject an option or a size with any type of error
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"MODEL.TIMM.NAME {name} is not supported. A backbone must take any image whose sides "
            "are multiples of 32, and give feature maps at strides 4, 8, 16 and 32, or only at "
            f"{PATCH_SIZE}. With {PROBE_SIZE[0]}x{PROBE_SIZE[1]} pixels: {reason or repr(error)}"
        ) from error


def compute_token_maps(model: Any, x: Tensor) -> list[Tensor]:
    """Return the normalised tokens after each quarter of `model`'s blocks.

    Args:
        model: from timm, with a single stride.
        x: Tensor[N, 3, H, W]

    Returns:
        Four of Tensor[N, C, H / stride, W / stride].
    """
    from timm.models import VisionTransformer

    indices = [(quarter * len(model.feature_info) - 1) // 4 for quarter in range(1, 5)]
    if type(model) is VisionTransformer and model.pos_embed is not None:
        maps = _run_plain_vit(model, x, indices)
    else:
        distinct = sorted(set(indices))
        outputs = model.forward_intermediates(
            x, indices=distinct, norm=True, intermediates_only=True
        )
        maps = dict(zip(distinct, outputs, strict=True))
    return [maps[index] for index in indices]


def _run_plain_vit(model: Any, x: Tensor, indices: list[int]) -> dict[int, Tensor]:
    """`forward_intermediates`, but the position embedding is resampled without antialiasing.

    Stored models were trained that way, and the ONNX exporter lacks antialiasing.
    """
    patches = model.patch_embed.proj(x)
    size, prefix_count = patches.shape[2:], 0 if model.no_embed_class else model.num_prefix_tokens
    grid = model.pos_embed[:, prefix_count:].transpose(1, 2)
    grid = grid.reshape(1, model.embed_dim, *model.patch_embed.grid_size)
    positions = F.interpolate(grid.float(), size, mode="bicubic").flatten(2).transpose(1, 2)
    tokens = model.patch_embed.norm(patches.flatten(2).transpose(1, 2)) + positions
    if model.num_prefix_tokens:
        prefix = torch.cat([x for x in (model.cls_token, model.reg_token) if x is not None], 1)
        prefix = prefix + model.pos_embed[:, :prefix_count] if prefix_count else prefix
        tokens = torch.cat([prefix.expand(tokens.shape[0], -1, -1), tokens], 1)
    tokens, maps = model.norm_pre(tokens), {}
    for index, block in enumerate(model.blocks):
        tokens = block(tokens)
        if index in indices:
            level = model.norm(tokens[:, model.num_prefix_tokens :]).transpose(1, 2)
            maps[index] = level.reshape(-1, model.embed_dim, *size)
    return maps


def can_capture_timm_model(model: nn.Module) -> bool:
    """Return whether `model` is a plain ViT or a ConvNeXt, which read no value on the host."""
    families = "layers.", "models._features", "models.convnext", "models.vision_transformer"
    prefixes = "torch.nn.", *(f"timm.{name}" for name in families)
    return all(type(module).__module__.startswith(prefixes) for module in model.modules())
