import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_with_gradients
from torchvision import ops

from accurate_rcnn.backends.sampler import RoIs
from accurate_rcnn.layers import UpsampleDeformConv, upsample_deform_conv

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def make_variable(backend):
    # Triton's kernels compute in fp32.
    dtype = torch.float32 if backend.name == "triton" else torch.float64
    return lambda *shape, scale=1.0: (torch.randn(*shape, dtype=dtype) * scale).requires_grad_()


@pytest.mark.parametrize("size", [(5, 7), (1, 1), (2, 9)])
@pytest.mark.parametrize("offset_scale", [0.0, 0.4, 5.0])
def test_deform_conv_equals_torchvision(make_variable, size, offset_scale):
    coarse, weight = make_variable(2, 3, *size), make_variable(4, 3, 3, 3)
    offsets = make_variable(2, 18, 2 * size[0], 2 * size[1], scale=offset_scale)
    expected = ops.deform_conv2d(F.interpolate(coarse, scale_factor=2), offsets, weight, padding=1)
    actual = upsample_deform_conv(coarse, offsets, weight)
    assert_same_with_gradients(actual, expected, (coarse, offsets, weight))


@pytest.mark.parametrize("is_trained", [False, True])
def test_the_module_starts_as_upsampling_and_equals_torchvision(make_variable, is_trained):
    coarse = make_variable(2, 3, 4, 5)
    module, fine = UpsampleDeformConv(3).to(coarse.dtype), F.interpolate(coarse, scale_factor=2)
    torch.testing.assert_close(module(coarse), fine)
    # Initially every point is exactly on a cell, where the offsets need a gradient to leave 0.
    if is_trained:
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
    offsets = F.conv2d(fine, module.offset_weight, module.offset_bias, padding=1)
    expected = ops.deform_conv2d(fine, offsets, module.weight, padding=1)
    assert_same_with_gradients(module(coarse), expected, (coarse, *module.parameters()))


def make_rois(count, dtype):
    corner = torch.rand(count, 2, dtype=dtype) * 20 - 5  # some reach beyond the maps
    boxes = torch.cat([corner, corner + torch.rand(count, 2) * 12], 1)
    return RoIs(boxes, torch.randint(2, (count,)), torch.randint(2, (count,)))


def run_torchvision_roi_align(maps, rois, bins, ratio):
    boxes = torch.cat([rois.image[:, None], rois.boxes], 1)
    pooled = torch.stack(
        [ops.roi_align(level, boxes, bins, 1, ratio, aligned=True) for level in maps]
    )
    return pooled[rois.level, torch.arange(len(boxes))]


def pool_rois(sampler, rois, bins, ratio):
    return (
        sampler.pool(rois, bins, (ratio, ratio)) if ratio else sampler.pool_adaptively(rois, bins)
    )


@pytest.mark.parametrize("ratio", [0, 1, 2, 3])
def test_roi_align_equals_torchvision(backend, make_variable, ratio):
    maps = [make_variable(2, 3, 14, 18), make_variable(2, 3, 7, 9)]
    rois = make_rois(12, maps[0].dtype)
    actual = pool_rois(backend.sampler_class(maps), rois, (3, 4), ratio)
    assert_same_with_gradients(actual, run_torchvision_roi_align(maps, rois, (3, 4), ratio), maps)


@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_ignores_a_margin(backend, make_variable, ratio):
    maps, extents = [make_variable(2, 3, 8, 12)], torch.tensor([[[6, 9], [6, 9]]])
    boxes = torch.tensor([[4.3, 2.2, 9, 6], [8.1, 5.3, 9, 6]], dtype=maps[0].dtype)
    rois = RoIs(boxes, torch.tensor([0, 0]), torch.tensor([0, 1]))
    actual = pool_rois(backend.sampler_class(maps, extents=extents), rois, (3, 4), ratio)
    expected = run_torchvision_roi_align([maps[0][:, :, :6, :9]], rois, (3, 4), ratio)
    assert_same_with_gradients(actual, expected, maps)


def test_the_gradients_of_two_pooling_calls_accumulate(backend, make_variable):
    maps = [make_variable(2, 3, 14, 18), make_variable(2, 3, 7, 9)]
    sampler, rois = backend.sampler_class(maps), make_rois(4, maps[0].dtype)
    actual = sum(pool_rois(sampler, rois, (2, 2), ratio) for ratio in (1, 2))
    expected = sum(run_torchvision_roi_align(maps, rois, (2, 2), ratio) for ratio in (1, 2))
    assert_same_with_gradients(actual, expected, maps)


def test_a_uniform_shift_equals_a_translated_box(backend, make_variable):
    maps = [make_variable(2, 3, 14, 18), make_variable(2, 3, 7, 9)]
    rois = make_rois(20, maps[0].dtype)
    shift = torch.tensor([0.5, -1.5]).view(1, 2, 1, 1).expand(20, 2, 6, 8)
    cell = (rois.boxes[:, 2:] - rois.boxes[:, :2]) / torch.tensor([8, 6])
    translated = rois._replace(boxes=rois.boxes + (cell * torch.tensor([-1.5, 0.5])).repeat(1, 2))
    actual = backend.sampler_class(maps).pool(rois, (3, 4), (2, 2), shift)
    assert_same_with_gradients(actual, run_torchvision_roi_align(maps, translated, (3, 4), 2), maps)


def test_the_gradient_of_a_shift_equals_grid_samples(backend, make_variable):
    level, shift = make_variable(1, 2, 14, 18), make_variable(1, 2, 4, 4, scale=0.5)
    index = torch.zeros(1, dtype=torch.long)
    rois = RoIs(torch.tensor([[5.0, 4, 13, 10]], dtype=level.dtype), index, index)
    y = 4 + (torch.arange(4)[:, None] + 0.5 + shift[:, 0]) * 1.5
    x = 5 + (torch.arange(4) + 0.5 + shift[:, 1]) * 2
    points = F.grid_sample(level, torch.stack([x / 9 - 1, y / 7 - 1], 3), align_corners=False)
    actual = backend.sampler_class([level]).pool(rois, (2, 2), (2, 2), shift)
    assert_same_with_gradients(actual, F.avg_pool2d(points, 2), (level, shift))


def test_a_bf16_gradient_is_summed_in_fp32(backend):
    level = torch.ones(1, 8, 2, 2, dtype=torch.bfloat16, requires_grad=True)
    centre, index = torch.full((1, 1024, 1), 0.5), torch.zeros(1, dtype=torch.long)
    backend.sampler_class([level]).sample(centre, centre, index, index).sum().backward()
    assert (level.grad == 256).all()


@pytest.mark.parametrize("ratio", [0, 2])
def test_non_finite_boxes_do_not_affect_other_rois(backend, ratio):
    boxes = torch.tensor([[0, 0, torch.nan, 3], [-torch.inf, 0, torch.inf, 3], [1, 1, 3, 3]])
    level, index = torch.ones(1, 4, 4, 4, requires_grad=True), torch.zeros(len(boxes)).long()
    pooled = pool_rois(backend.sampler_class([level]), RoIs(boxes, index, index), (2, 2), ratio)
    pooled.sum().backward()
    torch.testing.assert_close(pooled[-1], torch.ones(4, 2, 2))
