"""Replaced components and overridden methods must take effect, and must disable CUDA graphs."""

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.modeling.matcher import Matcher
from detectron2.utils.events import EventStorage
from helpers import DEVICES
from models import CASCADE, assert_same_padded_detections, make_config, make_examples, make_model

from accurate_rcnn import UserError, collate_examples
from accurate_rcnn.modeling import AccurateOutputLayers, AccurateRCNN, FRMROIHeads
from accurate_rcnn.runtime.capabilities import can_run_padded, get_capture_blocker
from accurate_rcnn.structures.limits import DetectionLimits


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
    assert get_capture_blocker(model) is None
    expected, component = run_both_modes(model, examples), model
    for name in filter(None, path.split(".")):
        component = getattr(component, name)
    base = type(component)

    def record_call(self, *args, **kwargs):
        calls.append(method)
        return getattr(base, method)(self, *args, **kwargs)

    component.__class__ = type("Custom", (base,), {method: record_call})
    torch.testing.assert_close(run_both_modes(model, examples), expected, atol=1e-4, rtol=1e-4)
    assert calls and get_capture_blocker(model)


class LossPredictor(AccurateOutputLayers):
    def losses(self, predictions, proposals):
        return super().losses(predictions, proposals) | {"loss_extra": predictions[0].mean()}


class LossHeads(FRMROIHeads):
    def forward(self, images, features, proposals, targets=None):
        results, losses = super().forward(images, features, proposals, targets)
        return results, losses | ({"loss_extra": features["p2"].mean()} if self.training else {})

    def supports_padding(self):
        return not self.training and super().supports_padding()


@pytest.mark.parametrize(
    ("path", "subclass"), [("roi_heads.box_predictor", LossPredictor), ("roi_heads", LossHeads)]
)
def test_a_head_that_only_adds_a_loss_is_padded_in_inference(path, subclass):
    model, examples = make_model(), make_examples((3, 2))
    _, expected = run_both_modes(model, examples)
    model.get_submodule(path).__class__ = subclass
    losses, scores = run_both_modes(model, examples)
    torch.testing.assert_close(scores, expected, atol=0, rtol=0)
    assert "loss_extra" in losses and not can_run_padded(model) and can_run_padded(model.eval())


def test_a_declaration_covers_its_own_class_and_no_hook():
    model = make_model().eval()
    heads = model.roi_heads
    heads.__class__ = LossHeads
    assert can_run_padded(model) and "LossHeads" in get_capture_blocker(model)
    heads.__class__ = declared = type(
        "Declared", (LossHeads,), {"supports_capture": lambda _: True}
    )
    assert get_capture_blocker(model) is None
    with heads.register_forward_hook(lambda *_: None):
        assert not can_run_padded(model)
    heads.__class__ = type("Undeclared", (declared,), {})
    assert can_run_padded(model) and "Undeclared" in get_capture_blocker(model)
    heads.__class__ = type("Overriding", (declared,), {"_forward_box": lambda *_: None})
    assert not can_run_padded(model)


@pytest.mark.parametrize("method", ["detect", "compute_losses"])
def test_a_declared_model_gets_no_graph_that_would_skip_its_override(method):
    model, members = make_model(), {"supports_capture": lambda _: True}
    model.__class__ = type("Declared", (AccurateRCNN,), members)
    assert get_capture_blocker(model) is None
    model.__class__ = type("Overriding", (AccurateRCNN,), members | {method: lambda *_: None})
    assert method in get_capture_blocker(model)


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
            assert get_capture_blocker(model)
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
    assert isinstance(model, AccurateRCNN) and get_capture_blocker(model)
    with EventStorage():
        torch.testing.assert_close(model.compute_losses(batch), model(examples), atol=1e-4, rtol=0)
    detections, expected = model.eval().detect(batch), model.inference(examples, None, False)
    torch.testing.assert_close(detections.scores[0, : len(expected[0])], expected[0].scores)
    assert not model.backend_selector.has_failed


@pytest.mark.parametrize("has_hook", [False, True])
def test_limits_apply_to_one_call_and_never_modify_the_model(has_hook):
    counts = {f"MODEL.RPN.{name}_NMS_TOPK_TEST": 320 for name in ("PRE", "POST")}
    settings = {"TEST.DETECTIONS_PER_IMAGE": 40, "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.1}
    model, batch = make_model().eval(), collate_examples(make_examples())
    predictor, thresholds = model.roi_heads.box_predictor, []
    hooked = model.roi_heads if has_hook else predictor  # the first disables the padded path
    hooked.register_forward_hook(lambda *_: thresholds.append(predictor.test_score_thresh))
    actual = model.detect(batch, DetectionLimits(0.1, 40))
    assert_same_padded_detections(actual, make_model(counts | settings).eval().detect(batch))
    assert thresholds == [0.05] and model.detect(batch).scores.shape == (2, 20)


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
