import pytest
import torch
from helpers import DEVICES, make_random_boxes
from torchvision.ops import box_iou

from accurate_rcnn.ops import voting


def vote_in_one_image(boxes, classes, candidates, scores, threshold):
    by_class = candidates.transpose(0, 1).expand(scores.shape[1], -1, -1)
    inputs = boxes, classes, by_class, scores.T
    return voting.vote_boxes(*(tensor[None] for tensor in inputs), threshold)[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("boxes_per_roi", [1, 3])
@pytest.mark.parametrize("count", [0, 1, 25])
def test_voting_equals_a_plain_loop(monkeypatch, device, boxes_per_roi, count):
    monkeypatch.setattr(voting, "_PAIRS_PER_CHUNK", 700)
    candidates, scores = (
        make_random_boxes(100 * boxes_per_roi, 10, 40).view(100, -1, 4),
        torch.rand(100, 3),
    )
    classes = torch.randint(3, (count,))
    kept = candidates[torch.arange(count), classes % boxes_per_roi]
    expected = torch.zeros(count, 4)
    for index, (box, label) in enumerate(zip(kept, classes)):
        voters = candidates[:, label % boxes_per_roi]
        weights = scores[:, label] * (box_iou(box[None], voters)[0] - 0.5).clamp(min=0)
        expected[index] = weights @ voters / weights.sum()
    assert count < 25 or (expected - kept).abs().max() > 1
    inputs = (tensor.to(device) for tensor in (kept, classes, candidates, scores))
    torch.testing.assert_close(vote_in_one_image(*inputs, 0.5).cpu(), expected, atol=1e-4, rtol=0)


def test_degenerate_boxes_are_unchanged_and_nan_candidates_are_ignored():
    kept = torch.tensor([[0.0, 0, 10, 10], [5, 5, 5, 9]])
    candidates = torch.cat([kept, torch.full((1, 4), torch.nan)])[:, None]
    scores = torch.tensor([[0.9], [0.5], [torch.nan]])
    assert vote_in_one_image(kept, torch.tensor([0, 0]), candidates, scores, 0.7).equal(kept)
