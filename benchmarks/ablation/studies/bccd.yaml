# BCCD, from ImageNet weights. Nothing is chosen here: it checks what was chosen on VOC.
train: "{data}:train"
splits:
  choice: ["{data}:val", all]
  final: ["{data}:test", all]
seeds: [0, 1, 2]

rows:
  Baseline: &baseline
    config: finetune/accurate_rcnn_R_18_FPN
    INPUT.MIN_SIZE_TRAIN: [192, 256]
    INPUT.MIN_SIZE_TEST: 224
    SOLVER.WARMUP_ITERS: 25
    SOLVER.MAX_ITER: 250
    MODEL.EIOU.MATCH_ON: False
    MODEL.EIOU.NMS_ON: False
    MODEL.EIOU.ROI_MATCH_ON: False
    MODEL.FRM.ENABLED: False
    MODEL.FPN.DEFORM_ON: False
  All:
    <<: *baseline
    MODEL.EIOU.MATCH_ON: True
    MODEL.EIOU.NMS_ON: True
    MODEL.EIOU.ROI_MATCH_ON: True
    MODEL.FRM.ENABLED: True
    MODEL.FPN.DEFORM_ON: True

tables:
  The paper's parts on BCCD: [Baseline, All]
