"""CUDA graphs of a whole `AccurateRCNN`, so that a step or a prediction is one launch."""

from .detections import GraphedDetections
from .losses import GraphedLosses

__all__ = ["GraphedDetections", "GraphedLosses"]
