import math

import pytest
import torch
from helpers import make_random_boxes
from torchvision.ops import box_iou

from accurate_rcnn.layers import pairwise_eiou
from accurate_rcnn.ops.labels import sample_labels
from accurate_rcnn.structures.padded import pad_tensors


@pytest.mark.parametrize("power", [0.0, 0.5])
def test_overlaps_equal_the_dense_matrices(backend, power):
    # Integer coordinates give ties.
    objects = [make_random_boxes(count, 60).round() for count in (9, 4, 0)]
    gt_boxes, counts = pad_tensors(objects, 16), torch.tensor([9, 4, 0])
    boxes = make_random_boxes(3 * 700, 60).round().view(3, -1, 4)
    overlaps = backend.find_overlaps(gt_boxes, counts, boxes, power, floor=0.0)
    gt_indices = backend.assign_objects(gt_boxes, counts, boxes)
    for image in range(2):
        ious = box_iou(objects[image], boxes[image])
        assert torch.equal(overlaps.iou[image], ious.amax(0))
        assert torch.equal(gt_indices[image], ious.argmax(0))
        assert torch.equal(overlaps.is_best[image], (ious == ious.amax(1, keepdim=True)).any(0))
        eious = pairwise_eiou(objects[image], boxes[image], power)
        torch.testing.assert_close(overlaps.eiou[image], eious.amax(0))
    assert not any(field[2].any() for field in (*overlaps, gt_indices))


def run_greedy_nms(boxes, scores, threshold, power):
    """The kept indices into the flattened groups, best first."""
    kept = []
    for group, (group_boxes, group_scores) in enumerate(zip(boxes.cpu(), scores.cpu())):
        overlaps, survivors = pairwise_eiou(group_boxes, group_boxes, power), []
        for index in group_scores.argsort(descending=True).tolist():
            if (
                group_scores[index] > -math.inf
                and not (overlaps[survivors, index] > threshold).any()
            ):
                survivors.append(index)
        kept += [group * len(group_scores) + index for index in survivors]
    return sorted(kept, key=scores.flatten().tolist().__getitem__, reverse=True)


@pytest.mark.parametrize("power", [0.0, 0.5])
@pytest.mark.parametrize("limit", [20, 7000])
def test_nms_equals_the_greedy_loop(backend, power, limit):
    size = 2000 if torch.get_default_device().type == "cuda" else 140
    boxes = make_random_boxes(6 * size, 40, 40).view(2, 3, size, 4)
    scores = torch.randperm(6 * size).float().view(2, 3, size)
    scores[0, 0, ::3] = scores[0, 1, 1:] = scores[1, 2] = -math.inf
    indices, is_valid = backend.select_by_nms(boxes, scores, 0.4, power, limit)
    assert indices.shape == is_valid.shape == (2, limit)
    for image in range(2):
        expected = run_greedy_nms(boxes[image], scores[image], 0.4, power)[:limit]
        assert indices[image, : len(expected)].tolist() == expected
        assert is_valid[image].sum() == len(expected)


def test_nms_of_a_long_chain_keeps_every_second_box(backend):
    left = torch.arange(100.0)
    boxes = torch.stack([left, 0 * left, left + 10, 0 * left + 10], 1)
    indices, is_valid = backend.select_by_nms(boxes[None, None], -left[None, None], 0.7, 0.0, 100)
    assert indices[is_valid].tolist() == list(range(0, 100, 2))


@pytest.mark.parametrize("valid_count", [0, 3])
def test_map_rows_gives_each_valid_row_its_own_result(backend, valid_count):
    rows, is_valid = torch.randn(2, 4, 3), torch.randperm(8).view(2, 4) < valid_count
    (sums,) = backend.map_rows(lambda x: [x.sum(1)], is_valid, rows)
    assert sums.shape == (2, 4) and torch.equal(sums[is_valid], rows.sum(2)[is_valid])


@pytest.mark.parametrize(
    ("counts", "expected"),
    [((50, 50), (4, 12)), ((2, 50), (2, 14)), ((50, 3), (4, 3)), ((0, 0), (0, 0))],
)
def test_labels_are_sampled_uniformly_within_stocks_quotas(counts, expected):
    labels = torch.tensor([1] * counts[0] + [0] * counts[1] + [-1] * 5).expand(3000, -1)
    indices, sampled = sample_labels(labels, 16, 0.25)
    padding = [-1] * (16 - sum(expected))
    assert (sampled == torch.tensor([1] * expected[0] + [0] * expected[1] + padding)).all()
    assert (labels.gather(1, indices) == sampled)[sampled >= 0].all()
    assert all(len(set(row)) == sum(expected) for row in indices[:, : sum(expected)].tolist())
    frequencies = indices[sampled >= 0].bincount(minlength=sum(counts)) / 3000
    uniform = [
        sample_count / count for count, sample_count in zip(counts, expected) for _ in range(count)
    ]
    assert frequencies.tolist() == pytest.approx(uniform, abs=0.04)
