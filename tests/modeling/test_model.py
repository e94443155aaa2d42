import pickle
from itertools import combinations

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from helpers import DEVICES, ROOT, build_tiny_config, compute_relative_error, make_random_boxes
from models import UNSAMPLED, resample_gt_masks, to_overrides

from accurate_rcnn import Detector, UserError, model_zoo
from accurate_rcnn.checkpoint import load_weights, read_checkpoint
from accurate_rcnn.config import validate_config
from accurate_rcnn.engine.optimizer import build_optimizer
from accurate_rcnn.modeling import FRMPooler

FP32_MASK_MODEL = [
    "MODEL.PRECISION",
    "fp32",
    "MODEL.MASK_ON",
    True,
    "MODEL.ROI_HEADS.NUM_CLASSES",
    3,
    "MODEL.RESNETS.NORM",
    "FrozenBN",
]
STOCK_HEAD = ["MODEL.ROI_BOX_HEAD.QUALITY_ON", False, "MODEL.ROI_HEADS.VOTE_THRESH_TEST", 0]
SWITCHES = [
    "MODEL.EIOU.MATCH_ON",
    "MODEL.EIOU.ROI_MATCH_ON",
    "MODEL.EIOU.NMS_ON",
    "MODEL.FPN.DEFORM_ON",
    "MODEL.FRM.ENABLED",
]
ALL_OFF = [token for switch in SWITCHES for token in (switch, False)] + STOCK_HEAD
CASCADE = [
    "MODEL.ROI_HEADS.NAME",
    "CascadeROIHeads",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG",
    True,
]
RESNET_18 = ["MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.RES2_OUT_CHANNELS", 64]
ROI_LOSSES = {"loss_cls", "loss_box_reg", "loss_mask"}
BOX_LOSS_TYPES = ["smooth_l1", "iou", "diou", "aiou"]


def build_stock_config(cfg):
    stock = cfg.clone()
    stock.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"
    stock.MODEL.BACKBONE.NAME = "build_resnet_fpn_backbone"
    stock.MODEL.PROPOSAL_GENERATOR.NAME = "RPN"
    stock.MODEL.ROI_HEADS.NAME = (
        "CascadeROIHeads" if "Cascade" in cfg.MODEL.ROI_HEADS.NAME else "StandardROIHeads"
    )
    return stock


def build_stock_model(cfg, path):
    """Return a stock model with random norms and large predictor weights, saved as a zoo file."""
    model = build_model(build_stock_config(cfg))
    for name, value in model.state_dict().items():
        if ".norm." in name:
            value.uniform_(0.4, 0.8) if name.endswith(("weight", "var")) else value.normal_(0, 0.1)
        elif name.endswith(("cls_score.weight", "predictor.weight", "objectness_logits.weight")):
            value.normal_(0, 0.3)
    arrays = {name: value.cpu().numpy() for name, value in model.state_dict().items()}
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "a test"}, protocol=2))
    return model


def make_random_examples(counts=(3, 0)):
    examples = []
    for count, size in zip(counts, [(70, 100), (90, 64)]):
        instances = Instances(
            size, gt_boxes=Boxes(make_random_boxes(count, 30, 30) + torch.tensor([0, 0, 4, 4]))
        )
        instances.gt_classes, instances.gt_masks = (
            torch.randint(3, (count,)),
            BitMasks(torch.rand(count, *size) > 0.5),
        )
        examples.append(
            {"image": torch.randint(256, (3, *size), dtype=torch.uint8), "instances": instances}
        )
    return examples


def assert_same_detections(actual, expected):
    assert len(actual) == len(expected) > 5
    assert torch.equal(actual.pred_classes, expected.pred_classes)
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        actual.pred_boxes.tensor, expected.pred_boxes.tensor, atol=0.01, rtol=0
    )
    assert (
        (actual.pred_masks != expected.pred_masks).float().mean()
        < 1e-4
        < expected.pred_masks.float().mean()
    )


@pytest.mark.parametrize(
    "variant", [[], CASCADE, RESNET_18, ["MODEL.FPN.NORM", "", "MODEL.FPN.FUSE_TYPE", "avg"]]
)
def test_a_stock_checkpoint_gives_stock_detections_at_step_zero(tmp_path, variant):
    cfg = build_tiny_config(*FP32_MASK_MODEL, *STOCK_HEAD, "MODEL.EIOU.NMS_ON", False, *variant)
    stock, model, examples = (
        build_stock_model(cfg, tmp_path / "stock.pkl"),
        build_model(cfg),
        make_random_examples(),
    )
    load_weights(model, read_checkpoint(tmp_path / "stock.pkl"), warm_start=True)
    with torch.no_grad():
        for actual, expected in zip(model.eval()(examples), stock.eval()(examples)):
            assert_same_detections(actual["instances"], expected["instances"])


def test_detector_runs_a_stock_config_with_the_stock_results(tmp_path):
    from detectron2.engine import DefaultPredictor

    adaptive = [
        "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO",
        0,
        "MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO",
        0,
    ]
    cfg = build_stock_config(
        build_tiny_config(
            *FP32_MASK_MODEL,
            *ALL_OFF,
            *adaptive,
            "INPUT.FORMAT",
            "BGR",
            "MODEL.WEIGHTS",
            tmp_path / "stock.pkl",
        )
    )
    build_stock_model(cfg, tmp_path / "stock.pkl")
    image = torch.randint(256, (90, 130, 3), dtype=torch.uint8).numpy()
    detector = Detector.load(cfg.MODEL.WEIGHTS, config=cfg, device="cpu", precision="fp32")
    assert isinstance(detector.model.roi_heads.box_pooler, FRMPooler)
    assert_same_detections(detector(image), DefaultPredictor(cfg)(image)["instances"])
    with pytest.raises(UserError, match="needs its config"):
        Detector.load(cfg.MODEL.WEIGHTS)


def run_forward_backward(model, examples):
    torch.manual_seed(1)
    with EventStorage():
        losses = model.train()(examples)
    sum(losses.values()).backward()
    return losses


@pytest.mark.parametrize(
    "variant",
    [[], ["MODEL.RPN.CONV_DIMS", [8, 8]], ["MODEL.RPN.BOUNDARY_THRESH", 0], CASCADE]
    + [
        ["MODEL.RPN.BBOX_REG_LOSS_TYPE", name, "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE", name]
        for name in ("giou", "diou", "ciou")
    ],
)
def test_with_every_switch_off_losses_and_gradients_are_stock(tmp_path, variant):
    cfg = build_tiny_config(*FP32_MASK_MODEL, *ALL_OFF, *to_overrides(UNSAMPLED), *variant)
    stock, model, examples = (
        build_stock_model(cfg, tmp_path / "stock.pkl"),
        build_model(cfg),
        make_random_examples(),
    )
    resample_gt_masks(examples)
    model.load_state_dict(stock.state_dict())
    torch.testing.assert_close(
        run_forward_backward(model, examples),
        run_forward_backward(stock, examples),
        atol=0,
        rtol=1e-4,
    )
    gradients = [{name: p.grad for name, p in side.named_parameters()} for side in (model, stock)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    # The RPN's box loss and many gradients are smaller than any usable absolute tolerance.
    actual, expected = gradients
    errors = {
        name: compute_relative_error(actual[name], gradient)
        for name, gradient in expected.items()
        if gradient.any()
    }
    assert "proposal_generator.rpn_head.anchor_deltas.weight" in errors
    assert {name: error for name, error in errors.items() if not error < 1e-3} == {}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_new_parameter_is_updated(tmp_path, device, precision):
    solver_overrides = ["SOLVER.WEIGHT_DECAY", 0, "SOLVER.BASE_LR", 1e-4]
    cfg = build_tiny_config(
        *FP32_MASK_MODEL,
        *solver_overrides,
        "MODEL.PRECISION",
        precision,
        "MODEL.DEVICE",
        device,
        "MODEL.FRM.CHANNELS",
        16,
    )
    stock, model = build_stock_model(cfg, tmp_path / "stock.pkl"), build_model(cfg)
    load_weights(model, read_checkpoint(tmp_path / "stock.pkl"), warm_start=True)
    initial_parameters = {
        name: p.clone() for name, p in model.named_parameters() if name not in stock.state_dict()
    }
    optimizer = build_optimizer(cfg, model)
    for _ in range(3):
        optimizer.zero_grad()
        run_forward_backward(model, make_random_examples())
        optimizer.step()
    assert len(initial_parameters) == 3 * 3 + 2 * 14 + 2
    assert [
        name
        for name, initial in initial_parameters.items()
        if torch.equal(initial, model.get_parameter(name))
    ] == []


@pytest.mark.parametrize(
    ("key", "values", "affected_losses"),
    [
        ("MODEL.EIOU.MATCH_ON", [False, True], {"loss_rpn_cls", "loss_rpn_loc"}),
        ("MODEL.EIOU.ROI_MATCH_ON", [False, True], ROI_LOSSES),
        ("MODEL.EIOU.NMS_ON", [False, True], ROI_LOSSES),
        ("MODEL.RPN.BBOX_REG_LOSS_TYPE", BOX_LOSS_TYPES, {"loss_rpn_loc"}),
        ("MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE", BOX_LOSS_TYPES, {"loss_box_reg"}),
    ],
)
def test_each_switch_changes_only_its_own_losses(key, values, affected_losses):
    settings = UNSAMPLED | {
        "MODEL.RPN.NMS_THRESH": 0.5,
        "MODEL.RPN.IOU_THRESHOLDS": [0.2, 0.4],
        "MODEL.ROI_HEADS.IOU_THRESHOLDS": [0.2],
        "MODEL.ROI_HEADS.POSITIVE_FRACTION": 1.0,
        # A shifted threshold would change the losses even if EIoU were not applied.
        "MODEL.EIOU.MATCH_THRESH_SHIFT": 0.0,
        "MODEL.EIOU.NMS_THRESH_SHIFT": 0.0,
    }
    models = [
        build_model(
            build_tiny_config(*FP32_MASK_MODEL, *ALL_OFF, *to_overrides(settings), key, value)
        )
        for value in values
    ]
    examples = make_random_examples((8, 8))
    for model in models[1:]:
        model.load_state_dict(models[0].state_dict())
    for first, second in combinations(
        [run_forward_backward(model, examples) for model in models], 2
    ):
        assert all(loss.isfinite() for loss in second.values())
        changed = {name for name in first if not first[name].isclose(second[name], 1e-6, 0)}
        assert changed == affected_losses


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_parameter_has_a_gradient_without_any_object(device, precision):
    model = build_model(
        build_tiny_config(*FP32_MASK_MODEL, "MODEL.PRECISION", precision, "MODEL.DEVICE", device)
    )
    run_forward_backward(model, make_random_examples((0, 0)))
    assert [
        name
        for name, p in model.named_parameters()
        if p.grad is None or not p.grad.isfinite().all()
    ] == []


@pytest.mark.parametrize("ratio", [0, 2])
def test_the_plain_pooler_equals_stock_on_every_level(ratio):
    scales = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
    levels = [torch.randn(2, 3, int(704 * scale), int(640 * scale)) for scale in scales]
    boxes = [Boxes(make_random_boxes(40, 100, 600)), Boxes(make_random_boxes(30, 500, 90))]
    expected = ROIPooler(7, scales, ratio, "ROIAlignV2")(levels, boxes)
    torch.testing.assert_close(
        FRMPooler(7, scales, ratio, 3, 0)(levels, boxes), expected, atol=2e-4, rtol=0
    )


def test_coordinates_stay_in_fp32_under_autocast():
    level = torch.zeros(1, 8, 4, 320, dtype=torch.bfloat16)
    level[..., 301] = 1
    with torch.autocast("cpu", torch.bfloat16):
        pooled = FRMPooler(1, [1 / 4], 2, 8)([level], [Boxes(torch.tensor([[1205.0, 4, 1207, 8]]))])
    assert (pooled == 0.875).all()


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("*/*.yaml")), ids=lambda path: path.stem
)
def test_every_config_builds(path):
    cfg = model_zoo.get_config(path.relative_to(ROOT / "configs").as_posix())
    validate_config(cfg)
    cfg.MODEL.DEVICE, cfg.MODEL.TIMM.PRETRAINED = "meta", False
    with torch.device("meta"):
        names = list(build_model(cfg).state_dict())
    if path.parent.name == "one_stage":
        assert "head.cls_score.bias" in names and cfg.MODEL.EIOU.MATCH_ON
        assert all(any(part in name for name in names) for part in ("fpn_deform", ".frm.", ".p7."))
        return
    row = path.stem if path.parent.name == "ablations" and path.stem != "all" else "eiou_dcn_frm"
    if is_finetune := cfg.SOLVER.OPTIMIZER == "AdamW":
        row = "eiou" if "trunk" in path.stem else "eiou_frm"
    assert any(".quality." in name for name in names) == is_finetune
    assert any("fpn_deform" in name for name in names) == ("dcn" in row)
    assert any(".frm." in name for name in names) == ("frm" in row)
    eiou = cfg.MODEL.EIOU
    assert eiou.NMS_ON == eiou.ROI_MATCH_ON == ("eiou" in row)
    assert eiou.MATCH_ON == (eiou.NMS_ON and not is_finetune)
    assert any("mask_head" in name for name in names) == path.stem.startswith("mask")


def test_requesting_trained_zoo_weights_is_an_error():
    with pytest.raises(UserError, match=r"No trained weights.*from_coco"):
        model_zoo.get("COCO-Detection/accurate_rcnn_R_50_FPN_1x.yaml", trained=True)
