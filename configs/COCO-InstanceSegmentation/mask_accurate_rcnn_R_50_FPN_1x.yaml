_BASE_: ../Base-AccurateRCNN-FPN.yaml
MODEL:
  MASK_ON: True
