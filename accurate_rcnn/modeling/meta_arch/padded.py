"""The base of the one-stage and two-stage models: the padded interface and its backend."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import ImageList
from torch import Tensor, nn

from ...backends import Backend, BackendSelector, load_backend, use_backend
from ...backends.base import compute_region_mask
from ...errors import UserError
from ...layers.canvas import Canvas, FeaturePyramid
from ...runtime.bottom_up import can_ignore_margin
from ...runtime.capabilities import can_run_padded, inherits_methods
from ...runtime.precision import resolve_dtype
from ...runtime.verification import verify_backend
from ...structures.limits import MODEL_LIMITS, DetectionLimits, copy_with_limits
from ...structures.padded import PaddedBatch, PaddedDetections, TrainingOutputs, collate_examples
from ..adapters.examples import convert_to_examples
from ..adapters.masks import postprocess_instances

Examples = list[dict[str, Any]]


class PaddedDetector(nn.Module):
    """Runs a Detectron2 model on padded tensors, in mixed precision and channels-last.

    It precedes the stock class among a model's bases. The model implements `_run_padded_stages`,
    which never synchronises with the host, and `_run_stock_stages` for when that cannot be used.
    """

    backbone: Any
    device: torch.device
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, *, precision: str = "auto", backend: str = "auto", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.precision, self.backend_selector = precision, BackendSelector(backend, precision)
        self.to(memory_format=torch.channels_last)

    @staticmethod
    def read_runtime_options(cfg: CfgNode) -> dict[str, Any]:
        """Return this class's arguments, for a model's `from_config`."""
        return {"precision": cfg.MODEL.PRECISION, "backend": cfg.MODEL.BACKEND}

    @property
    def backend(self) -> Backend:
        return self.backend_selector.select(self.device)

    def autocast(self) -> torch.autocast:
        dtype = resolve_dtype(self.precision, self.device)
        if dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, dtype, cache_enabled=False)

    def supports_padding(self) -> bool:
        """Declare that the padded methods compute what the stock class's `forward` would."""
        return False

    def supports_capture(self) -> bool:
        """Declare that a CUDA graph may replay the padded methods."""
        return False

    def get_collate_options(self) -> dict[str, Any]:
        """Return the arguments of `collate_examples` that suit this model."""
        return {"size_divisibility": self.backbone.size_divisibility, "with_masks": False}

    def forward(
        self, batched_inputs: Examples | PaddedBatch, method: Callable[[Any], Any] | None = None
    ) -> Any:
        """As the stock class. For a `PaddedBatch`, `compute_losses` or `detect`.

        Args:
            method: is called instead, for wrappers such as DDP that expose only `forward`.
        """
        if method is not None:
            return method(batched_inputs)
        if isinstance(batched_inputs, PaddedBatch):
            return (self.compute_losses if self.training else self.detect)(batched_inputs)
        if not self.training:
            return self.inference(batched_inputs)
        return self.compute_training_outputs(batched_inputs).log_statistics()

    def compute_losses(self, batch: PaddedBatch) -> dict[str, Tensor]:
        """Return the scalar losses by name, for a batch from `collate_examples`."""
        return self._run(batch, training=True).losses

    def compute_training_outputs(self, inputs: Examples | PaddedBatch) -> TrainingOutputs:
        """Return the losses, and the statistics that `forward` would log."""
        if not inherits_methods(self, PaddedDetector, "compute_losses"):
            return TrainingOutputs(self.compute_losses(self._collate(inputs, training=True)), {})
        return self._run(inputs, training=True)

    @torch.no_grad()
    def detect(
        self, batch: PaddedBatch, limits: DetectionLimits = MODEL_LIMITS
    ) -> PaddedDetections:
        """Detect the objects in `batch`.

        Args:
            batch: from `collate_examples`.
            limits: replace the model's score threshold and number of detections for this call.

        Returns:
            The detections, in the pixels of `batch`.
        """
        results = self._run(batch, training=False, limits=limits)
        return PaddedDetections.from_instances(results) if isinstance(results, list) else results

    def inference(
        self, batched_inputs: Examples, detected_instances: Any = None, do_postprocess: bool = True
    ) -> Any:
        """As `GeneralizedRCNN.inference`. Full-size `pred_masks` are built when they are read."""
        if detected_instances is not None:
            with self.autocast():
                results = GeneralizedRCNN.inference(self, batched_inputs, detected_instances, False)
        elif inherits_methods(self, PaddedDetector, "detect"):
            # Not through `detect`, because stock's `inference` allows gradients.
            results = self._run(batched_inputs, training=False)
        else:
            results = self.detect(self._collate(batched_inputs, training=False))
        if isinstance(results, PaddedDetections):
            results = results.to_instances([tuple(x["image"].shape[1:]) for x in batched_inputs])
        for raw in results:
            if raw.has("pred_masks"):
                raw.pred_masks = raw.pred_masks.float()
        if not do_postprocess:
            return results
        sizes = [
            (example.get("height", raw.image_size[0]), example.get("width", raw.image_size[1]))
            for example, raw in zip(batched_inputs, results)
        ]
        return [{"instances": x} for x in map(postprocess_instances, results, sizes)]

    def _collate(self, inputs: Examples | PaddedBatch, training: bool) -> PaddedBatch:
        if not isinstance(inputs, PaddedBatch):
            examples = inputs if training else [{"image": example["image"]} for example in inputs]
            inputs = collate_examples(examples, **self.get_collate_options())
        return inputs.to(self.device)

    def _run(
        self, inputs: Examples | PaddedBatch, training: bool, limits: DetectionLimits = MODEL_LIMITS
    ) -> Any:
        """`run_stages` on the padded path if possible, with a fallback to the torch backend."""
        if can_run_padded(self, for_losses=training):
            inputs = self._collate(inputs, training)
        elif isinstance(inputs, PaddedBatch):
            inputs = convert_to_examples(inputs)
        backend, selector = self.backend, self.backend_selector
        if not selector.is_provisional(self.device):
            return self.run_stages(backend, inputs, training, limits=limits)[0]
        try:
            self.verify_backend_once(inputs, training)
            return self.run_stages(backend, inputs, training, limits=limits)[0]
        except Exception as error:  # Triton and cuDNN raise many types
            failure = error.with_traceback(None)  # the traceback references the activations
        # If the torch backend fails too, the fault is in the inputs or the model.
        results = self.run_stages(load_backend("torch"), inputs, training, limits=limits)[0]
        selector.fall_back(failure)
        return results

    def verify_backend_once(self, inputs: Examples | PaddedBatch, training: bool) -> None:
        """Compare a backend that "auto" chose with the torch backend; see `verify_backend`."""
        selector = self.backend_selector
        if selector.is_provisional(self.device) and training not in selector.verified_modes:
            verify_backend(self, self.backend, inputs, training)
            selector.verified_modes.add(training)

    def run_stages(
        self,
        backend: Backend,
        inputs: Any,
        training: bool,
        proposals: Any = None,
        limits: DetectionLimits = MODEL_LIMITS,
    ) -> tuple[Any, Any]:
        """Run the backbone and the heads on `backend`.

        Args:
            inputs: a `PaddedBatch` on the model's device, or examples.
            proposals: for a `PaddedBatch`, those of an earlier call, in place of the RPN's.
            limits: see `detect`.

        Returns:
            `TrainingOutputs`, or else `PaddedDetections` or `Instances`; and any proposals.
        """
        with self.autocast(), use_backend(backend):
            if not isinstance(inputs, PaddedBatch):
                return copy_with_limits(self, limits)._run_stock_stages(inputs, training), None
            return self._run_padded_stages(inputs, training, proposals, limits)

    def _run_padded_stages(
        self, batch: PaddedBatch, training: bool, proposals: Any, limits: DetectionLimits
    ) -> tuple[Any, Any]:
        raise NotImplementedError

    def _run_stock_stages(self, examples: Examples, training: bool) -> Any:
        raise NotImplementedError

    def _compute_pyramid(self, batch: PaddedBatch) -> FeaturePyramid:
        images, backbone = batch.images, self.backbone
        if square_size := getattr(backbone, "padding_constraints", {}).get("square_size"):
            height_padding, width_padding = (
                torch.sym_max(square_size - x, 0) for x in images.shape[2:]
            )
            images = F.pad(images, (0, width_padding, 0, height_padding))
        multiple = max(backbone.size_divisibility, 1)
        height_padding, width_padding = (-side % multiple for side in images.shape[2:])
        if height_padding or width_padding:
            images = F.pad(images, (0, width_padding, 0, height_padding))
        x = ((images - self.pixel_mean) / self.pixel_std).mul_(
            compute_region_mask(batch.image_sizes, images.shape[2:])
        )
        x = x.contiguous(memory_format=torch.channels_last)
        if batch.canvas_sizes is None:
            return FeaturePyramid(backbone(x))
        if not can_ignore_margin(backbone):
            raise UserError("This backbone cannot ignore a margin. Set `canvas_sizes` to None.")
        return backbone.compute_pyramid(x, Canvas(batch.canvas_sizes))

    def preprocess_image(self, batched_inputs: Examples) -> ImageList:
        images = super().preprocess_image(batched_inputs)  # type: ignore[misc]
        tensor = images.tensor.contiguous(memory_format=torch.channels_last)
        return ImageList(tensor, images.image_sizes)
