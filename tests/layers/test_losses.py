import math

import pytest
import torch
from helpers import make_random_boxes
from torchvision.ops import (
    box_iou,
    complete_box_iou_loss,
    distance_box_iou_loss,
    generalized_box_iou_loss,
)

from accurate_rcnn.layers import aiou_loss, iou_loss
from accurate_rcnn.ops.losses import ciou_loss, diou_loss, giou_loss


def compute_reference_aiou(boxes, targets, alpha):
    iou_complement = 1 - box_iou(boxes, targets).diag()
    (w, h), (true_w, true_h) = ((b[:, 2:] - b[:, :2]).T for b in (boxes, targets))
    v = 4 / math.pi**2 * (torch.atan(true_w / true_h) - torch.atan(w / h)) ** 2
    # DIoU is 1 - IoU + rho^2 / c^2.
    return distance_box_iou_loss(boxes, targets) + alpha * v / (iou_complement + alpha * v)


@pytest.mark.parametrize(
    ("loss_function", "reference_function"),
    [
        (aiou_loss, lambda a, b: compute_reference_aiou(a, b, 0.1)),
        (lambda a, b: aiou_loss(a, b, alpha=0.7), lambda a, b: compute_reference_aiou(a, b, 0.7)),
        (iou_loss, lambda a, b: 1 - box_iou(a, b).diag()),
        (giou_loss, generalized_box_iou_loss),
        (diou_loss, distance_box_iou_loss),
        (ciou_loss, complete_box_iou_loss),
    ],
)
def test_values_and_gradients_follow_the_formula(loss_function, reference_function):
    boxes, targets = (
        make_random_boxes(200, 50).double().requires_grad_(),
        make_random_boxes(200, 50).double(),
    )
    actual, expected = loss_function(boxes, targets), reference_function(boxes, targets)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), boxes) for x in (actual, expected)))


@pytest.mark.parametrize("loss", [aiou_loss, iou_loss])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_degenerate_boxes_give_finite_values_and_gradients(loss, dtype):
    cases = torch.tensor([[0, 0, 8, 8], [50, 50, 60, 70], [0, 4, 8, 4], [4, 0, 4, 8], [3, 3, 3, 3]])
    boxes = cases.repeat_interleave(5, 0).to(dtype).requires_grad_()
    values = loss(boxes, cases.repeat(5, 1).to(dtype))
    values.sum().backward()
    assert values.isfinite().all() and boxes.grad.isfinite().all()
    assert values[0] == 0


def test_reductions():
    boxes, targets = make_random_boxes(6), make_random_boxes(6)
    losses = aiou_loss(boxes, targets)
    torch.testing.assert_close(aiou_loss(boxes, targets, reduction="sum"), losses.sum())
    torch.testing.assert_close(aiou_loss(boxes, targets, reduction="mean"), losses.mean())
    assert aiou_loss(boxes[:0], targets[:0], reduction="mean") == 0
    with pytest.raises(ValueError, match="reduction"):
        aiou_loss(boxes, targets, reduction="total")
