# VOC2007 with a light model. `shared` only holds the pieces that rows are made of.
train: "{data}:train"
splits:
  choice: ["{data}:val", even]
  final: ["{data}:val", odd]
seeds: [0, 1, 2]

shared:
  - &small
    config: finetune/accurate_rcnn_R_18_FPN
    INPUT.MIN_SIZE_TRAIN: [192, 256]
    INPUT.MAX_SIZE_TRAIN: 384
    INPUT.MIN_SIZE_TEST: 224
    INPUT.MAX_SIZE_TEST: 384
  - &none
    MODEL.EIOU.MATCH_ON: False
    MODEL.EIOU.NMS_ON: False
    MODEL.EIOU.ROI_MATCH_ON: False
    MODEL.FRM.ENABLED: False
    MODEL.FPN.DEFORM_ON: False
  - &plain
    <<: [*small, *none]
    MODEL.WEIGHTS: hf://timm/resnet18.tv_in1k
    MODEL.ROI_BOX_HEAD.QUALITY_ON: False
    MODEL.ROI_HEADS.VOTE_THRESH_TEST: 0
    SOLVER.BACKBONE_LR_FACTOR: 0.2
  # Every part comes after the ResNet, so that can stay as it is.
  - &further
    <<: *plain
    from: Start
    MODEL.BACKBONE.FREEZE_AT: 5
    SOLVER.BASE_LR: 0.0002
    SOLVER.WARMUP_ITERS: 50
    SOLVER.MAX_ITER: 500
  - &eiou {MODEL.EIOU.MATCH_ON: True, MODEL.EIOU.NMS_ON: True, MODEL.EIOU.ROI_MATCH_ON: True}
  - &frm {MODEL.FRM.ENABLED: True}
  - &dcn {MODEL.FPN.DEFORM_ON: True}
  # The control: plain IoU, with its thresholds tuned as EIoU's were.
  - &retuned
    MODEL.RPN.IOU_THRESHOLDS: [0.3, 0.6]
    MODEL.RPN.NMS_THRESH: 0.8
    MODEL.ROI_HEADS.IOU_THRESHOLDS: [0.6]
  - &retinanet
    <<: *small
    config: one_stage/retinanet_R_18_FPN_finetune
    SOLVER.MAX_ITER: 3750
  - &on_boxes {<<: *further, MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT: 10}

rows:
  Start: {<<: *plain, SOLVER.MAX_ITER: 3750}
  Start with all: {<<: [*eiou, *dcn, *frm, *plain], SOLVER.MAX_ITER: 3750}
  Baseline: *further
  EIoU: {<<: [*eiou, *further]}
  FRM: {<<: [*frm, *further]}
  DCN: {<<: [*dcn, *further]}
  EIoU + FRM: {<<: [*eiou, *frm, *further]}
  DCN + FRM: {<<: [*dcn, *frm, *further]}
  All: {<<: [*eiou, *dcn, *frm, *further]}
  Retuned IoU: {<<: [*retuned, *further]}
  Recipe with retuned IoU: {<<: [*retuned, *none, *small], SOLVER.MAX_ITER: 3750}
  Recipe with all: {<<: [*eiou, *dcn, *frm, *small], SOLVER.MAX_ITER: 3750}
  RetinaNet with all: *retinanet
  # This threshold gives as many positives as EIoU's.
  RetinaNet with retuned IoU: {<<: [*none, *retinanet], MODEL.RETINANET.IOU_THRESHOLDS: [0.4, 0.51]}
  GIoU: {<<: *on_boxes, MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE: giou}
  DIoU: {<<: *on_boxes, MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE: diou}
  CIoU: {<<: *on_boxes, MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE: ciou}
  AIoU: {<<: *on_boxes, MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE: aiou}
  # The steps of these three take the same time on a CPU.
  Default recipe: {<<: *small, SOLVER.MAX_ITER: 750}
  Stock recipe:
    <<: [*small, *none]
    config: Base-AccurateRCNN-FPN
    MODEL.WEIGHTS: hf://timm/resnet18.a1_in1k
    MODEL.RESNETS.DEPTH: 18
    MODEL.RESNETS.RES2_OUT_CHANNELS: 64
    INPUT.MIN_SIZE_TRAIN_SAMPLING: range
    DATALOADER.NUM_WORKERS: 0
    SOLVER.IMS_PER_BATCH: 4
    SOLVER.BASE_LR: 0.005
    SOLVER.WARMUP_ITERS: 40
    SOLVER.STEPS: [200, 267]
    SOLVER.MAX_ITER: 300
  Narrow stock:
    <<: *plain
    MODEL.WEIGHTS: hf://timm/resnet18.a1_in1k
    SOLVER.OPTIMIZER: SGD
    SOLVER.BASE_LR: 0.005
    SOLVER.BACKBONE_LR_FACTOR: 1
    SOLVER.WEIGHT_DECAY: 0.0001
    SOLVER.WEIGHT_DECAY_BIAS: 0.0001
    SOLVER.LR_SCHEDULER_NAME: WarmupMultiStepLR
    SOLVER.STEPS: [600, 800]
    SOLVER.MAX_ITER: 900

tables:
  The paper's parts: [Baseline, EIoU, FRM, DCN, EIoU + FRM, DCN + FRM, All]
  The control: [Retuned IoU, Baseline, EIoU, All]
  Whole runs: [Start, Start with all]
  Whole runs against the control: [Recipe with retuned IoU, Recipe with all]
  One stage: [RetinaNet with retuned IoU, RetinaNet with all]
  Box losses: [Baseline, GIoU, DIoU, CIoU, AIoU]
  Recipes: [Stock recipe, Default recipe]
  Recipes at one width: [Narrow stock, Default recipe]
