"""RetinaNet and FCOS against stock's classes, and through the commands."""

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, META_ARCH_REGISTRY, RetinaNet, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from detectron2.modeling.meta_arch.fcos import FCOS, FCOSHead
from detectron2.structures import Boxes
from detectron2.utils.events import EventStorage
from helpers import (
    HAS_CUDA,
    ROOT,
    assert_same_weights,
    assert_same_with_gradients,
    compute_relative_error,
    make_random_boxes,
    run_cli,
)
from models import flatten_gradients, make_examples, to_overrides
from recorder import HOST_OPERATORS, OperatorRecorder
from torchvision.ops import deform_conv2d

from accurate_rcnn import Detector, UserError, collate_examples
from accurate_rcnn.backends import load_backend
from accurate_rcnn.checkpoint import load_weights, read_checkpoint
from accurate_rcnn.config import load_config
from accurate_rcnn.layers.dense_frm import ReassignedConv
from accurate_rcnn.modeling import AccurateFCOS, AccurateRetinaNet
from accurate_rcnn.modeling.build import build_model
from accurate_rcnn.modeling.meta_arch import fcos
from accurate_rcnn.modeling.proposals.anchors import AnchorGrid
from accurate_rcnn.ops.eiou import eiou, pairwise_eiou
from accurate_rcnn.runtime.verification import verify_backend
from accurate_rcnn.structures.limits import DetectionLimits

both_models = pytest.mark.parametrize("name", ["retinanet", "fcos"])
NARROW = {
    "MODEL.DEVICE": "cpu",
    "MODEL.PRECISION": "fp32",
    "MODEL.WEIGHTS": "",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
    # With AVX-512, oneDNN corrupts the heap in a strided 1x1 convolution's backward pass on fewer.
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.FPN.OUT_CHANNELS": 16,
    "MODEL.FRM.CHANNELS": 4,
    "MODEL.RETINANET.NUM_CONVS": 1,
    "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 40,
}
NO_PARTS = {"MODEL.EIOU.MATCH_ON": False, "MODEL.FPN.DEFORM_ON": False, "MODEL.FRM.ENABLED": False}


def make_config(name, settings=None):
    defaults = {"MODEL.RETINANET.NUM_CLASSES": 3, "TEST.DETECTIONS_PER_IMAGE": 30}
    overrides = to_overrides(NARROW | defaults | (settings or {}))
    return load_config(f"one_stage/{name}_R_50_FPN_1x", overrides)


def randomize_weights(model):
    """With offsets that are not 0, and predictions that differ."""
    for name, value in model.state_dict().items():
        if name.endswith("norm.weight"):
            value.uniform_(0.4, 0.8)
        elif name.startswith("head.") or "offset" in name:
            value.normal_(0, 0.1)
    model.head.bbox_pred.bias.data += 0.5
    return model


def build_stock_model(name, cfg):
    cfg = cfg.clone()
    if name == "retinanet":
        cfg.MODEL.BACKBONE.NAME = "build_retinanet_resnet_fpn_backbone"
        return RetinaNet(cfg)
    resnet = build_resnet_backbone(cfg, ShapeSpec(channels=3))
    backbone = FPN(resnet, cfg.MODEL.FPN.IN_FEATURES, 16, top_block=LastLevelP6P7(16, 16, "p5"))
    head = FCOSHead(
        input_shape=list(backbone.output_shape().values()),
        conv_dims=[16],
        num_classes=3,
        norm=lambda channels: torch.nn.GroupNorm(min(channels, 8), channels),
    )
    return FCOS(
        backbone=backbone,
        head=head,
        num_classes=3,
        test_topk_candidates=40,
        max_detections_per_image=30,
        pixel_mean=cfg.MODEL.PIXEL_MEAN,
        pixel_std=cfg.MODEL.PIXEL_STD,
    )


def make_scenes(counts=(6, 3)):
    """Objects large enough for several levels, which overlap."""
    examples = make_examples(counts, ((160, 200), (150, 224)))
    for example in examples:
        instances = example["instances"]
        instances.gt_boxes = Boxes(make_random_boxes(len(instances), 20, 128))
    return examples


def assert_same_results(actual, expected):
    for first, second in zip(actual, expected, strict=True):
        first, second = first["instances"], second["instances"]
        assert len(second) > 5 and torch.equal(first.pred_classes, second.pred_classes)
        torch.testing.assert_close(first.scores, second.scores, atol=1e-4, rtol=0)
        boxes = first.pred_boxes.tensor, second.pred_boxes.tensor
        torch.testing.assert_close(*boxes, atol=0.02, rtol=0)


@both_models
@pytest.mark.parametrize("has_new_layers", [False, True])
def test_a_stock_checkpoint_gives_stocks_results(tmp_path, monkeypatch, name, has_new_layers):
    monkeypatch.setattr(fcos, "_PAIRS_PER_CHUNK", 8000)  # several chunks
    cfg = make_config(name, {"MODEL.EIOU.MATCH_ON": False} if has_new_layers else NO_PARTS)
    stock, model = randomize_weights(build_stock_model(name, cfg)), build_model(cfg)
    torch.save({"model": stock.state_dict()}, tmp_path / "stock.pth")
    load_weights(model, read_checkpoint(tmp_path / "stock.pth"))
    assert model.supports_padding()
    for _ in range(2):  # the normalizer depends on the earlier batch
        examples = make_scenes()
        with EventStorage() as storage:
            expected = stock(examples)
        actual, statistics = model.compute_training_outputs(collate_examples(examples))
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
        assert statistics["num_pos_anchors"] == storage.latest()["num_pos_anchors"][0] > 10
    for side, losses in ((model, actual), (stock, expected)):
        sum(losses.values()).backward()
        side.eval()
    names = [name for name, parameter in stock.named_parameters() if parameter.requires_grad]
    gradients = (
        torch.cat([side.get_parameter(name).grad.flatten() for name in names])
        for side in (model, stock)
    )
    assert compute_relative_error(*gradients) < 1e-3
    examples[0] |= {"height": 80, "width": 100}
    with torch.no_grad():
        assert_same_results(model(examples), stock(examples))


def test_the_reassigned_convolution_equals_torchvisions(backend):
    conv = ReassignedConv(torch.nn.Conv2d(4, 6, 3, padding=1), 4)
    torch.nn.init.normal_(conv.frm.offset.weight, std=2.0)
    x = torch.randn(2, 4, 5, 7, requires_grad=True)
    shifts = conv.frm(x)
    assert shifts.abs().mean() > 0.5
    expected = deform_conv2d(x, shifts, conv.weight, conv.bias, padding=1)
    assert_same_with_gradients(conv(x), expected, [x, *conv.parameters()], atol=1e-3, rtol=1e-3)


def assign_anchors(model, example):
    """Return the anchors, and for each the index of its object or -1."""
    batch = collate_examples([example])
    grid = AnchorGrid(model.anchor_generator, list(model.backbone(batch.images.float()).values()))
    positions = grid.locate(torch.arange(grid.anchor_count))
    anchors = grid.compute_boxes(positions)
    labels, indices = model._assign_anchors(anchors, positions.level, batch.get_ground_truth())
    return anchors, torch.where(labels == 1, indices, -1)[0]


def test_retinanets_positives_follow_eiou():
    example = make_scenes()[0]
    anchors, indices = assign_anchors(build_model(make_config("retinanet")), example)
    objects = example["instances"].gt_boxes.tensor
    ious, eious = (pairwise_eiou(objects, anchors, power) for power in (0, 0.5))
    is_positive = (eious.amax(0) >= 0.4) | (ious == ious.amax(1, keepdim=True)).any(0)
    assert torch.equal(indices, torch.where(is_positive, ious.argmax(0), -1))
    assert (~is_positive & (ious.amax(0) >= 0.5)).any()


def test_fcos_gives_each_object_its_nine_points_of_highest_eiou():
    example = make_scenes()[0]
    anchors, indices = assign_anchors(build_model(make_config("fcos")), example)
    claims = {}
    for index, box in enumerate(example["instances"].gt_boxes.tensor):
        (x1, y1, x2, y2), candidates = box.tolist(), []
        for point, (left, top, right, bottom) in enumerate(anchors.tolist()):
            x, y, stride = (left + right) / 2, (top + bottom) / 2, right - left
            distances = x - x1, y - y1, x2 - x, y2 - y
            if min(distances) > 0 and (stride > 8) * 4 * stride < max(distances) < 8 * stride:
                shift = torch.tensor([x - (x1 + x2) / 2, y - (y1 + y2) / 2] * 2)
                candidates.append((float(eiou(box, box + shift, 0.5)), point))
        for quality, point in sorted(candidates)[-9:]:
            claims[point] = max(claims.get(point, ()), (quality, index))
    assert len(claims) > 30
    assert indices.tolist() == [claims.get(point, (0, -1))[1] for point in range(len(anchors))]


def test_nms_by_eiou_keeps_boxes_that_nms_by_iou_drops():
    settings = {"MODEL.EIOU.NMS_ON": True, "MODEL.EIOU.NMS_THRESH_SHIFT": -0.3}
    model = randomize_weights(build_model(make_config("retinanet", settings))).eval()
    model.max_detections_per_image = model.test_topk_candidates = 400
    model.box2box_transform.weights = (100.0,) * 4  # the boxes stay near their anchors
    batch = collate_examples(make_scenes()[:1])
    # Boxes are clipped after NMS, so only those inside the image show their overlap.
    boxes, _, classes, is_valid = (field[0] for field in model.detect(batch)[:4])
    is_valid = is_valid & (boxes > 0).all(1) & (boxes[:, 2] < 200) & (boxes[:, 3] < 160)
    boxes, classes = boxes[is_valid], classes[is_valid]
    is_rival = (classes[:, None] == classes).triu(1)
    ious, eious = (pairwise_eiou(boxes, boxes, power)[is_rival] for power in (0, 0.5))
    assert eious.max() <= 0.2 < ious.max()


@both_models
def test_no_operator_reads_from_the_device_or_depends_on_values(name):
    model, traces = (
        randomize_weights(build_model(make_config(name, {"MODEL.BACKEND": "torch"}))),
        [],
    )
    for counts in ((3, 2), (0, 0)):
        batch = collate_examples(make_examples(counts))
        with OperatorRecorder() as recorder:
            gradients = flatten_gradients(model, model.train().compute_losses(batch))
            model.eval().detect(batch)
        assert gradients.isfinite().all()
        traces.append(recorder.calls)
    assert traces[0] == traces[1]
    assert not {name for name, _ in traces[0]} & HOST_OPERATORS


@both_models
def test_the_backends_agree_in_bf16_and_verification_leaves_no_trace(name):
    model = randomize_weights(build_model(make_config(name, {"MODEL.PRECISION": "bf16"})))
    batch = collate_examples(make_examples((3, 2)))
    errors = verify_backend(model, load_backend("cpu"), batch, training=True)
    errors |= verify_backend(model.eval(), load_backend("cpu"), batch, training=False)
    assert {"head.cls_subnet", "class logits", "detections", "NMS", "matching"} <= errors.keys()
    assert model.loss_normalizer == model.initial_normalizer


def test_higher_limits_add_candidates():
    model = randomize_weights(build_model(make_config("retinanet"))).eval()
    detections = model.detect(collate_examples(make_scenes()[:1]), DetectionLimits(None, 400))
    assert detections.is_valid.sum() > 5 * model.test_topk_candidates == 200


@pytest.mark.cuda
def test_triton_gives_the_torch_backends_results_on_a_timm_backbone():
    pytest.importorskip("triton")
    settings = {
        "MODEL.DEVICE": "cuda" if HAS_CUDA else "cpu",
        "MODEL.BACKBONE.NAME": "build_timm_fpn_backbone",
        "MODEL.TIMM.NAME": "test_convnext",
        "MODEL.TIMM.PRETRAINED": False,
        "MODEL.FPN.OUT_CHANNELS": 4,
        "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 8,
    }
    model = randomize_weights(build_model(make_config("retinanet", settings)))
    batch = collate_examples(make_examples((2,), ((64, 64),))).to(model.device)
    for training in (True, False):
        errors = verify_backend(model.train(training), load_backend("triton"), batch, training)
        assert max(errors.values()) < 0.01


@pytest.mark.parametrize(
    ("name", "base"), [("retinanet", AccurateRetinaNet), ("fcos", AccurateFCOS)]
)
def test_an_overridden_step_is_called(monkeypatch, name, base):
    class Custom(base):
        def losses(self, *args):
            return super().losses(*args) | {"loss_custom": torch.zeros(())}

    monkeypatch.setitem(META_ARCH_REGISTRY._obj_map, "Custom", Custom)
    settings = {"MODEL.EIOU.MATCH_ON": False}
    model = build_model(make_config(name, settings | {"MODEL.META_ARCHITECTURE": "Custom"}))
    padded, examples = randomize_weights(build_model(make_config(name, settings))), make_scenes()
    model.load_state_dict(padded.state_dict())
    with EventStorage(), torch.no_grad():
        expected = padded(examples) | {"loss_custom": torch.zeros(())}
        torch.testing.assert_close(model(examples), expected)
        assert_same_results(model.eval()(examples), padded.eval()(examples))
        assert "loss_custom" in model.compute_losses(collate_examples(examples))
    with pytest.raises(UserError, match=r"MATCH_ON True needs .* no step overridden"):
        build_model(make_config(name, {"MODEL.META_ARCHITECTURE": "Custom"}))


@pytest.mark.parametrize(
    ("name", "key", "value", "expected"),
    [
        ("fcos", "MODEL.MASK_ON", True, "needs a two-stage model"),
        ("fcos", "MODEL.RETINANET.BBOX_REG_LOSS_TYPE", "smooth_l1", "IoU family"),
        ("fcos", "MODEL.RETINANET.IN_FEATURES", ["p2", "p3"], "the backbone has"),
        ("fcos", "MODEL.RETINANET.NUM_CONVS", 0, "at least 1"),
        ("retinanet", "MODEL.ANCHOR_GENERATOR.SIZES", [[8], [16]], "5 lists"),
        ("retinanet", "MODEL.PRECISION", "int8", "only for R-CNN"),
    ],
)
def test_errors(name, key, value, expected):
    with pytest.raises(UserError, match=expected):
        build_model(make_config(name, {key: value}))


@both_models
@pytest.mark.usefixtures("calibration")
def test_the_commands_on_data_with_masks(small_data, tmp_path, name):
    config = ROOT / "configs" / "one_stage" / f"{name}_R_18_FPN_finetune.yaml"
    settings = NARROW | {
        "MODEL.RESNETS.DEPTH": 50,
        "MODEL.RESNETS.NORM": "BN",
        "INPUT.MIN_SIZE_TRAIN": 64,
        "SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR",
        "SOLVER.WARMUP_ITERS": 0,
        "TEST.EVAL_PERIOD": 0,
    }
    for run, step_count in (("a", 3), ("b", 2)):
        options = "--output", tmp_path / run, "--config", config, "SOLVER.MAX_ITER", step_count
        run_cli("train", "--data", small_data, *options, *to_overrides(settings))
    run_cli("train", "--output", tmp_path / "b", "--resume", "SOLVER.MAX_ITER", 3)
    assert_same_weights(tmp_path / "a/model_final.pth", tmp_path / "b/model_final.pth")
    run_cli("evaluate", tmp_path / "a", "--data", small_data, "--output", tmp_path / "scores")
    if name == "fcos":  # RetinaNet's own part of the graph is R-CNN's box transform
        run_cli("export", tmp_path / "a", "--output", tmp_path / "model.onnx", "--size", "64x96")
    detector = Detector.load(tmp_path / "a", threshold=0.0)
    assert detector.class_names == ["red", "green"]
    assert detector(small_data / "val/0.png").pred_classes.max() == 1

    # A warm start brings its architecture into an R-CNN recipe.
    recipe = "--config", ROOT / "configs/finetune/accurate_rcnn_R_18_FPN.yaml", "SOLVER.MAX_ITER", 1
    start = "MODEL.WEIGHTS", tmp_path / "a"
    run_cli("train", "--data", small_data, "--output", tmp_path / "c", *recipe, *start)
    assert type(Detector.load(tmp_path / "c").model) is type(detector.model)
