import copy
import pickle

import pytest
import torch
from detectron2.layers import paste_masks_in_image
from detectron2.modeling import detector_postprocess
from detectron2.structures import Boxes, Instances
from helpers import DEVICES, make_random_boxes
from pycocotools import mask as mask_utils

from accurate_rcnn.evaluation.detections import Detections
from accurate_rcnn.modeling.adapters.masks import postprocess_instances
from accurate_rcnn.ops.pasting import paste_masks, paste_masks_locally


def test_pasting_equals_detectron2s():
    masks, boxes, size = torch.rand(70, 28, 28), make_random_boxes(70, 60, 80), (150, 160)
    expected, local = paste_masks_in_image(masks, boxes, size), torch.zeros(70, *size).bool()
    for image, (x, y, pixels) in zip(local, paste_masks_locally(masks, boxes, size), strict=True):
        image[y : y + pixels.shape[0], x : x + pixels.shape[1]] = pixels
    for actual in (paste_masks(masks, boxes, size), local):
        assert (actual != expected).sum() <= 5 and expected.sum() > 10_000


def postprocess_both_ways(count, device="cpu"):
    """Return our and Detectron2's results for the same raw instances, some outside the image."""
    raw = Instances((60, 80), pred_boxes=Boxes(make_random_boxes(count, 80, 30)))
    raw.scores, raw.pred_classes = torch.linspace(1, 0, count), torch.arange(count)
    raw.pred_masks = torch.rand(count, 1, 14, 14)
    actual = postprocess_instances(copy.deepcopy(raw).to(device), (90, 130))
    return actual, detector_postprocess(raw, 90, 130)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [0, 40])
@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x,
        lambda x: x[x.scores > 0.5][1:],
        lambda x: Instances.cat([x, x[:2]]),
        lambda x: Instances(x.image_size, **x.get_fields()),
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
def test_lazy_masks_behave_as_detectron2s(transform, count, device):
    actual, expected = map(transform, postprocess_both_ways(count, device))
    actual = actual.to("cpu")
    assert torch.equal(actual.pred_classes, expected.pred_classes) and len(actual) >= count / 8
    assert actual.pred_masks.dtype == torch.bool
    assert actual.pred_masks.shape == expected.pred_masks.shape
    assert (actual.pred_masks != expected.pred_masks).sum() <= 2


@pytest.mark.parametrize("device", DEVICES)
def test_pasting_on_the_models_device_in_chunks_equals_detectron2s(device, monkeypatch):
    monkeypatch.setattr("accurate_rcnn.modeling.adapters.masks._PIXELS_PER_CHUNK", 7 * 90 * 130)
    actual, expected = (instances[3:] for instances in postprocess_both_ways(40))
    local = actual.get_local_masks()
    local.gpu_probabilities = local.probabilities.to(device)
    local.probabilities = None
    assert actual.pred_masks.is_cpu and not actual.pred_masks.is_pinned()
    assert (actual.pred_masks != expected.pred_masks).sum() <= 2 < expected.pred_masks.sum()


def test_rle_needs_no_full_size_masks_and_follows_edited_ones():
    instances, expected = postprocess_both_ways(40)
    rles = Detections.from_instances(instances).encode_masks((90, 130)).masks
    assert instances.get_local_masks() is not None
    assert (mask_utils.decode(rles).transpose(2, 0, 1) != expected.pred_masks.numpy()).sum() <= 2
    instances.pred_masks[:] = True
    rles = Detections.from_instances(instances).encode_masks((90, 130)).masks
    assert set(mask_utils.area(rles)) == {90 * 130}
