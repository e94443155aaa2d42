# Warm start from Detectron2's Mask R-CNN trained on COCO, with the preprocessing that it needs.
# Its mask head is left out when the data has no masks.
_BASE_: Base-Finetune.yaml
MODEL:
  WEIGHTS: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x/137849600/model_final_f10217.pkl
  PIXEL_MEAN: [103.53, 116.28, 123.675]
  PIXEL_STD: [1.0, 1.0, 1.0]
  RESNETS:
    STRIDE_IN_1X1: True
INPUT:
  FORMAT: BGR
SOLVER:
  BASE_LR: 0.0001
  BACKBONE_LR_FACTOR: 0.2
