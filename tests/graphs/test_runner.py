import pytest
import torch
from helpers import CUDA_MARKS, compute_relative_error
from models import (
    ADAPTIVE_POOLING,
    CASCADE,
    TRUNK,
    assert_same_padded_detections,
    flatten_gradients,
    make_examples,
    make_model,
)

from accurate_rcnn import collate_examples
from accurate_rcnn.modeling import AccurateRCNN
from accurate_rcnn.runtime.graphs import GraphedDetections, GraphedLosses, runner
from accurate_rcnn.runtime.graphs.signature import ModelSignature


def make_batch(height, width, counts=(3, 2)):
    sizes = [(height, width), (height - 5, width - 7)]
    return collate_examples(make_examples(counts, sizes), min_gt_capacity=1)


def make_models(device, settings=None):
    """The model under test, and the same one on the torch backend."""
    settings = {"MODEL.DEVICE": device} | (settings or {})
    return make_model(settings), make_model(settings | {"MODEL.BACKEND": "torch"})


def assert_same_step(graphed, reference, batch):
    scale = torch.full((), 0.5, device=reference.device)
    actual, expected = graphed(batch, scale).losses, reference.compute_losses(batch)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
    gradients = flatten_gradients(graphed.model, actual), flatten_gradients(reference, expected)
    assert compute_relative_error(*gradients) < 2e-3


@pytest.mark.parametrize("variant", [{}, CASCADE | ADAPTIVE_POOLING])
def test_replays_follow_the_inputs_the_shapes_and_the_weights(device, monkeypatch, variant):
    monkeypatch.setattr(runner, "_MAX_TRAINING_GRAPH_COUNT", 3)
    model, reference = make_models(device, variant)
    graphed = GraphedLosses(model)
    # Smaller, larger, and smaller again; then in a margin, and beyond every bucket.
    sizes = [(64, 96), (96, 128), (64, 96), (96, 64), (64, 64), (96, 128), (64, 160)]
    for index, size in enumerate(sizes):
        assert_same_step(graphed, reference, make_batch(*size, counts=(index % 4, 2)))
        for side in (model, reference):
            side.backbone.fpn_output2.weight.data.mul_(1.05)
            side.backbone.bottom_up.stem.conv1.norm.bias.add_(0.01)
    assert len(graphed.graphs) == 3 and not model.backend_selector.has_failed


@pytest.mark.parametrize("name", ["trunk", "test_vit", "test_convnext"])
def test_a_backbone_that_sees_margins_gets_a_graph_for_each_shape(device, name):
    timm_settings = {
        "MODEL.BACKBONE.NAME": "build_timm_fpn_backbone",
        "MODEL.TIMM.NAME": name,
        "MODEL.TIMM.PRETRAINED": False,
    }
    settings = TRUNK | {"MODEL.FPN.NORM": "GN", "MODEL.FPN.OUT_CHANNELS": 32}
    settings["INPUT.COLOR_JITTER"] = 0.2  # disables the feature cache, which a GPU does not use
    model, reference = make_models(device, settings if name == "trunk" else timm_settings)
    graphed = GraphedLosses(model)
    for size in [(96, 96), (64, 96), (60, 90)]:
        assert_same_step(graphed, reference, make_batch(*size))
    assert {bucket[1:3] for bucket in graphed.buckets.buckets} == {(96, 96), (64, 96)}
    batch = make_batch(64, 96)
    detections = GraphedDetections(model.eval())(batch)
    assert_same_padded_detections(detections, reference.eval().detect(batch))
    assert graphed.graphs and not model.backend_selector.has_failed


def test_detections_survive_later_replays_and_follow_the_models_settings(device):
    model, reference = (side.eval() for side in make_models(device))
    graphed, batches = GraphedDetections(model), [make_batch(64, 96) for _ in range(2)]
    with torch.inference_mode():
        first = graphed(batches[0])
    for actual, batch in zip([first, graphed(batches[1])], batches):
        assert_same_padded_detections(actual, reference.detect(batch))
    model.roi_heads.box_predictor.test_topk_per_image = 7
    assert graphed(batches[0]).scores.shape == (2, 7)
    with model.backbone.register_forward_hook(lambda *_: None):
        assert graphed(batches[0]) is None
    assert graphed(batches[0]) is not None and not model.backend_selector.has_failed


def test_replays_follow_changes_inside_containers_and_helper_objects(device):
    model, batch = make_model({"MODEL.DEVICE": device}).eval(), make_batch(64, 96)
    graphed, rpn = GraphedDetections(model), model.proposal_generator
    previous = graphed(batch)
    for change in (
        lambda: rpn.post_nms_topk.update({False: 5}),
        lambda: setattr(rpn.box2box_transform, "weights", (0.1, 0.1, 0.2, 0.2)),
    ):
        change()
        actual = graphed(batch)
        assert_same_padded_detections(actual, model.detect(batch))
        assert not torch.allclose(actual.boxes, previous.boxes, atol=0.1)
        previous = actual
    assert graphed.graphs and not model.backend_selector.has_failed


@pytest.mark.parametrize(
    "change",
    [
        lambda rpn: rpn.anchor_matcher.thresholds.__setitem__(1, 0.05),
        lambda rpn: rpn.anchor_matcher.labels.append(1),
        lambda rpn: setattr(rpn.anchor_matcher, "power", 2.0),
        lambda rpn: setattr(rpn.box_loss, "beta", 0.5),
        lambda rpn: rpn.loss_weight.update(loss_rpn_cls=3.0),
        lambda rpn: rpn.rpn_head.conv.bias.requires_grad_(False),
    ],
)
def test_the_signature_covers_nested_state(change):
    model = make_model()
    signature = ModelSignature(model)
    assert signature.is_current() and ModelSignature(model).constants == signature.constants
    change(model.proposal_generator)
    assert not signature.is_current() and ModelSignature(model).constants != signature.constants


def test_assigning_equal_values_keeps_the_graph_and_later_changes_are_seen(device):
    model, batch = make_model({"MODEL.DEVICE": device}).eval(), make_batch(64, 96)
    graphed, rpn = GraphedDetections(model), model.proposal_generator
    assert graphed(batch).is_valid.sum() > 6
    graphs = list(graphed.graphs.values())
    rpn.post_nms_topk, rpn.nms_thresh = dict(rpn.post_nms_topk), rpn.nms_thresh + 0.0
    graphed(batch)
    assert [id(entry) for entry in graphed.graphs.values()] == [id(entry) for entry in graphs]
    rpn.post_nms_topk[False] = 1
    assert 0 < graphed(batch).is_valid.sum() <= 6


class ScaledReLU(torch.nn.Module):
    call_count = 0

    def __init__(self, counts_calls):
        super().__init__()
        self.counts_calls = counts_calls

    def supports_capture(self):
        return True

    def forward(self, x):
        if self.counts_calls:
            self.call_count += 1
        return x.relu() * 0.5


@pytest.mark.parametrize("counts_calls", [False, True])
def test_a_declared_layer_is_captured_unless_it_changes_its_attributes(device, counts_calls):
    model, batch = make_model({"MODEL.DEVICE": device}).eval(), make_batch(64, 96)
    model.roi_heads.box_head.fc_relu1 = ScaledReLU(counts_calls)
    graphed = GraphedDetections(model)
    detections = graphed(batch)
    assert graphed.is_usable() != counts_calls and (detections is None) == counts_calls
    if not counts_calls:
        assert_same_padded_detections(detections, model.detect(batch))


def test_freezing_parameters_takes_effect(device):
    model, reference = make_models(device)
    graphed = GraphedLosses(model)
    assert_same_step(graphed, reference, make_batch(64, 96))
    for side in (model, reference):
        side.backbone.bottom_up.requires_grad_(False)
    assert_same_step(graphed, reference, make_batch(64, 96))
    assert len(graphed.graphs) == 1


def test_training_and_validation_graphs_leave_each_other_intact(device):
    model, reference = make_models(device)
    graphed, batch = GraphedLosses(model), make_batch(64, 96)
    for _ in range(2):
        assert_same_step(graphed, reference, batch)
        detections = GraphedDetections(model.eval())(batch)
        assert_same_padded_detections(detections, reference.eval().detect(batch))
        model.train(), reference.train()
    assert_same_step(graphed, reference, batch)


def test_a_later_capture_that_fails_is_repeated_after_a_warm_up(device, monkeypatch):
    model, reference = make_models(device)
    graphed, capture = GraphedLosses(model), runner.CaptureContext.capture
    assert_same_step(graphed, reference, make_batch(96, 128))

    def fail_once(context, function):
        monkeypatch.setattr(runner.CaptureContext, "capture", capture)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(runner.CaptureContext, "capture", fail_once)
    for size in ((64, 96), (96, 128), (64, 96)):
        assert_same_step(graphed, reference, make_batch(*size))
    assert len(graphed.graphs) == 2 and not model.backend_selector.has_failed


@pytest.mark.parametrize("fault", ["error", "stale replay"])
def test_a_failed_graph_falls_back_to_the_torch_backend(device, monkeypatch, caplog, fault):
    capture = runner.CaptureContext.capture

    def capture_wrongly(context, function):
        graph = capture(context, function)
        if fault == "error":
            raise RuntimeError("operation not permitted when stream is capturing")
        outputs = graph.replay()
        torch._foreach_zero_(list(outputs.gradients.values()))
        graph.replay = lambda: outputs
        return graph

    monkeypatch.setattr(runner.CaptureContext, "capture", capture_wrongly)
    model, reference = make_models(device)
    assert_same_step(GraphedLosses(model), reference, make_batch(64, 96))
    assert model.backend.name == "torch" and "MODEL.BACKEND torch" in caplog.text


@pytest.mark.parametrize("gpu", [pytest.param("cuda", marks=CUDA_MARKS)])
def test_the_run_goes_on_after_cuda_invalidates_a_capture(gpu, monkeypatch, caplog):
    compute_pyramid = AccurateRCNN._compute_pyramid

    def read_on_host(model, batch):
        batch.image_sizes.tolist()
        return compute_pyramid(model, batch)

    monkeypatch.setattr(AccurateRCNN, "_compute_pyramid", read_on_host)
    model, reference = make_models(gpu)
    assert_same_step(GraphedLosses(model), reference, make_batch(64, 96))
    assert model.backend.name == "torch" and "MODEL.BACKEND torch" in caplog.text
