_BASE_: accurate_rcnn_R_50_FPN_instant_test.yaml
MODEL:
  MASK_ON: True
