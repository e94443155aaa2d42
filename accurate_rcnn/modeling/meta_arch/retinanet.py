from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet, build_anchor_generator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from torch import Tensor

from ...backends import get_backend
from ...errors import UserError
from ...runtime.capabilities import can_run_padded
from ...structures.padded import GroundTruth
from ..box_loss import BoxLoss
from ..matcher import EIoUMatcher, build_anchor_matcher
from .dense import Matches, PaddedDenseDetector, Targets, build_dense_backbone, read_head_options


@META_ARCH_REGISTRY.register()
class AccurateRetinaNet(PaddedDenseDetector, RetinaNet):
    """`RetinaNet` on padded tensors. With an `EIoUMatcher`, it chooses its positives by EIoU."""

    initial_normalizer = 100.0

    @configurable
    def __init__(self, *, aiou_alpha: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        stock: Any = self
        self.box_loss = BoxLoss(
            stock.box_reg_loss_type, self.box2box_transform, stock.smooth_l1_beta, aiou_alpha
        )

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        settings, backbone = cfg.MODEL.RETINANET, build_dense_backbone(cfg, extends_pyramid=False)
        head_options = read_head_options(cfg, backbone)
        level_count, sizes = len(settings.IN_FEATURES), cfg.MODEL.ANCHOR_GENERATOR.SIZES
        if len(sizes) not in (1, level_count) or len(set(map(len, sizes))) > 1:
            raise UserError(
                f"MODEL.ANCHOR_GENERATOR.SIZES needs {level_count} lists of equal length, one for "
                "each of MODEL.RETINANET.IN_FEATURES."
            )
        generator = build_anchor_generator(cfg, head_options["input_shape"])
        return cls.read_dense_options(cfg, backbone) | {
            "head": RetinaNetHead(num_anchors=generator.num_anchors[0], **head_options),
            "anchor_generator": generator,
            "anchor_matcher": build_anchor_matcher(cfg, settings),
            "box2box_transform": Box2BoxTransform(settings.BBOX_REG_WEIGHTS),
            "box_reg_loss_type": settings.BBOX_REG_LOSS_TYPE,
            "smooth_l1_beta": settings.SMOOTH_L1_LOSS_BETA,
            "aiou_alpha": cfg.MODEL.AIOU_ALPHA,
        }

    def supports_padding(self) -> bool:
        return can_run_padded(self.anchor_generator) and can_run_padded(self.anchor_matcher)

    def _assign_anchors(self, anchors: Tensor, levels: Tensor, objects: GroundTruth) -> Targets:
        arguments = objects.boxes, objects.counts, anchors.expand(len(objects.boxes), -1, -1)
        return Targets(
            EIoUMatcher.convert(self.anchor_matcher).label_boxes(*arguments),
            get_backend(anchors.device).assign_objects(*arguments),
        )

    def _sum_losses(
        self, class_loss: Tensor, predictions: Sequence[Tensor], matches: Matches
    ) -> dict[str, Tensor]:
        box_loss = self.box_loss(predictions[0], *matches)
        return {"loss_cls": class_loss, "loss_box_reg": box_loss}
