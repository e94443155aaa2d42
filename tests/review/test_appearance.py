import numpy as np
import torch
from scipy.special import softmax
from scipy.stats import multivariate_normal

from accurate_rcnn.review.appearance import CropEncoder
from accurate_rcnn.review.discriminant import Discriminant


def test_the_discriminant_gives_the_posterior_of_gaussians_from_the_other_folds():
    generator = np.random.default_rng(0)
    targets, image_indices = generator.integers(3, size=3000), generator.integers(50, size=3000)
    features = (generator.normal(size=(3000, 4)) + targets[:, None]) @ generator.normal(size=(4, 4))
    is_scored = image_indices % 5 == 2
    groups = [features[~is_scored & (targets == target)] for target in range(3)]
    covariance = np.cov(np.vstack([x - x.mean(0) for x in groups]).T) + np.diag(
        0.3 * features.var(0)
    )
    densities = np.stack(
        [
            len(x) * multivariate_normal(x.mean(0), covariance).pdf(features[is_scored])
            for x in groups
        ],
        1,
    )
    targets[is_scored] = 0  # a fold's own targets have no effect on it
    logits = Discriminant(features, targets, image_indices, 3).compute_logits(
        features, image_indices
    )
    expected = densities / densities.sum(1, keepdims=True)
    np.testing.assert_allclose(softmax(logits[is_scored], 1), expected, atol=2e-3)


def test_an_encoding_depends_only_on_the_pixels_around_its_box(tiny_encoder):
    encode = CropEncoder(torch.device("cpu"))
    pixels = np.random.default_rng(0).integers(0, 256, (100, 200, 3), np.uint8)
    pixels[40:80, 140:180] = pixels[10:50, 10:50]
    boxes = np.array([[15, 15, 45, 45], [145, 45, 175, 75], [5, 5, 5, 5], [-9, 90, 1e6, 1e6]])
    encodings = encode(pixels, boxes)
    assert encodings.shape == (4, 4, 24) and np.isfinite(encodings).all()
    np.testing.assert_allclose(encodings[0], encodings[1], atol=1e-2)
    assert not np.allclose(encodings[0], encodings[3], atol=0.1)
    assert encode(pixels, boxes[:0]).shape == (0, 4, 24)
