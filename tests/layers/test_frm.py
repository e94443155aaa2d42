import torch
import torch.nn.functional as F

from accurate_rcnn.layers import FeatureReassignment


def test_frm_equals_plain_pooling_and_upsampling():
    module, reduced = FeatureReassignment(8, 4, (14, 14)), torch.randn(3, 4, 14, 14)
    assert not module(reduced).any()
    torch.nn.init.normal_(module.offset.weight)
    branch_outputs = [module.local(reduced).relu()]
    for path, size in zip(module.paths, [(14, 1), (1, 14), (2, 2), (5, 5)]):
        context = path.conv(F.adaptive_avg_pool2d(reduced, size)).relu()
        branch_outputs.append(F.interpolate(context, (14, 14), mode="bilinear"))
    torch.testing.assert_close(
        module(reduced), module.offset(torch.cat(branch_outputs, 1)), atol=1e-4, rtol=1e-4
    )
