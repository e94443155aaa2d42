_BASE_: accurate_rcnn_R_50_FPN_1x.yaml
MODEL:
  WEIGHTS: hf://timm/resnet101.tv_in1k
  RESNETS:
    DEPTH: 101
