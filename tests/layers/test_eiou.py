import math

import pytest
import torch
from helpers import DEVICES, make_random_boxes
from torchvision.ops import batched_nms, box_iou

from accurate_rcnn.layers import eiou_nms, pairwise_eiou


def compute_reference_eiou(reference, box, power):
    x1, y1, x2, y2 = reference
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    left, right, top, bottom = x - x1, x2 - x, y - y1, y2 - y
    if min(left, right, top, bottom) <= 0:
        return 0.0
    intersection = (min(x2, box[2]) - max(x1, box[0])) * (min(y2, box[3]) - max(y1, box[1]))
    union = (x2 - x1) * (y2 - y1) + (box[2] - box[0]) * (box[3] - box[1]) - intersection
    squared = min(left, right) / max(left, right) * min(top, bottom) / max(top, bottom)
    return intersection / union * math.sqrt(squared) ** power


@pytest.mark.parametrize("power", [0.5, 1.0, 2.0])
def test_eiou_equals_the_formula(power):
    first, second = make_random_boxes(30, 60).double(), make_random_boxes(40, 60).double()
    expected = [
        [compute_reference_eiou(a, b, power) for b in second.tolist()] for a in first.tolist()
    ]
    torch.testing.assert_close(pairwise_eiou(first, second, power), first.new_tensor(expected))


def test_power_zero_is_iou():
    first, second = make_random_boxes(30), make_random_boxes(40)
    assert torch.equal(pairwise_eiou(first, second, 0), box_iou(first, second))


def test_eiou_passes_gradcheck():
    first, second = (make_random_boxes(5, 40).double().requires_grad_() for _ in range(2))
    assert torch.autograd.gradcheck(pairwise_eiou, (first, second))


def test_eiou_prefers_the_centred_box_of_the_papers_example():
    gt_boxes = torch.tensor([[0.0, 0, 100, 100]])
    boxes = torch.tensor([[0.0, 0, 120.4, 120.4], [10, 10, 90, 90]])
    assert box_iou(gt_boxes, boxes)[0].tolist() == pytest.approx([0.69, 0.64], abs=0.005)
    off_centre, centred = pairwise_eiou(gt_boxes, boxes)[0]
    assert off_centre < centred


def test_empty_degenerate_and_half_precision_input():
    assert pairwise_eiou(torch.zeros(0, 4), make_random_boxes(3)).shape == (0, 3)
    assert pairwise_eiou(torch.zeros(1, 4), torch.zeros(1, 4)).item() == 0
    large = torch.tensor([[0, 0, 1200, 1200]], dtype=torch.float16)
    assert pairwise_eiou(large, large).item() == 1


def run_greedy_nms(boxes, scores, threshold, power):
    overlaps, kept = pairwise_eiou(boxes, boxes, power), []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not (overlaps[kept, index] > threshold).any():
            kept.append(index)
    return kept


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [0, 1, 50, 2000])
@pytest.mark.parametrize(("threshold", "power"), [(0.7, 1), (0.3, 0.5), (0.5, 0), (0, 1), (1, 1)])
def test_nms_equals_the_greedy_loop(device, count, threshold, power):
    # Integer values give tied scores, equal boxes, and overlaps exactly at the threshold.
    boxes, scores = (
        make_random_boxes(count, 30, 25).round() + 5000,
        torch.randint(50, (count,)).float(),
    )
    boxes[::17, 2] = boxes[::17, 0]
    kept = eiou_nms(boxes.to(device), scores.to(device), threshold, power)
    assert kept.tolist() == run_greedy_nms(boxes, scores, threshold, power)


def test_nms_of_a_long_chain_keeps_every_second_box():
    left = torch.arange(1000.0)
    boxes = torch.stack([left, 0 * left, left + 10, 0 * left + 10], 1)
    assert eiou_nms(boxes, -left, 0.7, power=0).tolist() == list(range(0, 1000, 2))


def test_nms_with_groups_and_a_limit_equals_torchvision():
    boxes, scores, groups = make_random_boxes(3000, 40), torch.rand(3000), torch.randint(4, (3000,))
    expected = batched_nms(boxes.double(), scores.double(), groups, 0.7)[:900]
    assert torch.equal(eiou_nms(boxes, scores, 0.7, 0, groups, limit=900), expected)
