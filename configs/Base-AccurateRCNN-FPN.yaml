# The full model with the paper's COCO recipe: 12 epochs, x0.1 after the 8th and the 11th.
VERSION: 2
MODEL:
  META_ARCHITECTURE: AccurateRCNN
  # The paper used torchvision's ResNets. The mean, the deviation, STRIDE_IN_1X1 and
  # INPUT.FORMAT belong to those weights.
  WEIGHTS: hf://timm/resnet50.tv_in1k
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS:
    STRIDE_IN_1X1: False
    OUT_FEATURES: [res2, res3, res4, res5]
  BACKBONE:
    NAME: build_resnet_deformable_fpn_backbone
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
    DEFORM_ON: True
  EIOU:
    MATCH_ON: True
    NMS_ON: True
    ROI_MATCH_ON: True
    CENTERNESS_POWER: 0.5
    MATCH_THRESH_SHIFT: -0.1
    NMS_THRESH_SHIFT: 0.1
  FRM:
    ENABLED: True
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
  PROPOSAL_GENERATOR:
    NAME: EIoURPN
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS:
    NAME: FRMROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
    POOLER_SAMPLING_RATIO: 2
  ROI_MASK_HEAD:
    NUM_CONV: 4
    POOLER_SAMPLING_RATIO: 2
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: (800,)
DATASETS:
  TRAIN: ("coco_2017_train",)
  TEST: ("coco_2017_val",)
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.02
  WARMUP_ITERS: 500
  STEPS: (59144, 81323)
  MAX_ITER: 88716
