# Shows in a minute that training and evaluation run. The model learns nothing useful.
_BASE_: ../COCO-Detection/accurate_rcnn_R_50_FPN_1x.yaml
INPUT:
  MIN_SIZE_TRAIN: (320,)
  MAX_SIZE_TRAIN: 544
  MIN_SIZE_TEST: 320
  MAX_SIZE_TEST: 544
DATALOADER:
  NUM_WORKERS: 2
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0025
  WARMUP_ITERS: 10
  STEPS: (30,)
  MAX_ITER: 40
