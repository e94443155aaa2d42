# A light FCOS for small data sets.
_BASE_: [../finetune/accurate_rcnn_R_18_FPN.yaml, Base-OneStage.yaml]
MODEL:
  META_ARCHITECTURE: AccurateFCOS
  RETINANET:
    NUM_CONVS: 2
    NORM: GN
    BBOX_REG_LOSS_TYPE: giou
    NMS_THRESH_TEST: 0.6
