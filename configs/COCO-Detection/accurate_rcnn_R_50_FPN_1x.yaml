_BASE_: ../Base-AccurateRCNN-FPN.yaml
