_BASE_: ../COCO-Detection/accurate_rcnn_R_50_FPN_1x.yaml
MODEL:
  EIOU:
    MATCH_ON: True
    NMS_ON: True
    ROI_MATCH_ON: True
  FRM:
    ENABLED: True
  FPN:
    DEFORM_ON: True
