"""The method's modules as Detectron2 components. Importing this package registers them."""

from .fast_rcnn import AccurateOutputLayers
from .fcos import AccurateFCOS
from .fpn import DeformableFPN, build_deformable_fpn, build_resnet_deformable_fpn_backbone
from .matcher import EIoUMatcher
from .padded import PaddedDetector
from .poolers import FRMPooler
from .rcnn import AccurateRCNN
from .retinanet import AccurateRetinaNet
from .roi_heads import FRMCascadeROIHeads, FRMROIHeads
from .rpn import EIoURPN
from .timm_backbone import build_timm_fpn_backbone
from .trunk import build_resnet_trunk_fpn_backbone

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
