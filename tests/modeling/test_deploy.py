import copy
import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from detectron2.modeling import build_model
from helpers import TINY, build_tiny_config, compute_relative_error, load_json, run_cli, write_coco

from accurate_rcnn import Detector, UserError
from accurate_rcnn.backends.conv import ConvShape
from accurate_rcnn.backends.cpu.packed_conv import Int8Conv, SimulatedInt8Conv, quantize
from accurate_rcnn.data.catalog import load_split
from accurate_rcnn.engine.calibration import calibrate
from accurate_rcnn.runtime import deployment
from accurate_rcnn.runtime.precision import cpu_has_int8, resolve_dtype

DTYPE = resolve_dtype("auto", torch.device("cpu"))
needs_int8 = pytest.mark.skipif(not cpu_has_int8(), reason="needs AVX2")


@needs_int8
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("output", ["float", "bytes"])
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("conv_class", [Int8Conv, SimulatedInt8Conv])
def test_int8_conv_is_close_to_fp32_at_any_size(conv_class, relu, output, with_residual):
    weight, bias, shape = (
        torch.randn(16, 8, 3, 3) / 8,
        torch.randn(16),
        ConvShape((1, 1), (1, 1), (1, 1), 1),
    )
    conv = conv_class(weight, bias, shape, relu, DTYPE, 8 / 127 if output == "bytes" else None)
    for size in ((9, 40), (3, 2)):
        x, residual = torch.randn(1, 8, *size), torch.randn(1, 16, *size)
        expected = F.conv2d(x, weight, bias, *shape) + residual * with_residual
        actual = conv(
            x, (quantize(residual) if output == "bytes" else residual) if with_residual else None
        )
        actual = actual.dequantize() if output == "bytes" else actual
        assert compute_relative_error(actual, expected.relu() if relu else expected) < 0.03


@needs_int8
@pytest.mark.parametrize(("channels", "side"), [(64, 1), (64, 3), (18, 3), (7, 1)])
def test_int8_products_do_not_saturate(channels, side):
    # Inputs of 255 and weights of one sign give the largest sums.
    weight, x = torch.rand(16, channels, side, side) ** 2, torch.ones(1, channels, 9, 9)
    weight[::2] *= -1
    arguments = weight, None, ConvShape((1, 1), (0, 0), (1, 1), 1), False, torch.float32
    actual = Int8Conv(*arguments)(x)
    torch.testing.assert_close(actual, SimulatedInt8Conv(*arguments)(x), rtol=1e-4, atol=0)
    torch.testing.assert_close(actual, F.conv2d(x, weight), rtol=0.03, atol=0)


@needs_int8
def test_a_transformers_small_tokens_keep_their_precision_beside_large_ones():
    linear, tokens = torch.nn.Linear(192, 256, bias=False), torch.randn(2, 5, 192)
    tokens[:, 0] *= 1000
    quantized = deployment._Int8Linear(linear.requires_grad_(False), partial(Int8Conv, dtype=DTYPE))
    assert compute_relative_error(quantized(tokens)[:, 1:], linear(tokens)[:, 1:]) < 0.02


@needs_int8
@pytest.mark.parametrize(
    "variant",
    [
        [],
        [
            "MODEL.RESNETS.DEPTH",
            18,
            "MODEL.RESNETS.RES2_OUT_CHANNELS",
            64,
            "MODEL.RESNETS.STEM_OUT_CHANNELS",
            64,
        ],
    ],
)
@pytest.mark.parametrize(
    ("int8", "calibrated", "tolerance"),
    [(False, False, 0.03), (True, False, 0.05), (True, True, 0.1)],
)
def test_deployed_features_are_close_to_fp32(variant, int8, calibrated, tolerance):
    reference = build_model(build_tiny_config("MODEL.RESNETS.NORM", "FrozenBN", *variant)).eval()
    for name, value in reference.state_dict().items():
        if name.endswith("norm.weight"):
            value.uniform_(0.1, 1)
        elif name.endswith(("norm.bias", "offset_weight")):
            value.normal_(0, 0.05)
    image, deployed = torch.randint(256, (3, 96, 128), dtype=torch.uint8), copy.deepcopy(reference)
    deployment.deploy_model(
        deployed, int8, deployment.measure_ranges(reference, [image]) if calibrated else None
    )
    batch, rois = reference.preprocess_image([{"image": image}]).tensor, torch.randn(5, 16, 7, 7)
    with torch.no_grad():
        expected = reference.backbone(batch) | {"head": reference.roi_heads.box_head(rois)}
        with deployed.autocast():
            actual = deployed.backbone(batch) | {"head": deployed.roi_heads.box_head(rois)}
    assert (
        max(compute_relative_error(actual[name], expected[name]) for name in expected) < tolerance
    )


def shrink_ranges(monkeypatch):
    """Make calibration clip the activations, so that real int8 loses much AP."""

    def measure_ranges(model, images):
        return {name: x / 30 for name, x in deployment.measure_ranges(model, images).items()}

    monkeypatch.setattr("accurate_rcnn.engine.calibration.measure_ranges", measure_ranges)


def measure_int8_loss(run_directory, data, output_directory):
    """Return the larger of int8's losses in box AP and mask AP, and int8's scores."""
    scores = {}
    for precision in ("fp32", "int8"):
        options = ["--split", "all", "--output", output_directory, "--precision", precision]
        run_cli("evaluate", run_directory, "--data", data, *options)
        scores[precision] = load_json(output_directory / "evaluation.json")
    losses = [scores["fp32"][task]["AP"] - scores["int8"][task]["AP"] for task in ("bbox", "segm")]
    return max(losses), scores["int8"]


@needs_int8
def test_the_stored_int8_loss_is_close_to_the_evaluated_loss(trained, data, tmp_path, monkeypatch):
    loss, scores = measure_int8_loss(trained, data, tmp_path)
    assert torch.load(trained / "model_final.pth")["int8_loss"] == pytest.approx(loss, abs=1)
    assert scores["bbox"]["AP50"] > 70

    run_directory = shutil.copytree(trained, tmp_path / "run")
    path, cfg = run_directory / "model_best.pth", Detector.load(trained, device="cpu").cfg
    train, val = (load_split(f"{data}:{name}") for name in ("train", "val"))
    shrink_ranges(monkeypatch)
    calibrate(cfg, path, train.records[:2], val, timeout=100)
    loss, _ = measure_int8_loss(run_directory, data / "val", tmp_path)
    assert loss > 20 and torch.load(path)["int8_loss"] == pytest.approx(loss, abs=3)


@pytest.fixture
def lossy_int8(monkeypatch):
    """Replace int8, on any CPU, by an fp32 model whose masks are empty.

    Real int8 loses so little AP that a stored loss of 0 would be within any tolerance.
    """

    def clear_masks(model, int8, ranges=None, is_for_calibration=False):
        model.precision = "fp32"
        if int8:
            model.roi_heads.mask_head.predictor.bias.data -= 1000

    def can_deploy(model):
        return model.precision != "fp32"

    for module in ("engine.testing.runner", "inference.detector"):
        monkeypatch.setattr(f"accurate_rcnn.{module}.can_deploy", can_deploy)
        monkeypatch.setattr(f"accurate_rcnn.{module}.deploy_model", clear_masks)
    monkeypatch.setattr("accurate_rcnn.engine.calibration.deploy_model", clear_masks)
    monkeypatch.setattr("accurate_rcnn.inference.detector.cpu_has_int8", lambda: True)


@pytest.mark.usefixtures("lossy_int8")
def test_the_stored_int8_loss_is_the_larger_loss_of_both_tasks(trained, tmp_path):
    # Few enough images, all with objects, that calibration compares every one.
    data, run_directory = tmp_path / "data", tmp_path / "run"
    write_coco(data / "train", 4, seed=1)
    write_coco(data / "val", 4, seed=2)
    overrides = ["MODEL.WEIGHTS", trained, "SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 1e-6]
    run_cli("train", "--data", data, "--output", run_directory, "--config", TINY, *overrides)
    loss, _ = measure_int8_loss(run_directory, data, tmp_path / "scores")
    assert loss > 5
    stored_loss = torch.load(run_directory / "model_final.pth")["int8_loss"]
    assert stored_loss == pytest.approx(loss, abs=0.1)


@pytest.mark.parametrize("is_emulated", [pytest.param(False, marks=needs_int8), True])
def test_int8_is_the_default_only_where_its_measured_loss_is_small(
    trained, tmp_path, request, is_emulated
):
    if is_emulated:
        request.getfixturevalue("lossy_int8")
    content = torch.load(trained / "model_final.pth")
    for loss, precision, expected in [
        (0.2, None, True),
        (0.4, None, False),
        (None, None, False),
        (0.2, "fp32", False),
        (5.0, "int8", True),
    ]:
        torch.save(content | {"int8_loss": loss}, tmp_path / "a.pth")
        assert (
            Detector.load(tmp_path / "a.pth", precision=precision, device="cpu").uses_int8
            == expected
        )


def test_a_cpu_without_int8_predicts_in_fp32_and_still_measures_int8(
    trained, data, tmp_path, monkeypatch
):
    stored = torch.load(trained / "model_final.pth")
    torch.save(stored | {"int8_loss": None, "int8_ranges": None}, tmp_path / "a.pth")
    for name in ("_is_avx512_bf16_supported", "_is_avx2_supported"):
        monkeypatch.setattr(torch.cpu, name, lambda: False)
    detector, reference = (
        Detector.load(trained, precision=name, device="cpu") for name in (None, "fp32")
    )
    actual, expected = (x(data / "val/0.png").scores for x in (detector, reference))
    assert not detector.uses_int8 and torch.equal(actual, expected)
    with pytest.raises(UserError, match="AVX2"):
        Detector.load(trained, precision="int8", device="cpu")

    train, val = (load_split(f"{data}:{name}") for name in ("train", "val"))
    calibrate(detector.cfg, tmp_path / "a.pth", train.records[:8], val, timeout=100)
    calibrated = torch.load(tmp_path / "a.pth")
    assert calibrated["int8_ranges"].keys() == stored["int8_ranges"].keys()
    assert abs(calibrated["int8_loss"]) < 5
    shrink_ranges(monkeypatch)
    calibrate(detector.cfg, tmp_path / "a.pth", train.records[:2], val, timeout=100)
    assert torch.load(tmp_path / "a.pth")["int8_loss"] > 20
