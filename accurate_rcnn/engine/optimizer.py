"""The optimizer, its schedule, and its state by parameter name."""

import copy
import re
from functools import partial
from typing import Any

import torch
from detectron2 import solver
from detectron2.config import CfgNode
from detectron2.solver.build import get_default_optimizer_params, maybe_add_gradient_clipping
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import UserError
from ..runtime.bottom_up import get_lr_factors
from ..runtime.precision import resolve_dtype
from ..utils.log import logger

# A small step in these moves every sampling point, so they need a lower rate.
_OFFSET_LAYERS = re.compile(r"\.fpn_deform\d|\.frm\.offset\.")

Moments = dict[str, dict[str, Tensor]]


def build_parameter_groups(
    model: nn.Module,
    base_lr: float,
    backbone_lr_factor: float = 1.0,
    offset_lr_factor: float = 0.1,
    layer_lr_decay: float = 1.0,
    **kwargs: Any,
) -> list[dict[str, Any]]:
    """Return Detectron2's parameter groups, split further by rate. The first has `base_lr`.

    Args:
        backbone_lr_factor, offset_lr_factor, layer_lr_decay: as these keys of `SOLVER`.
        kwargs: for `get_default_optimizer_params`.
    """
    factors: dict[Tensor, float] = {
        parameter: offset_lr_factor if _OFFSET_LAYERS.search(name) else 1.0
        for name, parameter in model.named_parameters()
    }
    factors |= get_lr_factors(model, backbone_lr_factor, layer_lr_decay)
    groups = [
        group | {"params": members, "lr": group["lr"] * factor}
        for group in get_default_optimizer_params(model, base_lr=base_lr, **kwargs)
        for factor in dict.fromkeys([1.0, *factors.values()])
        if (members := [parameter for parameter in group["params"] if factors[parameter] == factor])
    ]
    return sorted(groups, key=lambda group: group["lr"] != base_lr)


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Detectron2's `build_optimizer`, with `SOLVER.OPTIMIZER` and the rate factors."""
    settings = cfg.SOLVER
    groups = build_parameter_groups(
        model,
        settings.BASE_LR,
        settings.BACKBONE_LR_FACTOR,
        settings.OFFSET_LR_FACTOR,
        settings.LAYER_LR_DECAY,
        weight_decay=settings.WEIGHT_DECAY,
        weight_decay_norm=settings.WEIGHT_DECAY_NORM,
        bias_lr_factor=settings.BIAS_LR_FACTOR,
        weight_decay_bias=settings.WEIGHT_DECAY_BIAS,
    )
    device = next(model.parameters()).device
    # A fused optimizer also skips an overflowed fp16 step without asking the host.
    options: dict[str, Any] = {"fused": device.type in ("cpu", "cuda")}
    if settings.OPTIMIZER == "SGD":
        options |= {"momentum": settings.MOMENTUM, "nesterov": settings.NESTEROV}
    optimizer_class, clipping = getattr(torch.optim, settings.OPTIMIZER), settings.CLIP_GRADIENTS
    if clipping.ENABLED and clipping.CLIP_TYPE == "full_model":  # Detectron2 clips each tensor
        optimizer = optimizer_class(groups, lr=settings.BASE_LR, **options)
        optimizer.register_step_pre_hook(partial(_clip_gradients, clipping))
    else:
        optimizer_class = maybe_add_gradient_clipping(cfg, optimizer_class)
        optimizer = optimizer_class(groups, lr=settings.BASE_LR, **options)
    if options.get("momentum") and resolve_dtype(cfg.MODEL.PRECISION, device) == torch.float16:
        # If the first step is skipped, fused SGD would keep uninitialised momentum.
        for parameter in (parameter for group in groups for parameter in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _clip_gradients(clipping: CfgNode, optimizer: torch.optim.Optimizer, *_args: Any) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    nn.utils.clip_grad_norm_(parameters, clipping.CLIP_VALUE, clipping.NORM_TYPE)


def build_lr_scheduler(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
    """Detectron2's `build_lr_scheduler`, also for a run that ends in its warm-up or at a drop."""
    step_count, cfg = cfg.SOLVER.MAX_ITER, cfg.clone()
    cfg.defrost()
    cfg.SOLVER.STEPS = tuple(step for step in cfg.SOLVER.STEPS if step < step_count)
    if cfg.SOLVER.WARMUP_ITERS >= step_count:
        cfg.SOLVER.WARMUP_ITERS = step_count // 2
        logger.info(f"SOLVER.WARMUP_ITERS outlasts the run, so it is cut to {step_count // 2}.")
    try:
        return solver.build_lr_scheduler(cfg, optimizer)
    except ValueError as error:
        raise UserError(
            f"Check SOLVER.LR_SCHEDULER_NAME, SOLVER.STEPS and SOLVER.WARMUP_METHOD: {error}"
        ) from error


def export_moments(optimizer: torch.optim.Optimizer, model: nn.Module) -> Moments:
    """Return the state by parameter name, on the CPU, where a plain `torch.load` can read it."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    moments = {names[parameter]: state for parameter, state in optimizer.state.items()}
    return tree_map_only(Tensor, Tensor.cpu, moments)


def import_moments(optimizer: torch.optim.Optimizer, model: nn.Module, moments: Moments) -> None:
    """The inverse of `export_moments`. The groups keep their rates."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    order = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
    state = {index: copy.deepcopy(moments[x]) for index, x in enumerate(order) if x in moments}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
