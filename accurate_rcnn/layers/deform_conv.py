"""A 3x3 deformable convolution (v1) of a map that is upsampled by two.

Upsampling, sampling and the convolution are all linear, so the kernel's nine taps are applied to
the coarse map first: a quarter of the work, with no column buffer and no upsampled copy.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends import get_backend
from ..ops.eiou import at_least_fp32

TAPS = 9


def upsample_deform_conv(coarse: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
    """`deform_conv2d(interpolate(coarse, scale_factor=2), offsets, weight, padding=1)`.

    Args:
        coarse: Tensor[N, C, H, W]
        offsets: Tensor[N, 18, 2H, 2W], a (dy, dx) pair for each tap, as in torchvision
        weight: Tensor[C_out, C, 3, 3]

    Returns:
        Tensor[N, C_out, 2H, 2W]
    """
    return gather_taps(F.conv2d(coarse, build_tap_weight(weight)), offsets)


def build_tap_weight(weight: Tensor) -> Tensor:
    """Reshape Tensor[C_out, C, 3, 3] `weight` to a 1x1 kernel, Tensor[9 * C_out, C, 1, 1]."""
    return weight.permute(2, 3, 0, 1).reshape(-1, weight.shape[1], 1, 1)


def gather_taps(products: Tensor, offsets: Tensor, is_upsampled: bool = True) -> Tensor:
    """Sum the nine planes of `products`, each sampled at its tap's shifted position.

    Args:
        products: Tensor[N, 9 * C_out, H, W]
        offsets: Tensor[N, 18, 2H, 2W], or Tensor[N, 18, H, W] without `is_upsampled`.

    Returns:
        Tensor[N, C_out, ...], of the height and width of `offsets`.
    """
    offsets = at_least_fp32(offsets).permute(0, 2, 3, 1)
    count, height, width, _ = offsets.shape
    device = offsets.device
    tap = torch.arange(TAPS, device=device)
    y = torch.arange(height, device=device)[:, None, None] + (tap // 3 - 1)
    x = torch.arange(width, device=device)[:, None] + (tap % 3 - 1)
    y, x = y + offsets[..., 0::2], x + offsets[..., 1::2]
    if is_upsampled:
        y, x = _map_to_coarse(y), _map_to_coarse(x)
    image = torch.arange(count, device=device)
    sampler = get_backend(device).sampler_class([products], TAPS)
    return sampler.sample(y, x, torch.zeros_like(image), image).permute(0, 3, 1, 2)


def _map_to_coarse(fine: Tensor) -> Tensor:
    """Return the coordinates at which a map equals its nearest upsampling at `fine`."""
    cell = (fine.detach() / 2).floor()
    excess = fine - 2 * cell - 1
    # Not clamp: in newer torch it has no gradient at its bound, where every offset starts.
    return cell + excess * (excess >= 0)


def upsample_conv(coarse: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`conv2d(interpolate(coarse, scale_factor=2), weight, bias, padding=1)` for a 3x3 kernel.

    Three fine cells lie on two coarse ones, so each of the four phases is a 2x2 kernel.
    """

    def split_phases(kernel: Tensor, dim: int) -> list[Tensor]:
        first, middle, last = kernel.unbind(dim)
        return [torch.stack([first + middle, last], dim), torch.stack([first, middle + last], dim)]

    kernels = torch.stack(
        [kernel for half in split_phases(weight, 2) for kernel in split_phases(half, 3)], 1
    )
    biases = bias[:, None].expand(-1, 4).flatten()
    shuffled = F.conv2d(coarse, kernels.flatten(0, 1), biases, padding=1)
    return F.pixel_shuffle(shuffled, 2)[:, :, 1:-1, 1:-1]


class UpsampleDeformConv(nn.Module):
    """Starts as plain nearest upsampling: a Dirac kernel and zero offsets."""

    # Set by `deploy_model`: the 1x1 convolution by `build_tap_weight(weight)`, with packed weights.
    kernel: Callable[[Tensor], Tensor] | None = None

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.dirac_(torch.empty(channels, channels, 3, 3)))
        self.offset_weight = nn.Parameter(torch.zeros(2 * TAPS, channels, 3, 3))
        self.offset_bias = nn.Parameter(torch.zeros(2 * TAPS))

    def supports_capture(self) -> bool:
        return True

    def forward(self, coarse: Tensor) -> Tensor:
        """Map Tensor[N, C, H, W] `coarse` to Tensor[N, C, 2H, 2W]."""
        offsets = upsample_conv(coarse, self.offset_weight, self.offset_bias)
        if self.kernel is not None:
            return gather_taps(self.kernel(coarse), offsets)
        return upsample_deform_conv(coarse, offsets, self.weight)
