import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import FrozenBatchNorm2d
from helpers import assert_same_with_gradients

from accurate_rcnn.backends.conv import ConvShape, to_channels_last


@pytest.fixture
def onednn_calls(monkeypatch):
    """Return the list of calls to oneDNN's fused kernels, which run in fp32 if the CPU lacks bf16.

    On such a CPU, the cpu backend would otherwise fall back to the operators of the reference.
    """
    operators, calls = torch.ops.mkldnn, []
    is_native = operators._is_mkldnn_bf16_supported()

    def wrap_kernel(kernel, is_in_place):
        def run_kernel(*args):
            calls.append(kernel)
            if is_native:
                return kernel(*args)
            output = kernel(*(x.float() if torch.is_tensor(x) else x for x in args))
            return args[0].copy_(output) if is_in_place else output.bfloat16()

        return run_kernel

    conv, conv_add = operators._convolution_pointwise, operators._convolution_pointwise_
    monkeypatch.setattr(operators, "_convolution_pointwise", wrap_kernel(conv, False))
    monkeypatch.setattr(conv_add, "binary", wrap_kernel(conv_add.binary, True))
    monkeypatch.setattr(operators, "_is_mkldnn_bf16_supported", lambda: True)
    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize(("kernel_size", "stride"), [(1, 1), (1, 2), (3, 2)])
def test_fused_conv_equals_the_unfused_operators(
    backend, onednn_calls, dtype, relu, with_residual, kernel_size, stride
):
    # Small integers are exact in half precision.
    output_shape = 2, 24, 6 // stride, 8 // stride
    shapes = [(2, 16, 6, 8), (24, 16, kernel_size, kernel_size), (24,), output_shape]
    inputs = [torch.randint(-1, 2, shape).float().requires_grad_() for shape in shapes]
    x, weight, bias, residual = inputs
    shape = ConvShape((stride, stride), (kernel_size // 2,) * 2, (1, 1), 1)
    # In the output's dtype and layout, so that no conversion hides a sum in place.
    shortcut = to_channels_last(residual.clone(), dtype)
    with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
        actual = backend.convolve(x, weight, bias, shortcut if with_residual else None, shape, relu)
    assert bool(onednn_calls) == (backend.name == "cpu" and dtype == torch.bfloat16)
    assert torch.equal(shortcut.float(), residual)
    expected = F.conv2d(x, weight, bias, *shape) + (residual if with_residual else 0)
    expected = expected.relu() if relu else expected
    assert actual.dtype == dtype and torch.equal(actual.float(), expected)
    upstream, inputs = torch.randint(-1, 2, output_shape).float(), inputs[: 3 + with_residual]
    gradients = (torch.autograd.grad(y, inputs, upstream) for y in (actual.float(), expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


@pytest.mark.parametrize("with_bias", [False, True])
def test_a_folded_norm_equals_the_norm_after_the_conv(backend, with_bias):
    conv, norm = torch.nn.Conv2d(120, 5, 3, bias=with_bias), FrozenBatchNorm2d(5)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 2)
    x = torch.randn(2, 120, 4, 4)
    actual = F.conv2d(x, *backend.fold_norm(conv.weight, conv.bias, norm))
    assert_same_with_gradients(actual, norm(conv(x)), list(conv.parameters()))


@pytest.mark.parametrize("size", [(8, 12), (7, 9), (1, 2), (2, 700)])
def test_max_pool_equals_torchs(backend, size):
    x = torch.randn(2, 3, *size).contiguous(memory_format=torch.channels_last)
    assert torch.equal(backend.max_pool(x), F.max_pool2d(x, 3, 2, 1))


def test_a_margin_is_cleared_in_the_features_and_their_gradient(backend):
    x, mask = torch.randn(2, 300, 4, 6, requires_grad=True), torch.zeros(2, 1, 4, 6)
    mask[0, :, :3, :2] = mask[1] = 1
    # Products, so that clearing in place touches neither `x` nor the upstream gradient.
    actual = backend.clear_margin(x * 1, torch.tensor([[160, 128], [256, 384]]), 64) * 1
    assert_same_with_gradients(actual, x * mask, [x])
