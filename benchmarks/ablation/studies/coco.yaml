# The paper's table at full scale, with COCO under DETECTRON2_DATASETS. It has never been run.
train: coco_2017_train
splits:
  choice: [coco_2017_val, even]
  final: [coco_2017_val, odd]
seeds: [0]

rows:
  Baseline: {config: ablations/baseline}
  EIoU: {config: ablations/eiou}
  FRM: {config: ablations/frm}
  DCN: {config: ablations/dcn}
  EIoU + FRM: {config: ablations/eiou_frm}
  DCN + FRM: {config: ablations/dcn_frm}
  All: {config: ablations/all}
  Default recipe: {config: COCO-Detection/accurate_rcnn_R_50_FPN_adamw_1x}
  Retuned IoU:
    config: ablations/baseline
    MODEL.RPN.IOU_THRESHOLDS: [0.3, 0.6]
    MODEL.RPN.NMS_THRESH: 0.8
    MODEL.ROI_HEADS.IOU_THRESHOLDS: [0.6]
  RetinaNet with all: {config: one_stage/retinanet_R_50_FPN_1x}
  RetinaNet with retuned IoU:
    config: one_stage/retinanet_R_50_FPN_1x
    MODEL.EIOU.MATCH_ON: False
    MODEL.FPN.DEFORM_ON: False
    MODEL.FRM.ENABLED: False
    MODEL.RETINANET.IOU_THRESHOLDS: [0.4, 0.51]
  ConvNeXt-T: {config: COCO-Detection/accurate_rcnn_ConvNeXt_T_FPN_1x}
  DINOv2-S: {config: COCO-Detection/accurate_rcnn_DINOv2_S_FPN_1x}

tables:
  The paper's parts: [Baseline, EIoU, FRM, DCN, EIoU + FRM, DCN + FRM, All]
  The control: [Retuned IoU, All]
  One stage: [RetinaNet with retuned IoU, RetinaNet with all]
  Recipes: [Baseline, Default recipe, ConvNeXt-T, DINOv2-S]
