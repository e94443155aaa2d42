# Not measured on COCO. The rate is the finetune config's, scaled to the batch by the square root.
_BASE_: ../finetune/accurate_rcnn_DINOv2_B_FPN.yaml
DATASETS:
  TRAIN: ("coco_2017_train",)
  TEST: ("coco_2017_val",)
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.0004
  BACKBONE_LR_FACTOR: 0.5
  WARMUP_ITERS: 500
  MAX_ITER: 88716
  CHECKPOINT_PERIOD: 5000
