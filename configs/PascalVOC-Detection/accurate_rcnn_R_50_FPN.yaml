# The paper's VOC recipe: 12 epochs of 16,551 images, 32 at a time.
_BASE_: ../Base-AccurateRCNN-FPN.yaml
MODEL:
  ROI_HEADS:
    NUM_CLASSES: 20
INPUT:
  MIN_SIZE_TRAIN: (600,)
  MAX_SIZE_TRAIN: 1000
  MIN_SIZE_TEST: 600
  MAX_SIZE_TEST: 1000
DATASETS:
  TRAIN: ("voc_2007_trainval", "voc_2012_trainval")
  TEST: ("voc_2007_test",)
SOLVER:
  IMS_PER_BATCH: 32
  STEPS: (4138, 5689)
  MAX_ITER: 6207
