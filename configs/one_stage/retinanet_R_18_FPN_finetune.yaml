# A light RetinaNet for small data sets.
_BASE_: [../finetune/accurate_rcnn_R_18_FPN.yaml, Base-OneStage.yaml]
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[24, 30, 38], [48, 60, 76], [96, 121, 152], [192, 242, 305], [384, 484, 610]]
  RETINANET:
    NUM_CONVS: 2
    NORM: GN
    BBOX_REG_LOSS_TYPE: giou
