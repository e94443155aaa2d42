"""The method's operators, in pure torch."""

from ..ops.eiou import eiou, pairwise_eiou
from ..ops.losses import aiou_loss, iou_loss
from ..ops.nms import eiou_nms
from .deform_conv import UpsampleDeformConv, upsample_deform_conv
from .frm import FeatureReassignment

__all__ = [
    "FeatureReassignment",
    "UpsampleDeformConv",
    "aiou_loss",
    "eiou",
    "eiou_nms",
    "iou_loss",
    "pairwise_eiou",
    "upsample_deform_conv",
]
