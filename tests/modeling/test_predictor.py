import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from detectron2.modeling import FastRCNNOutputLayers, build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from helpers import build_tiny_config, make_random_boxes
from torchvision.ops import box_iou

from accurate_rcnn.modeling import AccurateOutputLayers

SIZE = (50, 60)


def build_predictors(*overrides):
    """Return an `AccurateOutputLayers` and a stock predictor with the same random weights."""
    cfg = build_tiny_config("MODEL.ROI_HEADS.NUM_CLASSES", 3, *overrides)
    predictor, stock = (
        predictor_class(cfg, ShapeSpec(channels=8))
        for predictor_class in (AccurateOutputLayers, FastRCNNOutputLayers)
    )
    for parameter in predictor.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    stock.load_state_dict(predictor.state_dict(), strict=False)
    return predictor, stock


def make_rois(count):
    return Instances(
        SIZE, proposal_boxes=Boxes(make_random_boxes(count, 12, 15) + torch.tensor([0, 0, 35, 35]))
    )


@pytest.mark.parametrize("agnostic", [False, True])
def test_the_quality_loss_equals_a_plain_loop_and_has_no_box_gradient(agnostic):
    predictor, stock = build_predictors("MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", agnostic)
    background, labelled, features = make_rois(4), make_rois(12), torch.randn(16, 8)
    background.gt_classes, labelled.gt_classes = torch.full((4,), 3), torch.randint(4, (12,))
    labelled.gt_boxes = make_rois(12).proposal_boxes
    with EventStorage():
        loss = predictor.losses(predictor(features), [background, labelled])["loss_quality"]

    boxes = stock.predict_boxes(stock(features[4:]), [labelled])[0].view(12, -1, 4)
    expected = 0
    for index, label in enumerate(labelled.gt_classes.tolist()):
        if label < 3:
            box = boxes[index, 0 if agnostic else label]
            overlap = box_iou(box[None], labelled.gt_boxes.tensor[index, None]).item()
            quality = predictor.quality(features[4 + index]).sigmoid()
            expected += F.binary_cross_entropy(quality, torch.tensor([max(2 * overlap - 1, 0.0)]))
    torch.testing.assert_close(loss, expected / 16)
    loss.backward()
    assert predictor.bbox_pred.weight.grad is None and predictor.quality.weight.grad.any()


def test_scores_are_the_stock_ones_times_the_root_of_the_quality():
    (predictor, stock), features, proposals = (
        build_predictors(),
        torch.randn(9, 8),
        [make_rois(5), make_rois(4)],
    )
    actual = predictor.predict_probs(predictor(features), proposals)
    baseline = torch.cat(stock.predict_probs(stock(features), proposals))
    assert [len(scores) for scores in actual] == [5, 4]
    torch.testing.assert_close(
        torch.cat(actual), baseline * predictor.quality(features).sigmoid().sqrt()
    )


@torch.no_grad()
def test_voted_boxes_stay_inside_and_do_not_depend_on_the_score_threshold():
    (predictor, _), features, proposals = build_predictors(), torch.randn(60, 8), [make_rois(60)]

    def detect():
        return predictor.inference(predictor(features), proposals)[0][0]

    voted = detect()
    predictor.test_score_thresh = float(voted.scores[1]) - 1e-6
    torch.testing.assert_close(detect().pred_boxes.tensor, voted.pred_boxes.tensor[:2])
    predictor.test_score_thresh, predictor.vote_threshold = 0.05, 0
    baseline = detect()
    assert baseline.scores.equal(voted.scores)
    assert (baseline.pred_boxes.tensor - voted.pred_boxes.tensor).abs().max() > 1
    assert (voted.pred_boxes.tensor[:, 2:] < torch.tensor(SIZE[::-1]) + 1e-4).all()


@pytest.mark.parametrize(("is_enabled", "expected"), [(False, (0.7, 0.7)), (True, (0.6, 0.8))])
def test_eiou_shifts_the_rpns_thresholds_only_where_it_is_on(is_enabled, expected):
    cfg = build_tiny_config("MODEL.EIOU.MATCH_ON", is_enabled, "MODEL.EIOU.NMS_ON", is_enabled)
    rpn = build_model(cfg).proposal_generator
    assert (rpn.anchor_matcher.thresholds[-2], rpn.nms_thresh) == pytest.approx(expected)
