from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone, ResNet, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor, nn

from ...layers import UpsampleDeformConv
from ...layers.canvas import Canvas, FeaturePyramid
from ...runtime.capabilities import can_capture_children, is_unmodified
from ...runtime.fusion import FusedBlock, FusedConv, FusedStem, fuse_children


class DeformableFPN(FPN):
    """An FPN with a deformable convolution on each upsampled map, before the top-down sum.

    The stock layers keep their names and the new ones start as the identity, so a stock
    checkpoint gives the same features until it is trained.

    Args:
        passed_features: the bottom-up network's features that are outputs too.
    """

    supports_capture = can_capture_children

    def __init__(
        self, *args: Any, deform: bool = True, passed_features: Sequence[str] = (), **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.passed_features = passed_features
        self.upsamplers = []  # coarse to fine, like `lateral_convs`
        for name in reversed(self._out_features[: len(self.in_features) - 1]):
            channels = self._out_feature_channels[name]
            upsampler = UpsampleDeformConv(channels) if deform else nn.Upsample(scale_factor=2)
            self.add_module(f"fpn_deform{name[1:]}", upsampler)
            self.upsamplers.append(upsampler)
        fuse_children(self)

    def output_shape(self) -> dict[str, ShapeSpec]:
        shapes = self.bottom_up.output_shape()
        return super().output_shape() | {name: shapes[name] for name in self.passed_features}

    def supports_margin(self) -> bool:
        """Return whether `compute_pyramid` can keep a margin from changing the features.

        It cannot with unknown layers, or with a norm that takes statistics from its input.
        """
        layers = FusedBlock, FusedConv, FusedStem, UpsampleDeformConv, nn.ReLU, nn.Upsample
        containers = DeformableFPN, LastLevelMaxPool, ResNet, nn.Sequential
        batch_norms = [m for m in self.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        norms = () if any(norm.training for norm in batch_norms) else map(type, batch_norms)
        return is_unmodified(self, FrozenBatchNorm2d, *norms, *layers, *containers)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return self.compute_pyramid(x).features

    def compute_pyramid(self, x: Tensor, canvas: Canvas | None = None) -> FeaturePyramid:
        """Run the ResNet and the FPN.

        Args:
            x: Tensor[N, 3, H, W], normalised, with zeros in the padding.
            canvas: needed if `x` has a margin.

        Returns:
            Each level as Tensor[N, C, H / stride, W / stride], with zeros in any margin.
        """

        def clear_margin(features: Tensor) -> Tensor:
            if canvas is None:
                return features
            return canvas.with_stride(x.shape[2] // features.shape[2]).clear_margin(features)

        bottom_up = self.bottom_up(x) if canvas is None else self._run_resnet(x, canvas)
        coarsest, *finer = (bottom_up[name] for name in reversed(self.in_features))
        merged = clear_margin(self.lateral_convs[0](coarsest))
        results = [clear_margin(self.output_convs[0](merged))]
        steps = zip(finer, self.upsamplers, self.lateral_convs[1:], self.output_convs[1:])
        for features, upsample, lateral, output in steps:
            merged = clear_margin(lateral(features, upsample(merged)))
            if self._fuse_type == "avg":
                merged = merged / 2
            results.insert(0, clear_margin(output(merged)))

        if self.top_block is not None:
            features_by_name = dict(zip(self._out_features, results)) | bottom_up
            results.extend(self.top_block(features_by_name[self.top_block.in_feature]))
        strides = self._out_feature_strides
        canvases = canvas and {name: canvas.with_stride(stride) for name, stride in strides.items()}
        passed = {name: bottom_up[name] for name in self.passed_features}
        return FeaturePyramid(dict(zip(self._out_features, results)) | passed, canvases)

    def _run_resnet(self, x: Tensor, canvas: Canvas) -> dict[str, Tensor]:
        resnet = self.bottom_up
        x, stride = resnet.stem(x), resnet.stem.stride
        outputs = {"stem": x}
        for name, stage in zip(resnet.stage_names, resnet.stages):
            for block in stage:
                stride *= block.stride
                x = outputs[name] = block(x, canvas.with_stride(stride))
        return outputs


@BACKBONE_REGISTRY.register()
def build_resnet_deformable_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> DeformableFPN:
    return build_deformable_fpn(cfg, build_resnet_backbone(cfg, input_shape))


def build_deformable_fpn(
    cfg: CfgNode, bottom_up: Backbone, passed_features: Sequence[str] = ()
) -> DeformableFPN:
    """Return the FPN that `MODEL.FPN` describes, on any Detectron2 backbone `bottom_up`."""
    return DeformableFPN(
        bottom_up=bottom_up,
        in_features=cfg.MODEL.FPN.IN_FEATURES,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        top_block=LastLevelMaxPool(),
        fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
        deform=cfg.MODEL.FPN.DEFORM_ON,
        passed_features=passed_features,
    )
