"""Equivalents of stock convolutions and ResNet blocks that make fewer passes over memory.

Each reuses the parameters of the stock module that it is built from, under the same names.
"""

from collections.abc import Callable
from typing import Any

from detectron2.layers import CNNBlockBase, Conv2d, FrozenBatchNorm2d
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock
from torch import Tensor, nn
from torch.nn import functional as F

from ..backends import get_backend
from ..backends.conv import ConvShape
from ..layers.canvas import Canvas
from .capabilities import can_capture_children


class FusedConv(Conv2d):
    """Folds a frozen batch norm into the weights, and adds a residual before the ReLU.

    Args:
        conv: the stock convolution, whose activation is None or a ReLU.
        relu: add a ReLU even if `conv` has none.
    """

    supports_capture = can_capture_children

    # Set by `deploy_model`. The weights then have no effect.
    kernel: Callable[..., Any] | None = None

    def __init__(self, conv: Conv2d, relu: bool = False) -> None:
        super().__init__(
            *(conv.in_channels, conv.out_channels, conv.kernel_size, *ConvShape.from_conv(conv)),
            device="meta",
            norm=conv.norm,
            activation=nn.ReLU() if relu else conv.activation,
        )
        self.weight, self.bias = conv.weight, conv.bias

    @property
    def shape(self) -> ConvShape:
        return ConvShape.from_conv(self)

    @property
    def relu(self) -> bool:
        return self.activation is not None

    def fold_norm(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and bias that include the norm's running statistics."""
        if self.norm is None:
            return self.weight, self.bias
        return get_backend(self.weight.device).fold_norm(self.weight, self.bias, self.norm)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.kernel is not None:
            # An image may have no RoI, and oneDNN takes no empty batch.
            if isinstance(x, Tensor) and not len(x):
                return x.new_empty(0, self.out_channels, *x.shape[2:])
            return self.kernel(x, residual)
        if self.norm is None or isinstance(self.norm, FrozenBatchNorm2d):
            backend = get_backend(x.device)
            return backend.convolve(x, *self.fold_norm(), residual, self.shape, self.relu)
        output = self.norm(F.conv2d(x, self.weight, self.bias, *self.shape))
        output = output if residual is None else output + residual
        return F.relu(output) if self.relu else output


class FusedStem(CNNBlockBase):
    supports_capture = can_capture_children

    def __init__(self, stem: BasicStem) -> None:
        super().__init__(stem.in_channels, stem.out_channels, stem.stride)
        self.conv1 = FusedConv(stem.conv1, relu=True)

    def forward(self, x: Tensor) -> Tensor:
        return get_backend(x.device).max_pool(self.conv1(x))


class FusedBlock(CNNBlockBase):
    """A basic or bottleneck block."""

    supports_capture = can_capture_children

    def __init__(self, block: BasicBlock | BottleneckBlock) -> None:
        super().__init__(block.in_channels, block.out_channels, block.stride)
        self.shortcut = block.shortcut and FusedConv(block.shortcut)
        for name, conv in block.named_children():
            if name != "shortcut":
                self.add_module(name, FusedConv(conv, relu=True))

    def get_main_path(self) -> list[Any]:
        return [conv for name, conv in self.named_children() if name != "shortcut"]

    def forward(self, x: Tensor, canvas: Canvas | None = None) -> Tensor:
        """`canvas` has the stride of the block's output."""
        residual = x if self.shortcut is None else self.shortcut(x)
        convs = self.get_main_path()
        for conv in convs:
            # With stride 2 and an even size, a 3x3 kernel ends on the canvas's last cell.
            if canvas is not None and conv.kernel_size != (1, 1) == conv.stride:
                x = canvas.clear_margin(x)
            x = conv(x, residual if conv is convs[-1] else None)
        return x


def fuse_children(parent: nn.Module) -> None:
    """Replace the stock stems, blocks and convolutions below `parent`, and no subclass of them."""
    replacements: dict[int, nn.Module] = {}
    for name, child in parent.named_children():
        if (fused := _build_fused(child)) is None:
            fuse_children(child)
        else:
            replacements[id(child)] = fused.train(child.training)
            parent.add_module(name, fused)
    # Stock modules also keep their layers in plain lists, such as the FPN's `lateral_convs`.
    for value in vars(parent).values():
        if replacements and isinstance(value, list):
            value[:] = [replacements.get(id(element), element) for element in value]


def _build_fused(module: nn.Module) -> nn.Module | None:
    if type(module) is BasicStem:
        return FusedStem(module)
    if type(module) in (BasicBlock, BottleneckBlock):
        return FusedBlock(module)
    if type(module) is Conv2d and isinstance(module.activation, nn.ReLU | None):
        return FusedConv(module)
    return None
