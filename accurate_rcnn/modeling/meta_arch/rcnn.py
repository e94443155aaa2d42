from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from torch import Tensor

from ...runtime.capabilities import can_capture_children, can_run_padded
from ...structures.limits import DetectionLimits
from ...structures.padded import PaddedBatch, TrainingOutputs
from .padded import Examples, PaddedDetector


@META_ARCH_REGISTRY.register()
class AccurateRCNN(PaddedDetector, GeneralizedRCNN):
    """`GeneralizedRCNN` on padded tensors, in mixed precision and channels-last.

    It chains its components' padded methods, which never synchronise with the host. If a component
    is stock's or has a hook or an overridden step, it runs as a `GeneralizedRCNN` instead.
    """

    supports_capture = can_capture_children

    @configurable
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        keypoint_head = getattr(self.roi_heads, "keypoint_head", None)
        if last_layer := getattr(keypoint_head, "score_lowres", None):
            last_layer.register_forward_hook(_make_contiguous)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | cls.read_runtime_options(cfg)

    def supports_padding(self) -> bool:
        is_visualizing = self.training and self.vis_period
        components = self.proposal_generator, self.roi_heads
        return not is_visualizing and all(map(can_run_padded, components))

    def get_collate_options(self) -> dict[str, Any]:
        has_masks = getattr(self.roi_heads, "mask_on", False)
        return super().get_collate_options() | {"with_masks": has_masks}

    def _run_padded_stages(
        self, batch: PaddedBatch, training: bool, proposals: Any, limits: DetectionLimits
    ) -> tuple[Any, Any]:
        rpn: Any = self.proposal_generator
        heads: Any = self.roi_heads
        pyramid, image_sizes = self._compute_pyramid(batch), batch.image_sizes
        if training:
            objects = batch.get_ground_truth()
            outputs = rpn.compute_losses(pyramid, image_sizes, objects.boxes, objects.counts)
        proposals = proposals or rpn.propose(pyramid, image_sizes, limits)
        if not training:
            return heads.detect(pyramid, proposals, image_sizes, limits), proposals
        return heads.compute_losses(pyramid, proposals, batch).merge(outputs), proposals

    def _run_stock_stages(self, examples: Examples, training: bool) -> Any:
        if training:
            return TrainingOutputs(GeneralizedRCNN.forward(self, examples), {})
        return GeneralizedRCNN.inference(self, examples, do_postprocess=False)


def _make_contiguous(_module: Any, _inputs: Any, logits: Tensor) -> Tensor:
    """Detectron2's keypoint loss takes a view that channels-last logits do not allow."""
    return logits.float().contiguous()
