import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_with_gradients

from accurate_rcnn.backends import BackendSelector, load_backend
from accurate_rcnn.backends.conv import ConvShape
from accurate_rcnn.backends.cpu import winograd
from accurate_rcnn.backends.cpu.packed_conv import FloatConv

SHAPE = ConvShape((1, 1), (1, 1), (1, 1), 1)


@pytest.mark.parametrize("size", [(1, 1, 1), (1, 8, 12), (3, 9, 14), (2, 23, 3)])
@pytest.mark.parametrize("has_bias_and_relu", [False, True])
def test_results_and_gradients_equal_a_direct_convolution(monkeypatch, size, has_bias_and_relu):
    monkeypatch.setattr(winograd, "_TILES_PER_THREAD", 5)
    x = torch.randn(size[0], 5, *size[1:], requires_grad=True)
    weight, bias = torch.randn(7, 5, 3, 3, requires_grad=True), torch.randn(7, requires_grad=True)
    inputs = [x, weight, bias][: 2 + has_bias_and_relu]
    expected = F.conv2d(*inputs, padding=1)
    actual = winograd.WinogradConvFunction.apply(
        x, weight, *[*inputs, None][2:3], has_bias_and_relu
    )
    expected = expected.relu() if has_bias_and_relu else expected
    assert_same_with_gradients(actual, expected, inputs, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("has_residual", [False, True])
def test_the_backend_and_the_deployed_layer_apply_the_residual_and_the_relu(has_residual):
    x, weight, bias = torch.randn(1, 64, 33, 34), torch.randn(64, 64, 3, 3) / 24, torch.randn(64)
    arguments = x, weight, bias, torch.randn_like(x) if has_residual else None, SHAPE, True
    expected = load_backend("torch").convolve(*arguments)
    deployed = FloatConv(weight, bias, SHAPE, True, torch.float32)(x, arguments[3])
    for actual in (load_backend("winograd").convolve(*arguments), deployed):
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def test_only_the_precision_fp32_convolves_directly():
    x, weight = torch.randn(1, 64, 32, 32), torch.randn(64, 64, 3, 3)
    for precision, is_exact in (("fp32", True), ("auto", False)):
        backend = BackendSelector("auto", precision).select(x.device)
        actual = backend.convolve(x, weight, None, None, SHAPE, False)
        assert torch.equal(actual, F.conv2d(x, weight, padding=1)) == is_exact
