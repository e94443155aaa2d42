"""Replaced components and overridden methods must take effect, and must disable CUDA graphs."""

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.modeling.matcher import Matcher
from detectron2.utils.events import EventStorage
from helpers import DEVICES
from models import CASCADE, make_config, make_examples, make_model

from accurate_rcnn import UserError, collate_examples
from accurate_rcnn.graphs.eligibility import find_obstacle
from accurate_rcnn.modeling import AccurateRCNN


def run_both_modes(model, examples):
    with torch.no_grad():
        results = model.eval()(examples)
    with EventStorage():
        losses = model.train()(examples)
    del losses["loss_mask"]  # whose targets the padded path resamples
    return losses, [result["instances"].scores for result in results]


@pytest.mark.parametrize(
    ("path", "method"),
    [
        ("", "preprocess_image"),
        ("", "compute_losses"),
        ("", "detect"),
        ("backbone", "forward"),
        ("proposal_generator", "forward"),
        ("proposal_generator", "label_and_sample_anchors"),
        ("proposal_generator", "losses"),
        ("proposal_generator", "predict_proposals"),
        ("proposal_generator.rpn_head", "forward"),
        ("proposal_generator.anchor_generator", "forward"),
        ("proposal_generator.anchor_matcher", "match_boxes"),
        ("roi_heads", "forward"),
        ("roi_heads", "label_and_sample_proposals"),
        ("roi_heads", "_forward_box"),
        ("roi_heads", "_forward_mask"),
        ("roi_heads.proposal_matcher", "__call__"),
        ("roi_heads.box_pooler", "forward"),
        ("roi_heads.box_head", "forward"),
        ("roi_heads.box_predictor", "losses"),
        ("roi_heads.box_predictor", "predict_probs"),
        ("roi_heads.mask_head", "forward"),
        ("roi_heads.mask_head", "layers"),
    ],
)
def test_an_overridden_method_runs_and_gives_the_same_results(path, method):
    model, examples, calls = make_model(), make_examples((3, 2)), []
    assert find_obstacle(model) is None
    expected, component = run_both_modes(model, examples), model
    for name in filter(None, path.split(".")):
        component = getattr(component, name)
    base = type(component)

    def record_call(self, *args, **kwargs):
        calls.append(method)
        return getattr(base, method)(self, *args, **kwargs)

    component.__class__ = type("Custom", (base,), {method: record_call})
    torch.testing.assert_close(run_both_modes(model, examples), expected, atol=1e-4, rtol=1e-4)
    assert calls and find_obstacle(model)


def test_a_hook_on_any_module_runs():
    examples = make_examples((3, 2))
    model = make_model()
    # Containers, and the poolers that only stock's `forward` uses, are never called.
    unused = torch.nn.ModuleList, torch.nn.ReLU
    names = [
        name
        for name, module in model.named_modules()
        if not isinstance(module, unused)
        and not any(word in name for word in ("bottom_up.", "level_poolers", "cell_", "frm.paths"))
    ]
    uncalled = []
    for name in names:
        calls = []
        with model.get_submodule(name).register_forward_hook(lambda *_, x=calls: x.append(1)):
            assert find_obstacle(model)
            with torch.no_grad():
                model.eval()(examples[:1])
        uncalled += [name] * (not calls)
    assert len(names) > 30 and uncalled == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "stock",
    [
        {"MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone"},
        {"MODEL.PROPOSAL_GENERATOR.NAME": "RPN"},
        {"MODEL.ROI_HEADS.NAME": "StandardROIHeads"},
    ],
)
def test_a_model_with_a_stock_component_takes_padded_batches(device, stock):
    cfg, examples = make_config({"MODEL.DEVICE": device}), make_examples((3, 2))
    cfg.merge_from_list(list(*stock.items()))
    model, batch = build_model(cfg), collate_examples(examples)
    assert isinstance(model, AccurateRCNN) and find_obstacle(model)
    with EventStorage():
        torch.testing.assert_close(model.compute_losses(batch), model(examples), atol=1e-4, rtol=0)
    detections, expected = model.eval().detect(batch), model.inference(examples, None, False)
    torch.testing.assert_close(detections.scores[0, : len(expected[0])], expected[0].scores)
    assert not model.backend_selector.has_failed


def test_eiou_rpn_accepts_a_stock_matcher():
    model, examples = make_model(CASCADE | {"MODEL.EIOU.MATCH_ON": False}), make_examples((3, 2))
    expected = model.compute_losses(collate_examples(examples))
    model.proposal_generator.anchor_matcher = Matcher([0.3, 0.7], [0, -1, 1], True)
    torch.testing.assert_close(model.compute_losses(collate_examples(examples)), expected)


def test_no_module_has_an_instance_forward_or_a_stale_list():
    model = make_model()
    modules = set(model.modules())
    assert not any("forward" in vars(module) for module in modules)
    assert modules >= {*model.backbone.lateral_convs, *model.roi_heads.mask_head.conv_norm_relus}


def test_a_backend_that_cannot_run_on_the_device_is_an_error():
    model = make_model({"MODEL.BACKEND": "cpu"}).to("meta")
    with pytest.raises(UserError, match=r"MODEL\.BACKEND cpu"):
        model.compute_losses(collate_examples(make_examples()))
