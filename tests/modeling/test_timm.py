"""timm's models under the FPN, against timm's own forward pass."""

from contextlib import nullcontext
from itertools import batched

import pytest
import timm
import torch
from helpers import (
    TINY,
    assert_same_weights,
    build_tiny_config,
    compute_relative_error,
    run_cli,
    run_failing_cli,
)
from models import (
    PLAIN_HEADS,
    TRUNK,
    assert_same_padded_detections,
    flatten_gradients,
    make_examples,
    make_model,
    to_overrides,
)
from stages import enable_calibration

from accurate_rcnn import Detector, UserError, collate_examples
from accurate_rcnn.backends import load_backend
from accurate_rcnn.checkpoint import load_weights, read_checkpoint
from accurate_rcnn.engine.optimizer import build_optimizer
from accurate_rcnn.modeling.build import build_model

NARROW_SWIN = {"embed_dim": 8, "depths": (2, 1, 1, 1), "num_heads": (1, 1, 1, 1)}
OTHER_VITS = "vit_small_patch16_dinov3", "eva02_tiny_patch14_224", "deit_tiny_distilled_patch16_224"
# Few anchors and RoIs, for Triton's interpreter.
SMALL_STEP = {
    "MODEL.TIMM.PRETRAINED": False,
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 8,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 8,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 8,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 4,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 3,
    "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": 3,
    "TEST.DETECTIONS_PER_IMAGE": 8,
}


@pytest.fixture
def shrink_models(monkeypatch):
    def create_model(name, create=timm.create_model, **options):
        sizes = NARROW_SWIN if "swin" in name else {"depth": 4} if name in OTHER_VITS else {}
        return create(name, **options | sizes)

    monkeypatch.setattr(timm, "create_model", create_model)


def get_settings(name):
    return "MODEL.BACKBONE.NAME", "build_timm_fpn_backbone", "MODEL.TIMM.NAME", name


def build_timm_config(name, *overrides):
    return build_tiny_config(*get_settings(name), "MODEL.TIMM.PRETRAINED", False, *overrides)


@pytest.mark.parametrize(
    "name",
    [
        *("test_convnext", "test_efficientnet", "test_vit", "test_vit3"),
        *("swin_tiny_patch4_window7_224", *OTHER_VITS),
    ],
)
@pytest.mark.usefixtures("shrink_models")
def test_every_trainable_parameter_gets_a_gradient(name):
    model = build_model(build_timm_config(name, "MODEL.RESNETS.NORM", "FrozenBN"))
    sum(model.compute_losses(collate_examples(make_examples())).values()).backward()
    parameters = [x for x in model.backbone.parameters() if x.requires_grad]
    assert all(parameter.grad is not None for parameter in parameters)
    assert sum(map(torch.numel, parameters)) > 0.6 * sum(
        map(torch.numel, model.backbone.parameters())
    )


@pytest.mark.parametrize("name", ["test_vit", "test_vit3", "vit_small_patch14_reg4_dinov2"])
def test_a_transformers_tokens_equal_timms(name):
    bottom_up = build_model(build_timm_config(name)).backbone.bottom_up.eval()
    model = bottom_up.model
    image = torch.randn(1, 3, *model.patch_embed.img_size)
    with torch.no_grad():
        (expected,) = model.forward_intermediates(image, 1, norm=True, intermediates_only=True)
        torch.testing.assert_close(
            bottom_up(image)["res5"], torch.max_pool2d(expected, 2), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("name", OTHER_VITS)
@pytest.mark.usefixtures("shrink_models")
def test_other_vits_have_layer_rates_and_can_be_the_frozen_vit(name):
    bottom_up = build_model(build_timm_config(name)).backbone.bottom_up
    factors, model = bottom_up.get_lr_factors(1, 0.5), bottom_up.model
    assert [factors[block.norm1.weight] for block in model.blocks] == [1 / 8, 1 / 4, 1 / 2, 1]
    assert {factors[x] for x in model.parameters(recurse=False)} == {1 / 16}
    frozen_vit = make_model(TRUNK | {"MODEL.TIMM.NAME": name}).backbone.bottom_up.trunk
    assert frozen_vit(torch.randn(1, 3, 32, 64)).shape == (1, 4 * model.embed_dim, 2, 4)


@pytest.mark.parametrize("name", ["hiera_tiny_224", "test_maxvit", "inception_v3", "shvit_s1"])
def test_a_model_with_a_fixed_size_or_other_strides_is_refused_by_name(name):
    with pytest.raises(UserError, match=f"MODEL.TIMM.NAME {name} is not supported"):
        build_model(build_timm_config(name))


def test_an_imagenet_file_is_refused(tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "a.pth")
    model = build_model(build_timm_config("test_vit"))
    with pytest.raises(UserError, match="For timm's own weights"):
        load_weights(model, read_checkpoint(tmp_path / "a.pth"), warm_start=True)


def test_rates_decay_by_layer_and_clipping_is_global():
    rates = "SOLVER.BASE_LR", 1, "SOLVER.BACKBONE_LR_FACTOR", 0.5, "SOLVER.LAYER_LR_DECAY", 0.5
    clipping = (
        "SOLVER.CLIP_GRADIENTS.ENABLED",
        True,
        "SOLVER.CLIP_GRADIENTS.CLIP_TYPE",
        "full_model",
    )
    cfg = build_timm_config("test_vit", *rates, *clipping, "MODEL.BACKBONE.FREEZE_AT", 1)
    model = build_model(cfg)
    optimizer, bottom_up = build_optimizer(cfg, model), model.backbone.bottom_up
    rate_of = {x: group["lr"] for group in optimizer.param_groups for x in group["params"]}
    assert [rate_of[block.mlp.fc1.weight] for block in bottom_up.model.blocks[-2:]] == [0.25, 0.5]
    assert rate_of[bottom_up.resamplers[0].weight] == 1 and bottom_up.model.pos_embed not in rate_of
    for parameter in rate_of:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    assert torch.cat([x.grad.flatten() for x in rate_of]).double().norm() == pytest.approx(
        1, rel=0.01
    )


@pytest.mark.parametrize("name", ["test_convnext", "test_vit"])
def test_every_backend_gives_the_torch_backends_results(backend, name):
    if backend.name == "torch":
        pytest.skip("this is the reference")
    device = torch.get_default_device()
    settings = dict(batched(get_settings(name), 2)) | SMALL_STEP | {"MODEL.DEVICE": device.type}
    with torch.device("cpu"):
        model, batch = make_model(settings), collate_examples(make_examples((2,), ((64, 64),)))
    batch, results = batch.to(device), []
    for side in (backend, load_backend("torch")):
        torch.manual_seed(0)
        losses = model.train().run_stages(side, batch, training=True)[0].losses
        with torch.no_grad():
            detections, _ = model.eval().run_stages(side, batch, training=False)
        results.append((losses, flatten_gradients(model, losses), detections))
    losses, gradients, detections = zip(*results)
    torch.testing.assert_close(*losses, atol=1e-4, rtol=1e-3)
    assert compute_relative_error(*gradients) < 1e-2
    assert_same_padded_detections(*detections)


@pytest.mark.parametrize(
    "name", ["test_convnext.r160_in1k", "test_vit.r160_in1k", "swin_tiny_patch4_window7_224"]
)
def test_training_resuming_prediction_and_export(small_data, tmp_path, monkeypatch, name):
    def create_model(*args, pretrained=False, create=timm.create_model, **options):
        downloads.append(pretrained)
        return create(*args, **options | (NARROW_SWIN if "swin" in name else {}))

    downloads = []
    monkeypatch.setattr(timm, "create_model", create_model)
    settings = *get_settings(name), "MODEL.TIMM.DROP_PATH_RATE", 0.1, "TEST.EVAL_PERIOD", 0
    settings += "SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR", "SOLVER.WARMUP_ITERS", 0
    settings += tuple(to_overrides(PLAIN_HEADS))
    for run, step_count in (("a", 4), ("b", 2)):
        options = "--output", tmp_path / run, "--config", TINY, "SOLVER.MAX_ITER", step_count
        with enable_calibration() if run == "a" else nullcontext():
            run_cli("train", "--data", small_data, *options, *settings)
    assert downloads.count(True) == 2
    run_cli("train", "--output", tmp_path / "b", "--resume", "SOLVER.MAX_ITER", 4)
    assert_same_weights(tmp_path / "a/model_final.pth", tmp_path / "b/model_final.pth")
    detector = Detector.load(tmp_path / "a", threshold=0.0)
    assert detector.cfg.MODEL.PIXEL_MEAN[0] == (123.675 if "swin" in name else 127.5)
    assert len(detector(small_data / "val/0.png")) > 0
    size = ["--size", "64x96"] * ("vit" not in name)
    run_cli("export", tmp_path / "a", "--output", tmp_path / "model.onnx", *size)
    assert downloads.count(True) == 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (get_settings("resnet_none"), "timm.list_pretrained"),
        (get_settings("resnet18.none"), "timm.list_pretrained"),
        (["MODEL.TIMM.NAME", "resnet18"], "needs MODEL.BACKBONE.NAME build_timm_fpn_backbone"),
    ],
)
def test_errors(data, tmp_path, capsys, settings, expected):
    words = "train", "--data", data, "--output", tmp_path, "--config", TINY, *settings
    assert expected in run_failing_cli(capsys, *words)
