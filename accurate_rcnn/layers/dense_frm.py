"""FRM without RoIs: it shifts the nine points that a 3x3 convolution samples around each cell."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .deform_conv import TAPS, build_tap_weight, gather_taps

# For each pooled path: its window in cells, its kernel and its dilation. An object spans about 4
# to 16 cells of its level, so the windows stand in for the extent of a RoI.
_PATHS = ((1, 9), (3, 1), 1), ((9, 1), (1, 3), 1), ((5, 5), (3, 3), 4), ((3, 3), (3, 3), 2)


class DenseFeatureReassignment(nn.Module):
    """The geometry code of `FeatureReassignment` in a sliding window. The shifts start at 0.

    Args:
        in_channels: channels of the feature map.
        channels: channels of the reduced features. Each of the five paths has half as many.
    """

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        width = channels // 2
        self.reduce = nn.Conv2d(in_channels, channels, 1)
        self.local = nn.Conv2d(channels, width, 3, padding=1)
        self.paths = nn.ModuleList(_build_path(channels, width, *path) for path in _PATHS)
        self.offset = nn.Conv2d(5 * width, 2 * TAPS, 3, padding=1)
        for parameter in self.offset.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        """Tensor[N, C, H, W] -> Tensor[N, 18, H, W]: (dy, dx) in cells for each tap."""
        reduced = self.reduce(x)
        code = torch.cat([path(reduced) for path in (self.local, *self.paths)], 1)
        return self.offset(code.relu())


def _build_path(
    channels: int, width: int, window: tuple[int, int], kernel: tuple[int, int], dilation: int
) -> nn.Module:
    padding = kernel[0] // 2 * dilation, kernel[1] // 2 * dilation
    return nn.Sequential(
        nn.AvgPool2d(window, 1, (window[0] // 2, window[1] // 2)),
        nn.Conv2d(channels, width, kernel, padding=padding, dilation=dilation),
    )


class ReassignedConv(nn.Module):
    """A 3x3 convolution whose sampling points FRM shifts.

    Args:
        conv: has a bias, stride 1 and padding 1. Its parameters keep their names.
        frm_channels: width of FRM's reduced features.
    """

    def __init__(self, conv: nn.Conv2d, frm_channels: int) -> None:
        super().__init__()
        assert conv.bias is not None
        self.weight, self.bias = conv.weight, conv.bias
        self.frm = DenseFeatureReassignment(conv.in_channels, frm_channels)

    def forward(self, x: Tensor) -> Tensor:
        """`deform_conv2d(x, self.frm(x), weight, bias, padding=1)`, without a column buffer."""
        products = F.conv2d(x, build_tap_weight(self.weight))
        output = gather_taps(products, self.frm(x), is_upsampled=False)
        return output + self.bias.to(output.dtype)[:, None, None]
