"""The check of a backend against the torch backend, on the first images of a model's first batch.

In half precision, rounding reorders the RPN's proposals, and with them the sampled RoIs. So the
torch backend runs on the proposals of the backend under test, whose NMS is compared on them.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from detectron2.modeling import FastRCNNOutputLayers
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules
from torch import Tensor, nn

from ..backends import Backend, load_backend
from ..structures.limits import MODEL_LIMITS, DetectionLimits
from ..structures.padded import PaddedBatch, PaddedDetections
from . import comparison
from .precision import resolve_dtype

# Two, so that the kernels' image index is covered. The torch backend needs much memory for more.
_IMAGE_COUNT = 2
_NOISE_FACTOR = 2.0  # how many times the reference's own rounding error a backend may have
_LOSS_SCALE = 256.0  # keeps fp16 gradients from underflowing


def verify_backend(model: Any, backend: Backend, inputs: Any, training: bool) -> dict[str, float]:
    """Raise BackendMismatchError unless `backend` gives the torch backend's results.

    Args:
        model: a `PaddedDetector`.
        inputs: a `PaddedBatch` or Detectron2's list of dicts.
        training: compare losses and gradients, and otherwise detections.

    Returns:
        Each measured error, as a fraction of its tolerance.
    """
    is_padded, reference = isinstance(inputs, PaddedBatch), load_backend("torch")
    inputs = inputs.take_images(_IMAGE_COUNT) if is_padded else inputs[:_IMAGE_COUNT]
    run = _run_training if training else _run_inference
    actual, proposals = run(model, backend, inputs, None)
    expected, _ = run(model, reference, inputs, proposals)
    errors = _compare_results(actual, expected, training)
    is_half = resolve_dtype(model.precision, model.device) != torch.float32
    if is_half and not all(error <= 1 for error in errors.values()):
        # Rounding can dominate a small gradient, so measure the reference's own error against fp32.
        exact_model = copy.copy(model)  # shares the layers
        exact_model.precision = "fp32"
        exact, _ = run(exact_model, reference, inputs, proposals)
        noise = _compare_results(expected, exact, training)
        errors = {
            name: error / max(_NOISE_FACTOR * noise.get(name, 0.0), 1.0)
            for name, error in _compare_results(actual, exact, training).items()
        }
    if not proposals:
        boxes: Any = _generate_boxes(model.device)
    else:
        boxes = proposals.boxes if is_padded else [rois.proposal_boxes.tensor for rois in proposals]
    errors |= comparison.compare_nms(backend, reference, boxes)
    if training:
        errors |= comparison.compare_matching(backend, reference, boxes)
    comparison.check_errors(errors)
    return errors


def _generate_boxes(device: torch.device) -> Tensor:
    """Return Tensor[1, 200, 4] of overlapping boxes, for a model without proposals."""
    values = torch.rand(1, 200, 4, generator=torch.Generator().manual_seed(0), device="cpu") * 100
    return torch.cat([values[..., :2], values[..., :2] + values[..., 2:] + 1], 2).to(device)


def _compare_results(actual: Any, expected: Any, training: bool) -> dict[str, float]:
    compare = comparison.compare_losses if training else comparison.compare_detections
    return compare(actual[0], expected[0]) | comparison.compare_tensors(actual[1], expected[1])


def _run_training(model: Any, backend: Backend, inputs: Any, proposals: Any) -> tuple[Any, Any]:
    """Return the losses with the gradients by parameter name, and the proposals."""
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with _isolate_side_effects(model), torch.enable_grad():
        outputs, proposals = _run_stages(model, backend, inputs, True, proposals)
        total = torch.stack(list(outputs.losses.values())).sum() * _LOSS_SCALE
        gradients: tuple[Tensor, ...] = ()
        if total.requires_grad:
            with torch.autocast(model.device.type, enabled=False):
                gradients = torch.autograd.grad(
                    total, list(parameters.values()), materialize_grads=True
                )
    losses = {name: loss.detach() for name, loss in outputs.losses.items()}
    return (losses, dict(zip(parameters, gradients))), proposals


@torch.no_grad()
def _run_inference(model: Any, backend: Backend, inputs: Any, proposals: Any) -> tuple[Any, Any]:
    """Return the detections with the box predictors' outputs, and the proposals."""
    predictions: dict[str, Tensor] = {}

    def record_predictions(_module: nn.Module, _inputs: Any, outputs: Any) -> None:
        for name, output in zip(("class logits", "box deltas"), outputs):
            if isinstance(output, list):  # a one-stage head's levels
                output = torch.cat([level.flatten() for level in output])
            predictions.setdefault(name, output)

    with _isolate_side_effects(model), ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, FastRCNNOutputLayers | RetinaNetHead):
                stack.enter_context(module.register_forward_hook(record_predictions))
        detections, proposals = _run_stages(model, backend, inputs, False, proposals)
    if not isinstance(detections, PaddedDetections):
        detections = PaddedDetections.from_instances(detections)
    return (detections, predictions), proposals


def _run_stages(model: Any, backend: Backend, inputs: Any, training: bool, proposals: Any) -> Any:
    """`model.run_stages`, which also substitutes `proposals` when `inputs` is a list of dicts."""
    limits = MODEL_LIMITS if training else DetectionLimits(0.0)  # so that there are detections
    if isinstance(inputs, PaddedBatch):
        return model.run_stages(backend, inputs, training, proposals, limits)

    def exchange_proposals(_module: nn.Module, _inputs: Any, outputs: Any) -> Any:
        nonlocal proposals
        proposals = proposals or outputs[0]
        return proposals, outputs[1]

    # A one-stage model has no generator, and neither has one for precomputed proposals.
    generator = getattr(model, "proposal_generator", None) or nn.Identity()
    with generator.register_forward_hook(exchange_proposals):
        results, _ = model.run_stages(backend, inputs, training, limits=limits)
    return results, proposals or []


def preserve_random_state(device: torch.device) -> Any:
    """Return a context after which the generators of the CPU and `device` are as before."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


@contextmanager
def _isolate_side_effects(model: Any) -> Iterator[None]:
    # A one-stage model replaces its buffer `loss_normalizer` in each step.
    norms, buffers = get_bn_modules(model), dict(model.named_buffers(recurse=False))
    with preserve_random_state(model.device), EventStorage():
        for norm in norms:
            norm.eval()
        try:
            yield
        finally:
            for norm in norms:
                norm.train()
            for name, buffer in buffers.items():
                setattr(model, name, buffer)
