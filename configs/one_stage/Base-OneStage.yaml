# What turns a recipe into a one-stage model with the paper's parts. It follows that recipe in _BASE_.
MODEL:
  META_ARCHITECTURE: AccurateRetinaNet
  BACKBONE:
    NAME: build_resnet_deformable_fpn_backbone
  RESNETS:
    OUT_FEATURES: [res3, res4, res5]
  FPN:
    IN_FEATURES: [res3, res4, res5]
    DEFORM_ON: True
  FRM:
    ENABLED: True
  EIOU:
    MATCH_ON: True
    NMS_ON: False  # the only NMS is the final one, which the paper leaves at IoU
    ROI_MATCH_ON: False
    NMS_THRESH_SHIFT: -0.1
  ROI_HEADS:
    VOTE_THRESH_TEST: 0.0
  ROI_BOX_HEAD:
    QUALITY_ON: False
