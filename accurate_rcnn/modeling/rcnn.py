from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.structures import Instances
from torch import Tensor

from ..structures import PaddedBatch, TrainingOutputs
from .introspection import can_capture_children, can_run_padded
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
        # False gives `box_masks` instead of `pred_masks`, which take 1.2 GB for 100 objects in a
        # photograph of 12 megapixels.
        self.paste_masks = True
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

    def inference(
        self, batched_inputs: Examples, detected_instances: Any = None, do_postprocess: bool = True
    ) -> Any:
        if detected_instances is None:
            return super().inference(batched_inputs, do_postprocess=do_postprocess)
        with self.autocast():
            results = GeneralizedRCNN.inference(self, batched_inputs, detected_instances, False)
        return self._finish_results(results, batched_inputs, do_postprocess)

    def _finish_results(
        self, results: list[Instances], batched_inputs: Examples, do_postprocess: bool
    ) -> Any:
        for instances in results:
            if instances.has("pred_masks"):
                instances.pred_masks = instances.pred_masks.float()
        if do_postprocess and not self.paste_masks:
            results = [rename_to_box_masks(instances) for instances in results]
        return super()._finish_results(results, batched_inputs, do_postprocess)

    def _run_padded_stages(
        self, batch: PaddedBatch, training: bool, proposals: Any
    ) -> tuple[Any, Any]:
        rpn: Any = self.proposal_generator
        heads: Any = self.roi_heads
        pyramid, image_sizes = self._compute_pyramid(batch), batch.image_sizes
        if training:
            objects = batch.get_ground_truth()
            outputs = rpn.compute_losses(pyramid, image_sizes, objects.boxes, objects.counts)
        proposals = proposals or rpn.propose(pyramid, image_sizes)
        if not training:
            return heads.detect(pyramid, proposals, image_sizes), proposals
        return heads.compute_losses(pyramid, proposals, batch).merge(outputs), proposals

    def _run_stock_stages(self, examples: Examples, training: bool) -> Any:
        if training:
            return TrainingOutputs(GeneralizedRCNN.forward(self, examples), {})
        return GeneralizedRCNN.inference(self, examples, do_postprocess=False)


def rename_to_box_masks(raw: Instances) -> Instances:
    """Return `raw` with `pred_masks` renamed to `box_masks`, which Detectron2 does not paste."""
    fields = {
        "box_masks" if name == "pred_masks" else name: value
        for name, value in raw.get_fields().items()
    }
    return Instances(raw.image_size, **fields)


def _make_contiguous(_module: Any, _inputs: Any, logits: Tensor) -> Tensor:
    """Detectron2's keypoint loss takes a view that channels-last logits do not allow."""
    return logits.float().contiguous()
