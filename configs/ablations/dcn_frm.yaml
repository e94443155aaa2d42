_BASE_: ../COCO-Detection/accurate_rcnn_R_50_FPN_1x.yaml
MODEL:
  EIOU:
    MATCH_ON: False
    NMS_ON: False
    ROI_MATCH_ON: False
  FRM:
    ENABLED: True
  FPN:
    DEFORM_ON: True
