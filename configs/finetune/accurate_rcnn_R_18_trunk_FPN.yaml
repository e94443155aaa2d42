# The default on a CPU: a frozen DINOv2 beside half a ResNet-18. docs/results.md gives the reasons.
_BASE_: accurate_rcnn_R_18_FPN.yaml
MODEL:
  BACKBONE:
    NAME: build_resnet_trunk_fpn_backbone
  TIMM:
    NAME: vit_small_patch14_dinov2.lvd142m
  RESNETS:
    OUT_FEATURES: [res3]
  # Without P2 and FRM, a step takes little more than half the time.
  FPN:
    IN_FEATURES: [res3, res4, res5]
    NORM: GN  # which allows the higher rate
  FRM:
    ENABLED: False
  ANCHOR_GENERATOR:
    SIZES: [[24, 36], [54, 80], [120, 180], [270, 400]]
  RPN:
    IN_FEATURES: [p3, p4, p5, p6]
  ROI_HEADS:
    IN_FEATURES: [p3, p4, p5]
    JITTERED_GT_COUNT: 32
    PASS_COUNT_TEST: 2
  ROI_BOX_HEAD:
    CLS_AGNOSTIC_BBOX_REG: True
    DIRECT_CLASSES_ON: True
INPUT:
  MIN_SIZE_TRAIN: (320,)
  MIN_SIZE_TRAIN_SAMPLING: choice
  SCALE_JITTER: (0.75, 1.33)
  COLOR_JITTER: 0.2
  VARIANT_COUNT: 4  # so that the ViT's features can be cached
SOLVER:
  BASE_LR: 0.001
  BACKBONE_LR_FACTOR: 0.3
  EMA_DECAY: 0.998
