"""A cross-validated perceptron, which scores each image's samples without training on them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FOLD_COUNT = 5
_HIDDEN_SIZE = 32
_STEP_COUNT, _BATCH_SIZE = 400, 512
_LEARNING_RATE, _WEIGHT_DECAY = 0.02, 0.1


@torch.enable_grad()
def estimate_log_odds(
    features: np.ndarray, targets: np.ndarray, image_indices: np.ndarray, target_count: int
) -> np.ndarray:
    """Cross-validate a perceptron with one hidden layer. The result is deterministic.

    Args:
        features: [N, F]
        targets: [N], from 0 to `target_count - 1`.
        image_indices: [N], which determine the folds.

    Returns:
        [samples with target 0, target_count - 1]: the log odds of each other target against 0,
        or -inf for a target without samples.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = torch.from_numpy((features - features.mean(0)) / (features.std(0) + 1e-3)).float()
    expected, folds = torch.from_numpy(targets), torch.from_numpy(image_indices % FOLD_COUNT)
    # One perceptron for each fold, trained as a batch.
    shapes = (inputs.shape[1], _HIDDEN_SIZE), (_HIDDEN_SIZE, target_count)
    weights = [torch.randn(FOLD_COUNT, *x, generator=generator) / x[0] ** 0.5 for x in shapes]
    biases = [torch.zeros(FOLD_COUNT, 1, shape[1]) for shape in shapes]

    def compute_logits(batch: Tensor) -> Tensor:
        return F.silu(batch @ weights[0] + biases[0]) @ weights[1] + biases[1]

    parameters = [parameter.requires_grad_() for parameter in weights + biases]
    optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEP_COUNT)
    for batch in torch.randint(len(inputs), (_STEP_COUNT, _BATCH_SIZE), generator=generator):
        is_held_out = folds[batch] == torch.arange(FOLD_COUNT)[:, None]
        fold_targets = torch.where(is_held_out, -1, expected[batch])
        logits = compute_logits(inputs[batch]).transpose(1, 2)
        optimizer.zero_grad()
        F.cross_entropy(logits, fold_targets, ignore_index=-1, reduction="sum").backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        observed = torch.nonzero(expected == 0)[:, 0].split(2**16)
        logits = torch.cat([compute_logits(inputs[x])[folds[x], range(len(x))] for x in observed])
    log_odds = (logits[:, 1:] - logits[:, :1]).double().numpy()
    return np.where(np.bincount(targets, minlength=target_count)[1:] > 0, log_odds, -np.inf)
