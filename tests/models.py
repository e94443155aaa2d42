"""Small models and batches whose losses depend on no random sample."""

import torch
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances
from helpers import build_tiny_config, make_random_boxes

from accurate_rcnn.modeling.roi_heads.mask_head import resample_masks
from accurate_rcnn.structures.padded import GT_MASK_SIDE

# Every anchor and every RoI fits into its sample.
UNSAMPLED = {
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 4600,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 72,
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": 0.5,
}
CASCADE = {
    "MODEL.ROI_HEADS.NAME": "FRMCascadeROIHeads",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
}
ADAPTIVE_POOLING = {
    "MODEL.FRM.ENABLED": False,
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0,
    "MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO": 0,
}
# FRM and the mask head are slow to export, and do not depend on the backbone.
PLAIN_HEADS = {"MODEL.FRM.ENABLED": False, "MODEL.MASK_ON": False}
RESNET_18 = {"MODEL.RESNETS.DEPTH": 18, "MODEL.RESNETS.RES2_OUT_CHANNELS": 64}
TRUNK = {
    "MODEL.BACKBONE.NAME": "build_resnet_trunk_fpn_backbone",
    "MODEL.TIMM.NAME": "test_vit",
    "MODEL.TIMM.PRETRAINED": False,
    "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3"],
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
    "MODEL.ROI_BOX_HEAD.DIRECT_CLASSES_ON": True,
    "MODEL.ROI_HEADS.PASS_COUNT_TEST": 2,
    "INPUT.MIN_SIZE_TRAIN": (64,),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": "choice",
}


def to_overrides(settings):
    return [word for pair in settings.items() for word in pair]


def select_box_loss(name):
    return {f"MODEL.{head}.BBOX_REG_LOSS_TYPE": name for head in ("RPN", "ROI_BOX_HEAD")}


def make_config(settings=None):
    defaults = {
        "MODEL.PRECISION": "fp32",
        "MODEL.MASK_ON": True,
        "MODEL.ROI_HEADS.NUM_CLASSES": 3,
        "MODEL.RESNETS.NORM": "FrozenBN",
        "TEST.DETECTIONS_PER_IMAGE": 20,
    }
    return build_tiny_config(*to_overrides(defaults | UNSAMPLED | (settings or {})))


def make_model(settings=None):
    """With every part on, biases and offsets that are not 0, and decisive predictors."""
    torch.manual_seed(0)
    cfg = make_config(settings)
    device, cfg.MODEL.DEVICE = cfg.MODEL.DEVICE, "cpu"
    model = build_model(cfg)
    for name, value in model.state_dict().items():
        if name.endswith(("norm.weight", "running_var")):
            value.uniform_(0.4, 0.8)
        elif name.endswith(("cls_score.weight", "predictor.weight", "objectness_logits.weight")):
            value.normal_(0, 0.3)
        elif name.endswith(("bias", "running_mean")) or "offset" in name or "quality" in name:
            value.normal_(0, 0.05)
    return model.to(device)


def make_examples(counts=(3, 0), sizes=((64, 90), (50, 96))):
    """Masks fill the left two thirds of their box."""
    examples = []
    for count, size in zip(counts, sizes):
        boxes = (make_random_boxes(count, 16, 24) + torch.tensor([0, 0, 8, 8])).round()
        masks = torch.zeros(count, *size, dtype=torch.bool)
        for mask, (x1, y1, x2, y2) in zip(masks, boxes.int().tolist()):
            mask[y1:y2, x1 : (x1 + 2 * x2) // 3] = True
        instances = Instances(size, gt_boxes=Boxes(boxes), gt_masks=BitMasks(masks))
        instances.gt_classes = torch.randint(3, (count,))
        image = torch.randint(256, (3, *size), dtype=torch.uint8)
        examples.append({"image": image, "instances": instances})
    return examples


class ResampledMasks:
    def __init__(self, masks, boxes):
        self.masks, self.boxes = masks, boxes

    def __len__(self):
        return len(self.masks)

    def __getitem__(self, index):
        return ResampledMasks(self.masks[index], self.boxes[index])

    def to(self, device):
        return ResampledMasks(self.masks.to(device), self.boxes.to(device))

    def crop_and_resize(self, boxes, side):
        if side == GT_MASK_SIDE:  # for collating
            return self.masks
        return resample_masks(self.masks, self.boxes, boxes, side)


def resample_gt_masks(examples):
    """Give stock's mask loss our resampled targets, which another test compares with its own."""
    for instances in (example["instances"] for example in examples):
        boxes = instances.gt_boxes.tensor
        instances.gt_masks = ResampledMasks(
            instances.gt_masks.crop_and_resize(boxes, GT_MASK_SIDE), boxes
        )


def flatten_gradients(model, losses):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(sum(losses.values()), parameters)
    return torch.cat([gradient.flatten() for gradient in gradients])


def assert_same_padded_detections(actual, expected):
    assert expected.is_valid.sum() > 5
    assert torch.equal(actual.is_valid.cpu(), expected.is_valid.cpu())
    for name, tolerance in {"classes": 0, "scores": 1e-4, "boxes": 0.02, "masks": 2e-3}.items():
        pair = (getattr(side, name)[side.is_valid].cpu() for side in (actual, expected))
        torch.testing.assert_close(*pair, atol=tolerance, rtol=0)
