_BASE_: Base-Timm.yaml
MODEL:
  TIMM:
    NAME: convnext_tiny.fb_in22k
SOLVER:
  BACKBONE_LR_FACTOR: 0.4
  LAYER_LR_DECAY: 1.0
