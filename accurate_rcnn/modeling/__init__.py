"""The method's modules as Detectron2 components. Importing this package registers them."""

from .backbone.fpn import DeformableFPN, build_deformable_fpn, build_resnet_deformable_fpn_backbone
from .backbone.frozen_vit import build_resnet_trunk_fpn_backbone
from .backbone.timm_backbone import build_timm_fpn_backbone
from .matcher import EIoUMatcher
from .meta_arch.fcos import AccurateFCOS
from .meta_arch.padded import PaddedDetector
from .meta_arch.rcnn import AccurateRCNN
from .meta_arch.retinanet import AccurateRetinaNet
from .proposals.rpn import EIoURPN
from .roi_heads.fast_rcnn import AccurateOutputLayers
from .roi_heads.heads import FRMCascadeROIHeads, FRMROIHeads
from .roi_heads.poolers import FRMPooler

__all__ = [
    "AccurateFCOS",
    "AccurateOutputLayers",
    "AccurateRCNN",
    "AccurateRetinaNet",
    "DeformableFPN",
    "EIoUMatcher",
    "EIoURPN",
    "FRMCascadeROIHeads",
    "FRMPooler",
    "FRMROIHeads",
    "PaddedDetector",
    "build_deformable_fpn",
    "build_resnet_deformable_fpn_backbone",
    "build_resnet_trunk_fpn_backbone",
    "build_timm_fpn_backbone",
]
