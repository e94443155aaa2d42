"""The padded methods against stock's control flow, and what a CUDA graph requires of them."""

from contextlib import nullcontext

import pytest
import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage
from helpers import CUDA_MARKS, compute_relative_error, make_random_boxes
from models import (
    ADAPTIVE_POOLING,
    CASCADE,
    RESNET_18,
    assert_same_padded_detections,
    flatten_gradients,
    make_examples,
    make_model,
    resample_gt_masks,
    select_box_loss,
)
from recorder import HOST_OPERATORS, OperatorRecorder

from accurate_rcnn import UserError, collate_examples
from accurate_rcnn.backends import load_backend
from accurate_rcnn.modeling.adapters.examples import convert_to_examples
from accurate_rcnn.modeling.roi_heads.mask_head import resample_masks
from accurate_rcnn.runtime.graphs.buckets import Bucket, allocate_batch, load_batch
from accurate_rcnn.structures.padded import PaddedDetections

# The interpreter is too slow for whole models.
EXECUTORS = [
    pytest.param(
        {"MODEL.BACKEND": name, "MODEL.DEVICE": device}, id=f"{name}-{device}", marks=marks
    )
    for name, device, marks in [
        ("cpu", "cpu", []),
        ("torch", "cpu", []),
        ("torch", "cuda", CUDA_MARKS),
        ("triton", "cuda", CUDA_MARKS),
    ]
]
VARIANTS = [
    pytest.param({}, id="plain"),
    pytest.param(CASCADE | select_box_loss("aiou"), id="cascade"),
    pytest.param(ADAPTIVE_POOLING | RESNET_18 | {"MODEL.RPN.BOUNDARY_THRESH": 8}, id="adaptive"),
]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    "variant",
    [
        *VARIANTS,
        pytest.param({"MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": True}, id="predicted boxes"),
        pytest.param({"MODEL.ROI_MASK_HEAD.NORM": "BN"}, id="batch norm"),
        pytest.param(
            {"MODEL.FRM.ENABLED": False, "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlign"}, id="pooler"
        ),
    ],
)
def test_the_padded_methods_equal_stocks_control_flow(executor, variant):
    model, examples = make_model(executor | variant), make_examples((3, 2))
    examples[1]["instances"].gt_has_mask = torch.tensor([False, True])
    batch = collate_examples(examples)
    assert model.supports_padding()
    with torch.no_grad():
        expected = GeneralizedRCNN.inference(model.eval(), examples, do_postprocess=False)
    actual = model.detect(batch)
    count = max(map(len, expected))
    assert actual.boxes.shape == (2, 20, 4) and not actual.scores[~actual.is_valid].any()
    actual = PaddedDetections(*(field[:, :count] for field in actual))
    assert_same_padded_detections(actual, PaddedDetections.from_instances(expected))

    resample_gt_masks(examples)
    with EventStorage() as storage:
        expected = GeneralizedRCNN.forward(model.train(), examples)
    actual, statistics = model.compute_training_outputs(batch)
    logged = {name: value for name, (value, _) in storage.latest().items()}
    assert {name: float(x) for name, x in statistics.items()} == pytest.approx(logged, abs=1e-3)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    gradients = (flatten_gradients(model, losses) for losses in (actual, expected))
    assert compute_relative_error(*gradients) < 1e-3


@pytest.mark.parametrize("mask_class", [PolygonMasks, BitMasks])
def test_resampled_mask_targets_are_close_to_stocks(mask_class):
    gt_boxes = make_random_boxes(40, 50, 100) + torch.tensor([0, 0, 20, 20])
    sizes, angles = gt_boxes[:, None, 2:] - gt_boxes[:, None, :2], torch.arange(7) * 0.9
    polygons = (
        gt_boxes[:, None, :2] + sizes * (1 + torch.stack([angles.cos(), angles.sin()], 1)) / 2
    )
    masks = PolygonMasks([[polygon.flatten().numpy()] for polygon in polygons])
    masks = masks if mask_class is PolygonMasks else BitMasks.from_polygon_masks(masks, 180, 180)
    boxes = gt_boxes + (torch.rand(40, 4) - 0.5) * 0.4 * sizes[:, 0].repeat(1, 2)
    actual = resample_masks(masks.crop_and_resize(gt_boxes, 112), gt_boxes, boxes, 28)
    assert (
        (actual != masks.crop_and_resize(boxes, 28)).float().mean() < 0.01 < actual.float().mean()
    )


def add_margin(batch, bucket):
    padded = allocate_batch(batch, bucket)
    padded.images.random_(256)
    load_batch(padded, batch)
    return padded


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_margin_changes_no_loss_gradient_or_detection(executor, variant):
    model, batch = make_model(executor | variant), collate_examples(make_examples((3, 2)))
    # An object at the canvas's corner, whose features a margin would affect.
    batch.gt_boxes[0, 0] = torch.tensor([60.0, 30, 90, 64])
    padded = add_margin(batch, Bucket(2, 96, 160, 256))
    assert_same_padded_detections(model.eval().detect(padded), model.detect(batch))
    actual, expected = model.train().compute_losses(padded), model.compute_losses(batch)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    gradients = (flatten_gradients(model, losses) for losses in (actual, expected))
    assert compute_relative_error(*gradients) < 1e-3


def test_a_margin_is_rejected_where_it_would_change_the_features():
    model, batch = make_model({"MODEL.RESNETS.NORM": "BN"}), collate_examples(make_examples())
    with pytest.raises(UserError, match="margin"):
        model.compute_losses(add_margin(batch, Bucket(2, 96, 160, 128)))


@pytest.mark.parametrize("executor", [EXECUTORS[1], EXECUTORS[3]])
@pytest.mark.parametrize(
    "variant",
    VARIANTS + [pytest.param(select_box_loss(x), id=x) for x in ("iou", "giou", "diou", "ciou")],
)
def test_no_operator_reads_from_the_device_or_depends_on_values(executor, variant):
    model, traces = make_model(executor | variant), []
    without_masks = make_examples((5, 1))
    without_masks[0]["instances"].gt_has_mask = torch.zeros(5, dtype=torch.bool)
    for examples in (make_examples((3, 2)), make_examples((0, 0)), without_masks):
        batch = add_margin(collate_examples(examples), Bucket(2, 96, 96, 128)).to(model.device)
        with OperatorRecorder() as recorder:
            gradients = flatten_gradients(model, model.train().compute_losses(batch))
            model.eval().detect(batch)
        assert gradients.isfinite().all()
        traces.append(recorder.calls)
    assert traces[0] == traces[1] == traces[2]
    assert not {name for name, _ in traces[0]} & HOST_OPERATORS


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_triton_backend_needs_no_value_and_no_tensor_on_the_host(monkeypatch, variant):
    """Tensors on the meta device have no values, so the kernels need not run."""
    pytest.importorskip("triton")
    for module in ("conv", "matching", "nms", "sampler"):
        monkeypatch.setattr(
            f"accurate_rcnn.backends.triton.{module}.launch_kernel", lambda *_: None
        )
    model = make_model(variant).to("meta")
    # That device has no autocast.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    batch = add_margin(collate_examples(make_examples()), Bucket(2, 96, 96, 128)).to("meta")
    with OperatorRecorder() as recorder:
        outputs, _ = model.train().run_stages(load_backend("triton"), batch, training=True)
        gradients = flatten_gradients(model, outputs.losses)
        detections, _ = model.eval().run_stages(load_backend("triton"), batch, training=False)
    assert gradients.is_meta and detections.masks.shape == (2, 20, 14, 14)
    assert recorder.devices == {"meta"}


@pytest.mark.parametrize("executor", EXECUTORS)
def test_thousands_of_objects(executor):
    settings = {"MODEL.MASK_ON": False, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 64}
    model, (example,) = make_model(executor | settings), make_examples((1,))
    boxes, classes = Boxes(make_random_boxes(2500, 40, 20)), torch.randint(3, (2500,))
    example["instances"] = Instances((64, 90), gt_boxes=boxes, gt_classes=classes)
    losses, statistics = model.compute_training_outputs(collate_examples([example]))
    with EventStorage() as storage:
        expected = GeneralizedRCNN.forward(make_model(settings), [example])
    assert float(losses["loss_rpn_loc"].detach()) == pytest.approx(
        expected["loss_rpn_loc"].item(), 1e-4
    )
    assert statistics["rpn/num_pos_anchors"] == storage.latest()["rpn/num_pos_anchors"][0] > 50
    assert statistics["roi_head/num_fg_samples"] == 32


def test_a_batch_converts_back_to_its_examples():
    examples = make_examples((3, 0))
    for actual, expected in zip(
        convert_to_examples(collate_examples(examples)), examples, strict=True
    ):
        assert torch.equal(actual["image"], expected["image"])
        actual, expected = actual["instances"], expected["instances"]
        assert torch.equal(actual.gt_boxes.tensor, expected.gt_boxes.tensor)
        assert torch.equal(actual.gt_classes, expected.gt_classes)
        assert torch.equal(actual.gt_masks.tensor, expected.gt_masks.tensor)
