"""The YAML file of this name as a LazyConfig, for Detectron2's tools/lazyconfig_train_net.py."""

from detectron2.config import LazyCall as L
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import MultiStepParamScheduler

from accurate_rcnn.config.files import load_stock_lazy_config
from accurate_rcnn.engine.optimizer import build_parameter_groups
from accurate_rcnn.engine.stock import register_with_detectron2
from accurate_rcnn.modeling import (
    AccurateOutputLayers,
    AccurateRCNN,
    DeformableFPN,
    EIoUMatcher,
    EIoURPN,
    FRMPooler,
    FRMROIHeads,
)

register_with_detectron2()  # for hf://

model = load_stock_lazy_config("common/models/mask_rcnn_fpn.py").model
model._target_ = AccurateRCNN
model.pixel_mean = [123.675, 116.28, 103.53]
model.pixel_std = [58.395, 57.12, 57.375]
model.input_format = "RGB"
model.backbone._target_ = DeformableFPN
model.backbone.bottom_up.stages.stride_in_1x1 = False
model.backbone.bottom_up.freeze_at = 2
model.proposal_generator.update(
    _target_=EIoURPN,
    anchor_matcher=L(EIoUMatcher)(
        thresholds=[0.3, 0.6], labels=[0, -1, 1], allow_low_quality_matches=True, power=0.5
    ),
    nms_thresh=0.8,
    nms_power=0.5,
)
model.roi_heads.update(
    _target_=FRMROIHeads,
    eiou_matcher=L(EIoUMatcher)(thresholds=[0.5], labels=[0, 1], power=0.5),
    mask_in_features=None,
    mask_pooler=None,
    mask_head=None,
)
model.roi_heads.box_pooler = L(FRMPooler)(
    output_size=7, scales=(1 / 4, 1 / 8, 1 / 16, 1 / 32), sampling_ratio=2, in_channels=256
)
model.roi_heads.box_predictor._target_ = AccurateOutputLayers

dataloader = load_stock_lazy_config("common/data/coco.py").dataloader
dataloader.train.dataset.filter_empty = False
dataloader.train.mapper.update(image_format="RGB", use_instance_mask=False)
dataloader.train.mapper.augmentations[0].short_edge_length = (800,)

optimizer = load_stock_lazy_config("common/optim.py").SGD
optimizer.params = L(build_parameter_groups)(
    base_lr="${..lr}", weight_decay="${..weight_decay}", weight_decay_norm=0.0
)

train = load_stock_lazy_config("common/train.py").train
train.update(init_checkpoint="hf://timm/resnet50.tv_in1k", max_iter=88716)

lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(MultiStepParamScheduler)(
        values=[1.0, 0.1, 0.01], milestones=[59144, 81323, train.max_iter]
    ),
    warmup_length=500 / train.max_iter,
    warmup_factor=0.001,
)
