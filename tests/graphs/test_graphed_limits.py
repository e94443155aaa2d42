"""A threshold for one call, where the model's own is fixed in a graph."""

import numpy as np
import torch
from helpers import CLASSES
from models import make_config, make_model

from accurate_rcnn import Detector
from accurate_rcnn.checkpoint import write_checkpoint


def test_only_a_lower_threshold_bypasses_the_graphs(device, tmp_path):
    settings = {"MODEL.ROI_HEADS.NUM_CLASSES": 2, "MODEL.ROI_HEADS.CLASS_NAMES": CLASSES}
    settings["TEST.DETECTIONS_PER_IMAGE"] = 12
    write_checkpoint(path := tmp_path / "model.pth", make_model(settings), make_config(settings))
    image = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    scores = Detector.load(path, device=device, overrides=["MODEL.BACKEND", "torch"])(image).scores
    thresholds = {count: float(scores[count - 1 : count + 1].mean()) for count in (9, 3, 6)}
    detector = Detector.load(path, device=device, threshold=thresholds[6])
    for count, threshold in thresholds.items():
        (result,) = detector.predict(image, threshold)
        torch.testing.assert_close(result.instances.scores, scores[:count], atol=1e-4, rtol=0)
        assert bool(detector.predictor.graphs.graphs) == (count <= 6)
