import pytest
import torch
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes
from helpers import DEVICES, make_random_boxes
from torchvision.ops import box_iou

from accurate_rcnn.layers import pairwise_eiou
from accurate_rcnn.modeling import EIoUMatcher

MATCHER_ARGUMENTS = [0.3, 0.7], [0, -1, 1], True


def make_anchors():
    strides = [4, 8, 16, 32]
    generator = DefaultAnchorGenerator(
        sizes=[[8 * s] for s in strides], aspect_ratios=[[0.5, 1, 2]], strides=strides, offset=0
    )
    return Boxes.cat(generator([torch.empty(1, 1, 192 // s, 256 // s) for s in strides])).tensor


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("power", [0, 0.5, 1])
@pytest.mark.parametrize(("count", "max_side"), [(1, 80), (8, 150), (20, 4), (300, 40)])
@pytest.mark.parametrize("shuffled", [False, True])
def test_equals_the_stock_matcher_on_dense_matrices(device, power, count, max_side, shuffled):
    objects, boxes = make_random_boxes(count, 150, max_side).to(device), make_anchors().to(device)
    boxes = boxes[torch.randperm(len(boxes))] if shuffled else boxes
    ious, eious = box_iou(objects, boxes), pairwise_eiou(objects, boxes, power)
    expected_matches, best = Matcher([2.0], [0, 1], True)(ious)  # no IoU reaches 2
    positive = (best == 1) | (eious.amax(0) >= 0.7)
    expected = torch.where(positive, 1, torch.where(ious.amax(0) < 0.3, 0, -1))

    matches, labels = EIoUMatcher(*MATCHER_ARGUMENTS, power).match_boxes(objects, boxes)
    assert torch.equal(labels.long(), expected)
    assert torch.equal(matches[labels == 1], expected_matches[labels == 1])


def test_a_thin_box_is_matched_by_iou():
    thin, boxes = torch.tensor([[40.5, 20, 43.5, 80]]), make_anchors()
    assert not pairwise_eiou(thin, boxes).any()
    labels = EIoUMatcher(*MATCHER_ARGUMENTS).match_boxes(thin, boxes)[1]
    assert torch.equal(labels, Matcher(*MATCHER_ARGUMENTS)(box_iou(thin, boxes))[1])
    assert 0 < (labels == 1).sum() < 100


def test_a_small_box_keeps_all_anchors_that_tie_by_iou():
    small, boxes = torch.tensor([[41.0, 30, 53, 42]]), make_anchors()
    labels = EIoUMatcher(*MATCHER_ARGUMENTS).match_boxes(small, boxes)[1]
    assert torch.equal(labels, Matcher(*MATCHER_ARGUMENTS)(box_iou(small, boxes))[1])
    assert 1 < (labels == 1).sum() < 200


@pytest.mark.parametrize("objects", [torch.zeros(0, 4), torch.tensor([[5000.0, 5000, 5010, 5010]])])
def test_without_an_overlapping_object_all_anchors_are_negative(objects):
    assert not EIoUMatcher(*MATCHER_ARGUMENTS).match_boxes(objects, make_anchors())[1].any()
