from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...structures.padded import PaddedBatch, TrainingOutputs
from ..comparison import compare_losses, compare_tensors
from .runner import GraphRunner


class _StepOutputs(NamedTuple):
    outputs: TrainingOutputs
    gradients: dict[str, Tensor]  # of the losses' sum times `loss_scale`, by parameter name


class GraphedLosses(GraphRunner):
    """The forward and the backward pass as one graph.

    The gradients reach the parameters through autograd, when the losses' `backward` is called, so
    DDP, gradient accumulation and fp16's scaler work unchanged.
    """

    training = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._loss_scale = torch.ones((), device=model.device)
        self._gradients: dict[str, Tensor] = {}

    def __call__(self, batch: PaddedBatch, loss_scale: Tensor) -> TrainingOutputs:
        """Return `model.compute_training_outputs(batch)`, from a graph if `batch` has one.

        Args:
            loss_scale: the factor of every loss in `backward`. The graph applies it, so that fp16
                gradients do not underflow.
        """
        self._loss_scale.copy_(loss_scale)
        if (replayed := self._replay(batch)) is None:
            return self.model.compute_training_outputs(batch)
        (losses, statistics), gradients = replayed
        parameters = [p for p in self.model.parameters() if p.requires_grad]
        values = _AttachGradients.apply(
            torch.stack(list(losses.values())), loss_scale, list(gradients.values()), *parameters
        )
        return TrainingOutputs(dict(zip(losses, values)), statistics)

    @torch.enable_grad()
    def _compute(self, batch: PaddedBatch) -> _StepOutputs:
        model = self.model
        # With aliases, the capture bypasses the parameters' own gradient accumulators, which belong
        # to another stream and carry DDP's hooks.
        aliases = {
            name: parameter.detach().requires_grad_()
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        (losses, statistics), _ = torch.func.functional_call(
            model, aliases, (batch, lambda inputs: model.run_stages(model.backend, inputs, True))
        )
        (torch.stack(list(losses.values())).sum() * self._loss_scale).backward()
        # All graphs share these buffers, because each graph's own outputs would stay allocated.
        if self._gradients.keys() != aliases.keys():
            self._gradients = {name: torch.empty_like(alias) for name, alias in aliases.items()}
        torch._foreach_copy_(
            list(self._gradients.values()),
            [torch.zeros_like(x) if x.grad is None else x.grad for x in aliases.values()],
        )
        losses = {name: loss.detach() for name, loss in losses.items()}
        return _StepOutputs(TrainingOutputs(losses, statistics), self._gradients)

    def _update_signature(self) -> bool:
        if has_changed := super()._update_signature():
            self._is_verified = False  # the warm-up allocates the gradients' buffers
        return has_changed

    def _compare(self, actual: _StepOutputs, expected: _StepOutputs) -> dict[str, float]:
        errors = compare_losses(actual.outputs.losses, expected.outputs.losses)
        return errors | compare_tensors(actual.gradients, expected.gradients)


class _AttachGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, losses: Tensor, loss_scale: Tensor, gradients: list[Tensor], *_parameters: Tensor
    ) -> Tensor:
        ctx.loss_scale, ctx.gradients = loss_scale, gradients
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        # The multiplication also copies the buffers, which the next replay overwrites.
        gradients = torch._foreach_mul(ctx.gradients, grad_losses[0] / ctx.loss_scale)
        return None, None, None, *gradients
