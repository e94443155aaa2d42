"""Validation during training: the loss, and the record of the best score."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules
from torch import nn

from ...data.mapper import Mapper
from ...data.records import Split
from ...modeling.meta_arch.dense import PaddedDenseDetector

LOSS_IMAGE_COUNT = 64


@dataclass
class BestScore:
    score: float = -1.0
    step: int = 0
    validations_since: int = 0
    last_validated: int = 0  # the number of steps done by then

    def update(self, score: float, step: int) -> bool:
        """Return whether the model at `step` is the best. Of equal ones, that is the latest."""
        self.validations_since = 0 if score > self.score else self.validations_since + 1
        if is_best := score >= self.score:
            self.score, self.step = score, step
        return is_best


@torch.no_grad()
def compute_validation_loss(cfg: CfgNode, model: nn.Module, split: Split) -> float:
    """Return the training loss on a fixed sample of images, with fixed random draws."""
    classes = cfg.MODEL.ROI_HEADS.CLASS_NAMES
    records: list[Any] = [
        record
        | {"annotations": [a for a in record["annotations"] if a["category_id"] < len(classes)]}
        for record in split.with_classes(classes).records
    ]
    resize = T.ResizeShortestEdge(
        cfg.INPUT.MIN_SIZE_TEST or min(cfg.INPUT.MIN_SIZE_TRAIN), cfg.INPUT.MAX_SIZE_TEST
    )
    mapper = Mapper(cfg, True, augmentations=[resize], jitter=None)
    sample = records[:: -(-len(records) // LOSS_IMAGE_COUNT)]
    norms, losses = get_bn_modules(model), []
    for norm in norms:
        norm.eval()
    # A one-stage model's running count of positives is for whole batches, and these are images.
    if isinstance(model, PaddedDenseDetector):
        model = copy.copy(model)  # shares the layers
        model.normalizer_momentum = 0.0
    try:
        # The model reports its training statistics to the innermost storage.
        with EventStorage():
            for index in range(comm.get_rank(), len(sample), comm.get_world_size()):
                torch.manual_seed(index)
                np.random.seed(index)  # for the crops of a tiled model
                losses.append(float(sum(model([mapper(sample[index])]).values())))
    except FloatingPointError:
        losses.append(float("nan"))
    finally:
        for norm in norms:
            norm.train()
    return float(np.mean([loss for rank_losses in comm.all_gather(losses) for loss in rank_losses]))
