"""The base of RetinaNet and FCOS: head options, focal loss and selection of detections.

Glossary:
    N: images in the batch
    A: anchors of an image, over all levels. FCOS has one for each cell, of the cell's size.
    K: classes
    R: candidates for NMS in an image, over all levels
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import FPN, META_ARCH_REGISTRY, build_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from detectron2.modeling.meta_arch.dense_detector import DenseDetector
from fvcore.nn import sigmoid_focal_loss
from torch import Tensor, nn

from ...backends import get_backend
from ...errors import UserError, format_names
from ...layers.dense_frm import ReassignedConv
from ...ops.boxes import gather_boxes
from ...ops.geometry import AXIS_ALIGNED
from ...structures.limits import DetectionLimits
from ...structures.padded import GroundTruth, PaddedBatch, PaddedDetections, TrainingOutputs
from ..proposals.anchors import AnchorGrid
from .padded import Examples, PaddedDetector


class Targets(NamedTuple):
    """The training target of each anchor."""

    labels: Tensor  # [N, A] 1 (positive), 0 (negative) or -1 (ignored)
    gt_indices: Tensor  # [N, A] the object of each positive anchor


class Matches(NamedTuple):
    """A row for each anchor of each image."""

    anchors: Tensor  # [N * A, 4]
    gt_boxes: Tensor  # [N * A, 4], arbitrary unless the anchor is positive
    is_positive: Tensor  # [N * A]


class PaddedDenseDetector(PaddedDetector):
    """The padded stages of a `DenseDetector`. An overridden step makes it run as stock.

    Args:
        nms_power: the exponent of the centerness in the NMS's EIoU. 0 compares by IoU.
        frm_channels: width of the FRM in the last convolution of each tower. 0 adds none.
    """

    geometry = AXIS_ALIGNED
    initial_normalizer: ClassVar[float]
    normalizer_momentum = 0.9
    loss_normalizer: Tensor
    # Set by the stock class.
    head: Any
    head_in_features: list[str]
    anchor_generator: Any
    box2box_transform: Any
    num_classes: int
    focal_loss_alpha: float
    focal_loss_gamma: float
    test_score_thresh: float
    test_topk_candidates: int
    test_nms_thresh: float
    max_detections_per_image: int

    def __init__(self, *, nms_power: float = 0.0, frm_channels: int = 0, **kwargs: Any) -> None:
        head = kwargs["head"]
        for tower in (head.cls_subnet, head.bbox_subnet) if frm_channels else ():
            index = max(i for i, layer in enumerate(tower) if isinstance(layer, nn.Conv2d))
            tower[index] = ReassignedConv(tower[index], frm_channels)
        super().__init__(**kwargs)
        if self.precision == "int8":
            raise UserError("MODEL.PRECISION int8 is only for R-CNN models. Use auto.")
        self.nms_power = nms_power
        # Stock's running mean of the positives' count. As a buffer, it makes a resumed run exact.
        self.register_buffer("loss_normalizer", torch.tensor(self.initial_normalizer))

    @classmethod
    def read_dense_options(cls, cfg: CfgNode, backbone: Any) -> dict[str, Any]:
        """Return the arguments that RetinaNet and FCOS share, for `from_config`."""
        model, settings, eiou = cfg.MODEL, cfg.MODEL.RETINANET, cfg.MODEL.EIOU
        return cls.read_runtime_options(cfg) | {
            "backbone": backbone,
            "head_in_features": settings.IN_FEATURES,
            "num_classes": settings.NUM_CLASSES,
            "pixel_mean": model.PIXEL_MEAN,
            "pixel_std": model.PIXEL_STD,
            "focal_loss_alpha": settings.FOCAL_LOSS_ALPHA,
            "focal_loss_gamma": settings.FOCAL_LOSS_GAMMA,
            "test_score_thresh": settings.SCORE_THRESH_TEST,
            "test_topk_candidates": settings.TOPK_CANDIDATES_TEST,
            "test_nms_thresh": settings.NMS_THRESH_TEST + eiou.NMS_THRESH_SHIFT * eiou.NMS_ON,
            "max_detections_per_image": cfg.TEST.DETECTIONS_PER_IMAGE,
            "nms_power": eiou.CENTERNESS_POWER if eiou.NMS_ON else 0.0,
            "frm_channels": model.FRM.CHANNELS if model.FRM.ENABLED else 0,
        }

    def _assign_anchors(self, anchors: Tensor, levels: Tensor, objects: GroundTruth) -> Targets:
        """`anchors` is Tensor[A, 4], and `levels` Tensor[A], the index of each one's level."""
        raise NotImplementedError

    def _sum_losses(
        self, class_loss: Tensor, predictions: Sequence[Tensor], matches: Matches
    ) -> dict[str, Tensor]:
        """Return every loss by name, before normalisation.

        Args:
            predictions: the head's outputs after the class logits, each with N * A rows.
        """
        raise NotImplementedError

    def _compute_scores(self, logits: Tensor, *_predictions: Tensor) -> Tensor:
        """Map the head's outputs for one level to Tensor[N, anchors, K]."""
        return logits.sigmoid()

    def _run_padded_stages(
        self, batch: PaddedBatch, training: bool, proposals: Any, limits: DetectionLimits
    ) -> tuple[Any, Any]:
        if batch.canvas_sizes is not None:
            raise UserError("A one-stage head cannot ignore a margin. Set `canvas_sizes` to None.")
        levels = self._compute_pyramid(batch).get_levels(self.head_in_features)
        grid = AnchorGrid(self.anchor_generator, levels)
        # By output and then by level: class logits, box deltas and, for FCOS, centerness logits.
        predictions = [
            [x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, width).float() for x in outputs]
            for outputs, width in zip(self.head(levels), (self.num_classes, 4, 1))
        ]
        if training:
            return self._compute_dense_losses(predictions, grid, batch.get_ground_truth()), None
        return self._select_detections(predictions, grid, batch.image_sizes, limits), None

    def _compute_dense_losses(
        self, predictions: list[list[Tensor]], grid: AnchorGrid, objects: GroundTruth
    ) -> TrainingOutputs:
        logits, *regressions = (torch.cat(outputs, 1) for outputs in predictions)
        positions = grid.locate(torch.arange(grid.anchor_count, device=logits.device))
        anchors = grid.compute_boxes(positions)
        labels, gt_indices = self._assign_anchors(anchors, positions.level, objects)
        is_positive = labels == 1
        classes = torch.where(is_positive, objects.classes.gather(1, gt_indices), -1)
        expected = classes[..., None] == torch.arange(self.num_classes, device=logits.device)
        class_losses = sigmoid_focal_loss(
            logits, expected.float(), self.focal_loss_alpha, self.focal_loss_gamma
        )
        gt_boxes = gather_boxes(objects.boxes, gt_indices).flatten(0, 1)
        sums = self._sum_losses(
            (class_losses.sum(2) * (labels >= 0)).sum(),
            [outputs.flatten(0, 1) for outputs in regressions],
            Matches(anchors.repeat(len(logits), 1), gt_boxes, is_positive.flatten()),
        )
        positive_count = is_positive.sum()
        normalizer = positive_count.clamp(min=1).float()
        normalizer = normalizer.lerp(self.loss_normalizer, self.normalizer_momentum)
        if torch.is_grad_enabled():  # validation must not change the training
            self.loss_normalizer = normalizer
        return TrainingOutputs(
            {name: loss / normalizer for name, loss in sums.items()},
            {"num_pos_anchors": positive_count / len(logits)},
        )

    def _select_detections(
        self,
        predictions: list[list[Tensor]],
        grid: AnchorGrid,
        image_sizes: Tensor,
        limits: DetectionLimits,
    ) -> PaddedDetections:
        """As stock: each level's best pairs of an anchor and a class, then NMS by class."""
        limit, class_count = limits.get_candidate_count(self.test_topk_candidates), self.num_classes
        levels = (self._compute_scores(*outputs).flatten(1) for outputs in zip(*predictions))
        best = [F.pad(scores, (0, limit), value=-math.inf).topk(limit) for scores in levels]
        scores, indices = (torch.stack(field, 1) for field in zip(*best))
        anchor_indices = indices // class_count + grid.starts[:, None]
        anchor_indices = torch.where(scores >= 0, anchor_indices, 0).flatten(1)
        scores, classes = scores.flatten(1), (indices % class_count).flatten(1)
        deltas = gather_boxes(torch.cat(predictions[1], 1), anchor_indices)
        anchors = grid.compute_boxes(grid.locate(anchor_indices))
        boxes = self.geometry.decode(deltas, anchors, self.box2box_transform)
        threshold = limits.get_score_threshold(self.test_score_thresh)
        is_candidate = (scores > threshold) & boxes.sum(2).isfinite()
        boxes = torch.where(is_candidate[..., None], boxes, 0.0)
        kept, is_valid = get_backend(boxes.device).select_by_nms(
            _separate_classes(boxes, classes, class_count)[:, None],
            torch.where(is_candidate, scores, -math.inf)[:, None],
            self.test_nms_thresh,
            self.nms_power,
            limits.detection_count or self.max_detections_per_image,
        )
        return PaddedDetections(
            self.geometry.clip(gather_boxes(boxes, kept), image_sizes) * is_valid[..., None],
            torch.where(is_valid, scores.gather(1, kept), 0.0),
            classes.gather(1, kept),
            is_valid,
        )

    def _run_stock_stages(self, examples: Examples, training: bool) -> Any:
        images = self.preprocess_image(examples)
        features = self.backbone(images.tensor)
        levels = [features[name] for name in self.head_in_features]
        predictions = [[x.float() for x in outputs] for outputs in self.head(levels)]
        model: Any = self
        if not training:
            return model.forward_inference(images, levels, predictions)
        gt_instances = [example["instances"].to(self.device) for example in examples]
        losses = model.forward_training(images, levels, predictions, gt_instances)
        return TrainingOutputs(losses, {})


def _separate_classes(boxes: Tensor, classes: Tensor, class_count: int) -> Tensor:
    """Translate Tensor[N, R, 4] `boxes` so that no two of different Tensor[N, R] `classes` overlap.

    The classes form a square grid. In one row, many of them would exhaust fp32's precision.
    """
    side = math.isqrt(class_count - 1) + 1
    coordinates = boxes.flatten(1)
    span = coordinates.amax(1) - coordinates.amin(1) + 1
    cells = torch.stack([classes % side, classes // side] * 2, 2)
    return boxes + cells * span[:, None, None]


def is_one_stage(cfg: CfgNode) -> bool:
    """Return whether `MODEL.META_ARCHITECTURE` names a `DenseDetector`, stock's or another."""
    name = cfg.MODEL.META_ARCHITECTURE
    model_class = META_ARCH_REGISTRY.get(name) if name in META_ARCH_REGISTRY else None
    return isinstance(model_class, type) and issubclass(model_class, DenseDetector)


def build_dense_backbone(cfg: CfgNode, extends_pyramid: bool) -> Any:
    """Return the backbone, with convolutions for P6 and P7 if the head needs them of an FPN.

    Args:
        extends_pyramid: compute them from P5, as FCOS does, and not from the bottom-up network.
    """
    backbone, names = build_backbone(cfg), cfg.MODEL.RETINANET.IN_FEATURES
    if "p7" in names and isinstance(backbone, FPN) and type(backbone.top_block) is LastLevelMaxPool:
        owner = backbone if extends_pyramid else backbone.bottom_up
        source = "p5" if extends_pyramid else backbone.in_features[-1]
        channels = backbone.output_shape()["p5"].channels
        backbone.top_block = LastLevelP6P7(owner.output_shape()[source].channels, channels, source)
        backbone._out_features.append("p7")
        backbone._out_feature_strides["p7"], backbone._out_feature_channels["p7"] = 128, channels
    if not set(names) <= (levels := backbone.output_shape().keys()):
        raise UserError(
            f"MODEL.RETINANET.IN_FEATURES is {names}, and the backbone has {format_names(levels)}."
        )
    return backbone


def read_head_options(cfg: CfgNode, backbone: Any) -> dict[str, Any]:
    """Return the arguments that `RetinaNetHead` and `FCOSHead` share."""
    settings = cfg.MODEL.RETINANET
    if settings.NUM_CONVS < 1:
        raise UserError(
            f"MODEL.RETINANET.NUM_CONVS is {settings.NUM_CONVS}; it must be at least 1."
        )
    shapes = [backbone.output_shape()[name] for name in settings.IN_FEATURES]
    return {
        "input_shape": shapes,
        "num_classes": settings.NUM_CLASSES,
        "conv_dims": [shapes[0].channels] * settings.NUM_CONVS,
        "prior_prob": settings.PRIOR_PROB,
        # Detectron2 0.6's head tries its norm on one channel, which 32 groups cannot divide.
        "norm": _build_group_norm if settings.NORM == "GN" else settings.NORM,
    }


def _build_group_norm(channels: int) -> nn.GroupNorm:
    """32 groups as in stock, or fewer: a group of one channel fails on a level of one cell."""
    return nn.GroupNorm(min(math.gcd(32, channels), max(channels // 2, 1)), channels)
