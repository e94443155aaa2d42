# The finetune recipe at COCO's size. NOT YET MEASURED on COCO: it was chosen on VOC2007 with a
# ResNet-18, and its rate is scaled to this batch by the square root.
_BASE_: ../finetune/Base-Finetune.yaml
DATASETS:
  TRAIN: ("coco_2017_train",)
  TEST: ("coco_2017_val",)
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.0004
  WARMUP_ITERS: 500
  MAX_ITER: 88716
  CHECKPOINT_PERIOD: 5000
