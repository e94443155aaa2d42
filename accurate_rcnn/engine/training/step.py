"""One optimizer step over any number of microbatches and ranks, without a host sync."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...data.loader import Collate, TrainingBatch, TrainingBatches, collate_training_batch
from ...modeling import PaddedDetector
from ...runtime.capabilities import can_bypass, can_run_padded, has_hooks
from ...runtime.graphs import GraphedLosses
from ...runtime.precision import resolve_dtype
from ...structures.padded import PaddedBatch, TrainingOutputs, collate_examples
from .step_log import StepLog, build_divergence_error


def unwrap_model(model: nn.Module) -> Any:
    return model.module if isinstance(model, DistributedDataParallel) else model


def wrap_model(model: nn.Module) -> nn.Module:
    """Detectron2's `create_ddp_model`, on any device."""
    if comm.get_world_size() == 1:
        return model
    # Without `device_ids`, DDP leaves the inputs on the host, for the model to copy.
    return DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)


class Step(SimpleTrainer):
    """A `SimpleTrainer` with accumulation, mixed precision, CUDA graphs and seeds by step."""

    def __init__(
        self, cfg: CfgNode, model: nn.Module, data_loader: Any, optimizer: torch.optim.Optimizer
    ) -> None:
        super().__init__(model, (), optimizer)  # 0.6 would start the loader at step 0
        self.device, self.data_loader = torch.device(cfg.MODEL.DEVICE), data_loader
        self._examples: Iterator[Any] | None = None
        self.microbatch_count, self.seed = cfg.SOLVER.ACCUMULATE_STEPS, cfg.SEED
        dtype = resolve_dtype(cfg.MODEL.PRECISION, self.device)
        self.grad_scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)
        # A `PaddedDetector` has its own autocast.
        uses_amp = cfg.SOLVER.AMP.ENABLED and not isinstance(unwrap_model(model), PaddedDetector)
        self._amp_dtype = dtype if uses_amp and dtype != torch.float32 else None
        self.log = StepLog()
        self.graphed_losses: GraphedLosses | None = None
        self._microbatch_weight = torch.full((), 1 / self.microbatch_count, device=self.device)
        self._batches: Iterator[TrainingBatch] | None = None

    @property
    def _data_loader_iter(self) -> Iterator[Any]:
        """Detectron2's lists of dicts from the current step on, for an overridden `run_step`."""
        if self._examples is None:
            self._examples = (batch.inputs for batch in self._load_batches(self.iter, None))
        return self._examples

    @_data_loader_iter.setter
    def _data_loader_iter(self, examples: Iterator[Any]) -> None:
        self._examples = examples

    def run_step(self) -> None:
        iteration, start = self.iter, time.perf_counter()
        if self._batches is None:
            self._batches = self._start_loader(iteration)
        batches = [next(self._batches) for _ in range(self.microbatch_count)]
        data_time = time.perf_counter() - start

        self._seed_generators(iteration)
        self.optimizer.zero_grad()
        is_distributed = isinstance(self.model, DistributedDataParallel)
        for batch in batches:
            skips_sync = is_distributed and batch is not batches[-1]
            with self.model.no_sync() if skips_sync else nullcontext():
                self._run_microbatch(batch, iteration)
        self.grad_scaler.unscale_(self.optimizer)  # before the optimizer clips
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        self.log.end_step(iteration, data_time)

    def _start_loader(self, iteration: int) -> Iterator[TrainingBatch]:
        model, collate = unwrap_model(self.model), None
        # A hook or an overridden `forward` expects Detectron2's list of dicts.
        is_direct = can_bypass(model, PaddedDetector) and not has_hooks(self.model)
        if is_direct and can_run_padded(model):
            # A graph's input has more ground-truth slots, which need not be copied to it.
            collate = partial(collate_examples, **model.get_collate_options(), min_gt_capacity=1)
            self.graphed_losses = self.graphed_losses or GraphedLosses(model)
        return self._load_batches(iteration, collate)

    def _load_batches(self, iteration: int, collate: Collate | None) -> Iterator[TrainingBatch]:
        if isinstance(self.data_loader, TrainingBatches):
            pin_memory = collate is not None and self.device.type == "cuda"
            start = iteration * self.microbatch_count
            return self.data_loader.load_collated(start, collate, pin_memory)
        return map(partial(collate_training_batch, collate), self.data_loader)

    def _seed_generators(self, iteration: int) -> None:
        """The sampling of anchors and RoIs depends only on the step, so a resumed run is exact."""
        entropy = np.random.SeedSequence([self.seed, comm.get_rank(), iteration])
        seed = int(entropy.generate_state(1)[0])
        # Not torch.manual_seed, which records a traceback for each type of device that is absent.
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)

    def _run_microbatch(self, batch: TrainingBatch, iteration: int) -> None:
        loss_scale = self.grad_scaler.scale(self._microbatch_weight)
        try:
            if self.graphed_losses and isinstance(batch.inputs, PaddedBatch):
                method = partial(self.graphed_losses, loss_scale=loss_scale)
                outputs = self.model(batch.inputs, method)
            else:
                with torch.autocast(self.device.type, self._amp_dtype, bool(self._amp_dtype)):
                    losses = self.model(batch.inputs)
                outputs = TrainingOutputs(losses, {})
        except FloatingPointError as error:  # from a stock RPN
            when = f"at step {iteration + 1}"
            raise build_divergence_error(when, str(error), batch.file_names) from None
        total = torch.stack([loss.float() for loss in outputs.losses.values()]).sum()
        (total * loss_scale).backward()
        self.log.add_microbatch(outputs, batch.file_names)

    def close(self) -> None:
        """End the data loader's workers, and free the graphs' memory."""
        self._batches = self._examples = self.graphed_losses = None
