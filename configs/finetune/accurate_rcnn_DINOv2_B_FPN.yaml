_BASE_: Base-Timm.yaml
MODEL:
  TIMM:
    NAME: vit_base_patch14_dinov2.lvd142m
SOLVER:
  BACKBONE_LR_FACTOR: 0.1  # a short run on little data learns less at a higher rate
  LAYER_LR_DECAY: 0.8
