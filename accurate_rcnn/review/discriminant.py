"""Linear discriminant analysis, in which an image is scored by a fit to the other folds' images."""

import numpy as np

from .classifier import FOLD_COUNT

_SHRINKAGE = 0.3  # of the covariance, as a multiple of each feature's variance
_CHUNK_SIZE = 2**14


class Discriminant:
    """Classes are Gaussians with one covariance. A few wrong targets hardly move their means.

    Args:
        features: [N, F]
        targets: [N], from 0 to `target_count - 1`.
        image_indices: [N], which determine the folds.
    """

    def __init__(
        self,
        features: np.ndarray,
        targets: np.ndarray,
        image_indices: np.ndarray,
        target_count: int,
    ) -> None:
        self.centre, width = features.mean(0, dtype=np.float64), features.shape[1]
        counts = np.zeros((FOLD_COUNT, target_count, 1))
        sums, products = (np.zeros((FOLD_COUNT, x, width)) for x in (target_count, width))
        for fold, indices in _split_by_fold(image_indices):
            rows = features[indices] - self.centre
            np.add.at(counts[fold], targets[indices], 1)
            np.add.at(sums[fold], targets[indices], rows)
            products[fold] += rows.T @ rows
        variances = products.sum(0).diagonal() / len(features) + 1e-6
        # Each fold gets the statistics of all others. A target has one more sample, at the centre.
        counts, sums, products = (x.sum(0) - x for x in (counts, sums, products))
        counts += 1
        means = sums / counts
        covariances = (products - sums.mT @ means) / counts.sum(1, keepdims=True)
        self.weights = np.linalg.solve(covariances + np.diag(_SHRINKAGE * variances), means.mT)
        self.biases = np.log(counts[..., 0]) - (means.mT * self.weights).sum(1) / 2

    def compute_logits(self, features: np.ndarray, image_indices: np.ndarray) -> np.ndarray:
        """Return [N, target_count] for [N, F] `features` of the images [N] `image_indices`."""
        logits = np.empty((len(features), self.biases.shape[1]), np.float32)
        for fold, indices in _split_by_fold(image_indices):
            rows = features[indices] - self.centre
            logits[indices] = rows @ self.weights[fold] + self.biases[fold]
        return logits


def _split_by_fold(image_indices: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each fold with its samples' indices, in chunks that limit the memory for fp64."""
    return [
        (fold, chunk)
        for fold in range(FOLD_COUNT)
        for indices in [np.flatnonzero(image_indices % FOLD_COUNT == fold)]
        for chunk in np.array_split(indices, len(indices) // _CHUNK_SIZE + 1)
    ]
