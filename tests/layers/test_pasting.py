import torch
from detectron2.layers import paste_masks_in_image
from helpers import make_random_boxes

from accurate_rcnn.ops.pasting import paste_masks, paste_masks_locally


def test_pasting_equals_detectron2s():
    masks, boxes, size = torch.rand(70, 28, 28), make_random_boxes(70, 60, 80), (150, 160)
    expected, local = paste_masks_in_image(masks, boxes, size), torch.zeros(70, *size).bool()
    for image, (x, y, pixels) in zip(local, paste_masks_locally(masks, boxes), strict=True):
        image[y : y + pixels.shape[0], x : x + pixels.shape[1]] = pixels
    for actual in (paste_masks(masks, boxes, size), local):
        assert (actual != expected).sum() <= 5 and expected.sum() > 10_000
