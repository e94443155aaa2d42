# The finetune recipe on a model from timm, which supplies the weights and the preprocessing.
_BASE_: Base-Finetune.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE:
    NAME: build_timm_fpn_backbone
    FREEZE_AT: 0
  TIMM:
    NAME: convnext_tiny.fb_in22k
    DROP_PATH_RATE: 0.1
SOLVER:
  CLIP_GRADIENTS:
    ENABLED: True
    CLIP_TYPE: full_model
    CLIP_VALUE: 1.0
