# A recipe for small data sets; docs/results.md gives the reasons.
# `accurate-rcnn train` fits the schedule to the data.
_BASE_: ../Base-AccurateRCNN-FPN.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50.a1_in1k
  EIOU:
    MATCH_ON: False  # on its own it gained nothing
  FPN:
    DEFORM_ON: False  # it costs time and gained nothing
  ROI_HEADS:
    VOTE_THRESH_TEST: 0.6
  ROI_BOX_HEAD:
    QUALITY_ON: True
INPUT:
  MIN_SIZE_TRAIN: (640, 800)
  MIN_SIZE_TRAIN_SAMPLING: range
DATASETS:
  TRAIN: ()
  TEST: ()
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 4
  BASE_LR: 0.0002
  BACKBONE_LR_FACTOR: 0.6
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_BIAS: 0.0
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 100
  STEPS: ()
  MAX_ITER: 3000
  CHECKPOINT_PERIOD: 500
  KEEP_CHECKPOINTS: 1
SEED: 0
