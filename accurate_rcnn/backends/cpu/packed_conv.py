"""Layers for inference on a CPU, with their weights prepared once: in bf16, fp32 or int8."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.quantization import compute_weight_scales
from ..conv import ConvShape, get_compute_dtype, to_channels_last
from .conv import run_onednn_conv
from .winograd import run_winograd_conv, supports_winograd, transform_weight

_VALUES_PER_CHUNK = 2**18  # a temporary of the whole size would fragment the heap


class FloatConv:
    """A convolution with an optional residual and ReLU, in `dtype`: bf16 or fp32."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, shape: ConvShape, relu: bool, dtype: torch.dtype
    ) -> None:
        self.shape, self.relu, self.bias = shape, relu, None if bias is None else bias.to(dtype)
        self.uses_winograd = dtype == torch.float32 and supports_winograd(weight, shape)
        self.weight = (
            transform_weight(weight) if self.uses_winograd else to_channels_last(weight, dtype)
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = to_channels_last(x, self.weight.dtype)
        if not self.uses_winograd:
            return run_onednn_conv(x, self.weight, self.bias, residual, self.shape, self.relu)
        if residual is None:
            return run_winograd_conv(x, self.weight, self.bias, self.relu)
        output = run_winograd_conv(x, self.weight, self.bias, False).add_(residual)
        return output.relu_() if self.relu else output


class Quantized(NamedTuple):
    """The values `(data - zero) * scale`, times per-channel factors in the consumer's weights."""

    data: Tensor  # uint8
    scale: float
    zero: int

    def dequantize(self) -> Tensor:
        return (self.data.float() - self.zero) * self.scale


def quantize(x: Tensor) -> Quantized:
    """Quantize Tensor[N, C, H, W] `x` symmetrically over its own range, which clips no value."""
    x = to_channels_last(x, get_compute_dtype(x))
    signed = torch.empty_like(x, dtype=torch.int8)  # first: bf16 has fractions only below 128
    values, scaled_values = (tensor.permute(0, 2, 3, 1).view(-1) for tensor in (x, signed))
    low, high = values.aminmax()
    scale = max(-float(low), float(high), 1e-20) / 127
    chunk_size = _VALUES_PER_CHUNK * torch.get_num_threads()
    for source, target in zip(values.split(chunk_size), scaled_values.split(chunk_size)):
        target.copy_((source * (1 / scale)).round_())
    return Quantized(signed.view(torch.uint8).bitwise_xor_(128), scale, 128)


class Int8Conv:
    """An int8 convolution of a float tensor or a `Quantized` one.

    Args:
        output_scale: the scale of a `Quantized` output. With None, the output has `dtype`.
        input_mean: each input channel's mean, to cancel the bias that rounding the weights adds.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        shape: ConvShape,
        relu: bool,
        dtype: torch.dtype,
        output_scale: float | None = None,
        input_mean: Tensor | None = None,
    ) -> None:
        self.shape, self.relu, self.dtype, self.output_scale = shape, relu, dtype, output_scale
        self.output_zero = 0 if relu else 128
        self.scales = compute_weight_scales(weight)
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        scaled_values = weight / self.scales.view(-1, 1, 1, 1)
        rounded = scaled_values.round()
        self.bias = weight.new_zeros(len(weight)) if bias is None else bias.detach()
        if input_mean is not None:
            rounding_errors = scaled_values.sub_(rounded).sum((2, 3))
            self.bias = self.bias + self.scales * (rounding_errors @ input_mean)
        self.weight = rounded.to(torch.int8).contiguous()
        self._packed: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_packed": None}  # oneDNN's layout cannot be copied or pickled

    def __call__(
        self, x: Tensor | Quantized, residual: Tensor | Quantized | None = None
    ) -> Tensor | Quantized:
        """Return the convolution of `x` plus `residual`, which may be overwritten."""
        output = self._convolve(x if isinstance(x, Quantized) else quantize(x), residual)
        if self.output_scale:
            return Quantized(output, self.output_scale, self.output_zero)
        return output

    def _convolve(self, x: Quantized, residual: Tensor | Quantized | None) -> Tensor:
        if self._packed is None:
            # The best layout depends on the input's size and zero point.
            self._packed = torch.ops.onednn.qconv_prepack(
                self.weight, self.scales, x.scale, x.zero, *self.shape, x.data.shape
            )
        scale = self.output_scale
        output = (scale, self.output_zero, None) if scale else (1.0, 0, self.dtype)
        operands = (*x, self._packed, self.scales, self.zeros)
        activation: tuple[str, list[float], str] = ("relu" if self.relu else "none", [], "")
        if residual is None:
            return torch.ops.onednn.qconv_pointwise(
                *operands, self.bias, *self.shape, *output, *activation
            )
        if not isinstance(residual, Quantized):
            residual = Quantized(to_channels_last(residual, self.dtype), 1.0, 0)
        summation = residual.scale, residual.zero, "sum", 1.0
        return torch.ops.onednn.qconv2d_pointwise.binary(
            *operands, residual.data, self.bias, *self.shape, *output, *summation, *activation
        )


class SimulatedInt8Conv(Int8Conv):
    """`Int8Conv`'s results in float operators, to measure its accuracy on any device."""

    def _convolve(self, x: Quantized, residual: Tensor | Quantized | None) -> Tensor:
        weight = self.weight * self.scales.view(-1, 1, 1, 1)
        output = F.conv2d(x.dequantize(), weight, self.bias, *self.shape)
        if residual is not None:
            output += residual.dequantize() if isinstance(residual, Quantized) else residual
        output = output.relu() if self.relu else output
        if not self.output_scale:
            return output
        return (output / self.output_scale + self.output_zero).round().clamp(0, 255).byte()
