_BASE_: [../Base-AccurateRCNN-FPN.yaml, Base-OneStage.yaml]
MODEL:
  ANCHOR_GENERATOR:
    # Three sizes an octave.
    SIZES:
      - [32, 40.3175, 50.7968]
      - [64, 80.6349, 101.5937]
      - [128, 161.2699, 203.1873]
      - [256, 322.5398, 406.3747]
      - [512, 645.0796, 812.7493]
  RETINANET:
    SMOOTH_L1_LOSS_BETA: 0.0
SOLVER:
  BASE_LR: 0.01
