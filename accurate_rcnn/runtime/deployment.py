"""Convert a trained model for inference only, on a CPU in bf16, fp32 or int8.

In int8 the ResNet's activations stay quantized between layers, which needs the ranges from
`measure_ranges`. The large layers after it quantize their input dynamically.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import FPN, ResNet
from torch import Tensor, nn

from ..backends import get_backend
from ..backends.conv import POINTWISE
from ..backends.cpu.packed_conv import FloatConv, Int8Conv, Quantized, SimulatedInt8Conv
from ..errors import UserError
from ..layers import UpsampleDeformConv
from ..layers.deform_conv import build_tap_weight
from .bottom_up import find_bottom_up
from .capabilities import is_padded_rcnn
from .fusion import FusedBlock, FusedConv, FusedStem
from .precision import cpu_has_bf16, cpu_has_int8, cpu_has_vnni, resolve_dtype

# By layer: the maximum magnitude and the mean of each output channel.
Ranges = dict[str, Tensor]
# Builds a packed convolution from (weight, bias, `ConvShape`, whether a ReLU follows).
KernelFactory = Callable[..., Any]

# Channels are divided by their relative range to this power before quantization. With 0, a channel
# with a small range gets few levels; with 1, it is clipped by any value above its measured maximum.
_EQUALISATION_POWER = 0.5
_MIN_LINEAR_WIDTH = 192  # below this, quantizing the input costs more time than int8 saves


def can_deploy(model: Any) -> bool:
    """Return whether `deploy_model` speeds up `model`. Raises UserError for unsupported int8."""
    if not is_padded_rcnn(model):
        return False
    on_cpu = model.backend.name == "cpu"
    if model.precision == "int8" and not (on_cpu and cpu_has_int8()):
        raise UserError(
            "int8 needs the cpu backend and an x86 CPU with AVX2. Use the precision auto or, on "
            "Arm, the file from `export --precision int8`."
        )
    is_native_bf16 = model.precision == "bf16" and cpu_has_bf16()
    return on_cpu and cpu_has_int8() and (is_native_bf16 or model.precision in ("auto", "int8"))


def deploy_model(
    model: Any, int8: bool, ranges: Ranges | None = None, is_for_calibration: bool = False
) -> None:
    """Replace the layers of `model` in place. It can no longer be trained or saved.

    Args:
        model: an `AccurateRCNN` for which `can_deploy` is true, unless `is_for_calibration`.
        int8: run the large layers in int8. The other replaced layers run in bf16 or fp32.
        ranges: the result of `measure_ranges`, with which the ResNet also runs in int8.
        is_for_calibration: quantize every layer that any CPU would, to measure the worst loss of
            AP. A device without int8 kernels simulates them.
    """
    model.eval().requires_grad_(False)
    dtype = resolve_dtype(model.precision, model.device)
    is_native = model.device.type == "cpu" and cpu_has_int8()
    build_float = partial(FloatConv, dtype=dtype)
    build_int8 = partial(Int8Conv if is_native else SimulatedInt8Conv, dtype=dtype)
    build_large_kernel: KernelFactory = build_int8 if int8 else build_float
    # Without VNNI, Winograd's algorithm in fp32 is faster than int8.
    quantizes_3x3 = int8 and (is_for_calibration or cpu_has_vnni())
    if int8 and ranges and can_quantize_resnet(model):
        _quantize_resnet(model.backbone, ranges, build_int8)
    bottom_up = find_bottom_up(model)
    bottom_up_modules = set() if bottom_up is None else set(bottom_up.modules())
    for name, module in list(model.named_modules()):
        if isinstance(module, FusedConv) and module.kernel is None and _is_foldable(module):
            is_large = module not in bottom_up_modules and module.kernel_size == (3, 3)
            if (is_int8 := is_large and quantizes_3x3) or is_native:
                build = build_int8 if is_int8 else build_float
                module.kernel = build(*module.fold_norm(), module.shape, module.relu)
        elif isinstance(module, UpsampleDeformConv):
            weight = build_tap_weight(module.weight)
            module.kernel = build_large_kernel(weight, None, POINTWISE, False)
        elif int8 and module in bottom_up_modules and _is_wide_linear(module):
            model.set_submodule(name, _Int8Linear(module, build_int8))
        elif (
            name.startswith("roi_heads.box_head")
            and hasattr(module, "fc1")
            and not module.conv_norm_relus
        ):
            bins = model.roi_heads.box_pooler.output_size
            module.fc1 = _PackedFlatLinear(module.fc1, bins, build_large_kernel)
            module.flatten, module.fc_relu1, module.fcs = nn.Identity(), nn.Identity(), []


def fold_norms(model: nn.Module) -> None:
    """Fold each frozen norm of `model` into its convolution's parameters, in place."""
    for conv in model.modules():
        if isinstance(conv, FusedConv) and conv.norm is not None and _is_foldable(conv):
            folded: Any = conv.fold_norm()
            conv.weight, conv.bias = (nn.Parameter(x, False) for x in folded)
            conv.norm = None


def _is_foldable(conv: FusedConv) -> bool:
    return isinstance(conv.norm, FrozenBatchNorm2d | nn.BatchNorm2d | None)


class _PackedFlatLinear(nn.Module):
    """The box head's flatten, `fc1` and ReLU, with the weight permuted for channels-last RoIs."""

    def __init__(self, linear: nn.Linear, bins: tuple[int, int], build: KernelFactory) -> None:
        super().__init__()
        weight = linear.weight.unflatten(1, (-1, *bins)).permute(0, 2, 3, 1).flatten(1)
        self.kernel = build(weight[:, :, None, None], linear.bias, POINTWISE, True)
        self.out_features = linear.out_features

    def forward(self, rois: Tensor) -> Tensor:
        if not len(rois):
            return rois.new_zeros(0, self.out_features)
        return _apply_to_rows(self.kernel, rois.permute(0, 2, 3, 1).flatten(1))


def _apply_to_rows(kernel: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Apply a 1x1 convolution to Tensor[R, C] `rows`."""
    return kernel(rows.reshape(1, 1, *rows.shape).permute(0, 3, 1, 2))[0, :, 0].T


def _is_wide_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and min(module.weight.shape) >= _MIN_LINEAR_WIDTH


class _Int8Linear(nn.Module):
    """A linear layer with one int8 scale for each token, since a few tokens are large outliers."""

    def __init__(self, linear: nn.Linear, build: KernelFactory) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias  # some of timm's blocks read these
        self.kernel = build(linear.weight[:, :, None, None], None, POINTWISE, False)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        scales = rows.abs().amax(1, keepdim=True).clamp_(min=1e-12)
        output = _apply_to_rows(self.kernel, rows / scales).mul_(scales)
        return (output if self.bias is None else output.add_(self.bias)).unflatten(0, x.shape[:-1])


def can_quantize_resnet(model: Any) -> bool:
    """Return whether every layer of `model`'s ResNet can be quantized."""
    backbone = model.backbone
    if not isinstance(backbone, FPN) or not isinstance(backbone.bottom_up, ResNet):
        return False
    resnet = backbone.bottom_up
    blocks = [resnet.stem, *(block for stage in resnet.stages for block in stage)]
    convs = [module for module in backbone.modules() if isinstance(module, FusedConv)]
    layers = [*blocks, *backbone.lateral_convs]
    return all(isinstance(x, FusedStem | FusedBlock | FusedConv) for x in layers) and all(
        _is_foldable(conv) and conv.groups == 1 for conv in convs
    )


@torch.no_grad()
def measure_ranges(model: Any, images: Iterable[Tensor]) -> Ranges:
    """Measure the output ranges of the ResNet's layers, for static quantization.

    Args:
        images: each uint8 Tensor[3, H, W], resized for `model`.

    Returns:
        Tensor[2, C] by layer name: each channel's maximum magnitude and mean.
    """
    resnet, observations = model.backbone.bottom_up, defaultdict(list)

    def record_range(name: str, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
        maxima, means = output.abs().amax((0, 2, 3)).float(), output.float().mean((0, 2, 3))
        observations[name].append(torch.stack([maxima, means]))

    with ExitStack() as hooks, model.autocast():
        for name, module in resnet.named_modules():
            if name == "stem" or (isinstance(module, FusedConv) and not name.startswith("stem")):
                hooks.enter_context(module.register_forward_hook(partial(record_range, name)))
        for image in images:
            resnet(model.preprocess_image([{"image": image}]).tensor)
    stacked = {name: torch.stack(rows, 1).cpu() for name, rows in observations.items()}
    return {name: torch.stack([x[0].amax(0), x[1].mean(0)]) for name, x in stacked.items()}


def _quantize_resnet(fpn: FPN, ranges: Ranges, build: KernelFactory) -> None:
    """Convert the ResNet and the lateral convolutions of `fpn` to int8.

    Each channel is divided by a factor before rounding, so that one with a small range keeps more
    precision. The factors fold into the weights of the adjacent layers.
    """
    resnet, device = fpn.bottom_up, next(fpn.parameters()).device
    ranges = {name: values.to(device) for name, values in ranges.items()}
    names = {module: name for name, module in resnet.named_modules()}

    def compute_channel_factors(layers: list[nn.Module]) -> Tensor:
        maxima = torch.stack([ranges[names[layer]][0] for layer in layers]).amax(0)
        return (maxima / maxima.max().clamp(min=1e-20)).clamp(min=0.05) ** _EQUALISATION_POWER

    def compute_scale(layer: nn.Module, factor: Tensor, level_count: int) -> float:
        return max(float((ranges[names[layer]][0] / factor).max()), 1e-20) / level_count

    def quantize_conv(
        conv: FusedConv, source: tuple[nn.Module, Tensor], factor: Tensor | None
    ) -> None:
        """`source` is the input's layer and factors. Without `factor` the output is float."""
        (weight, bias), (input_layer, input_factor) = conv.fold_norm(), source
        weight, scale = weight * input_factor.view(1, -1, 1, 1), None
        if factor is not None:
            weight = weight / factor.view(-1, 1, 1, 1)
            bias = None if bias is None else bias / factor
            scale = compute_scale(conv, factor, 255 if conv.relu else 127)
        mean = ranges[names[input_layer]][1] / input_factor
        conv.kernel = build(
            weight, bias, conv.shape, conv.relu, output_scale=scale, input_mean=mean
        )

    stem = resnet.stem

    # Both operands of a residual sum need the same factors, so a stage's blocks share theirs.
    def compute_stage_factors(stage: Any) -> Tensor:
        outputs = [stage[0].shortcut or stem, *(block.get_main_path()[-1] for block in stage)]
        return compute_channel_factors(outputs)

    first = resnet.stages[0]
    factor = compute_channel_factors([stem]) if first[0].shortcut else compute_stage_factors(first)
    scale = compute_scale(stem, factor, 255)
    resnet.stem = _QuantizingStem(stem, factor * scale, scale)
    block_input, laterals = (stem, factor), dict(zip(reversed(fpn.in_features), fpn.lateral_convs))
    for stage in resnet.stages:
        factor = compute_stage_factors(stage)
        for block in stage:
            if block.shortcut:
                quantize_conv(block.shortcut, block_input, factor)
            *inner, last = block.get_main_path()
            source = block_input
            for conv in inner:
                quantize_conv(conv, source, inner_factor := compute_channel_factors([conv]))
                source = conv, inner_factor
            quantize_conv(last, source, factor)
            block_input = last, factor
        if names[stage] in laterals:
            quantize_conv(laterals[names[stage]], block_input, None)


class _QuantizingStem(nn.Module):
    """A float stem with a quantized output. int8 is no faster on three input channels."""

    def __init__(self, stem: FusedStem, channel_scales: Tensor, scale: float) -> None:
        super().__init__()
        weight, bias = stem.conv1.fold_norm()
        assert bias is not None
        self.weight, self.bias = weight / channel_scales.view(-1, 1, 1, 1), bias / channel_scales
        self.shape, self.scale = stem.conv1.shape, scale

    def forward(self, image: Tensor) -> Quantized:
        backend = get_backend(image.device)
        features = backend.convolve(image, self.weight, self.bias, None, self.shape, False)
        pooled = backend.max_pool(features)
        return Quantized(pooled.clamp_(0, 255).round_().to(torch.uint8), self.scale, 0)
