"""The frozen trunk, its cache, direct classes, jittered proposals and repeated box passes."""

import copy
import errno
import io
import tempfile

import pytest
import torch
import torch.nn.functional as F
import torchvision
from detectron2.structures import Boxes, pairwise_iou
from detectron2.utils.events import EventStorage
from helpers import TINY, assert_same_weights, build_tiny_config, run_cli
from models import (
    CASCADE,
    PLAIN_HEADS,
    TRUNK,
    assert_same_padded_detections,
    make_config,
    make_examples,
    make_model,
    resample_gt_masks,
    to_overrides,
)
from stages import enable_calibration

from accurate_rcnn import Detector, collate_examples
from accurate_rcnn.backends.sampler import Sampler
from accurate_rcnn.checkpoint import load_weights, read_checkpoint, write_checkpoint
from accurate_rcnn.engine.recipe import get_default_config_name
from accurate_rcnn.errors import UserError
from accurate_rcnn.modeling.build import build_model
from accurate_rcnn.modeling.roi_heads.direct_classifier import combine_scores
from accurate_rcnn.ops.jitter import sample_jittered_boxes

CAFFE2_PREPROCESSING = {
    "MODEL.PIXEL_MEAN": [103.53, 116.28, 123.675],
    "MODEL.PIXEL_STD": [1.0, 1.0, 1.0],
    "INPUT.FORMAT": "BGR",
}
TEST_VIT_PREPROCESSING = {"MODEL.PIXEL_MEAN": [127.5] * 3, "MODEL.PIXEL_STD": [127.5] * 3}


def make_trunk_model(settings=None):
    model = make_model(TRUNK | (settings or {}))
    model.roi_heads.direct_classifier.class_logits.weight.data.normal_(0, 0.1)
    return model


def test_an_image_is_computed_once_whichever_batch_it_is_in():
    trunk = make_trunk_model().backbone.bottom_up.trunk
    small, large = torch.randn(1, 3, 40, 64), torch.randn(1, 3, 96, 96)
    alone = F.pad(small, (0, 0, 0, 24))
    expected = trunk.eval()(alone)
    assert trunk.cache is None
    calls = []
    trunk.model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    first = trunk.train()(torch.cat([F.pad(small, (0, 32, 0, 56)), large]))
    second, copied = trunk(alone), copy.deepcopy(trunk).eval()(alone)
    assert len(calls) == 2
    assert torch.equal(first[:1, :, :4, :4], second) and torch.equal(second, copied)
    assert not first[0, :, 4:].any()
    torch.testing.assert_close(second, expected, atol=5e-3, rtol=1e-3)


def test_a_full_cache_and_new_weights_give_the_right_features():
    trunk, images = make_trunk_model().backbone.bottom_up.trunk, torch.randn(2, 3, 32, 32)
    trunk(images[:1])
    trunk.cache.capacity = byte_count = trunk.cache.byte_count
    before = trunk(images)
    assert torch.equal(trunk(images), before) and trunk.cache.byte_count == byte_count
    trunk.load_state_dict({name: x + 0.1 for name, x in trunk.state_dict().items()})
    assert not torch.allclose(trunk(images)[0], before[0])


@pytest.mark.parametrize("failure", ["create", "write"])
def test_a_failed_cache_gives_the_same_features(monkeypatch, caplog, failure):
    def open_file(*_args, **_options):
        if failure == "create":
            raise OSError(errno.EROFS, "Read-only file system")
        return FullFile()

    class FullFile(io.BytesIO):
        def write(self, content):
            if self.tell():
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content)

    trunk, images = make_trunk_model().backbone.bottom_up.trunk, torch.randn(3, 3, 32, 32)
    expected, trunk.cache = trunk(images), None
    assert "cache" not in caplog.text
    monkeypatch.setattr(tempfile, "TemporaryFile", open_file)
    assert torch.equal(trunk(images), expected) and torch.equal(trunk(images), expected)
    assert caplog.text.count("continues without it") == 1


def compute_vit_input(model, image):
    """Return what the ViT's first layer receives for an image in the model's `INPUT.FORMAT`."""
    inputs, layer = [], model.backbone.bottom_up.trunk.model.patch_embed.proj
    with layer.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
        model.eval().detect(collate_examples([{"image": image}]))
    return inputs[0][0]


@pytest.mark.parametrize("settings", [{}, CAFFE2_PREPROCESSING, TEST_VIT_PREPROCESSING])
def test_the_vit_gets_its_own_preprocessing(settings):
    model, rgb = make_trunk_model(settings), torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    actual = compute_vit_input(model, rgb.flip(0) if model.input_format == "BGR" else rgb)
    torch.testing.assert_close(actual, rgb / 127.5 - 1, atol=1e-5, rtol=0)
    transform = model.backbone.bottom_up.trunk.input_transform
    assert (transform is None) == (settings is TEST_VIT_PREPROCESSING)


@pytest.mark.parametrize("is_from_0_4_0", [False, True])
def test_a_checkpoint_keeps_the_vit_preprocessing_that_it_was_trained_with(tmp_path, is_from_0_4_0):
    model, path = make_trunk_model(CAFFE2_PREPROCESSING), tmp_path / "a.pth"
    if is_from_0_4_0:
        model.backbone.bottom_up.trunk.input_transform = None
    image = torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    expected = compute_vit_input(model, image)
    assert (expected.max() > 100) == is_from_0_4_0
    for warm_start in (False, True):  # the second pass reads what a resumed run would save
        write_checkpoint(path, model, make_config(TRUNK | CAFFE2_PREPROCESSING))
        model = make_trunk_model(CAFFE2_PREPROCESSING)
        load_weights(model, read_checkpoint(path), warm_start)
        assert torch.equal(compute_vit_input(model, image), expected)


def test_imagenet_weights_leave_the_vits_preprocessing(tmp_path):
    model = make_trunk_model(CAFFE2_PREPROCESSING)
    torch.save(model.backbone.bottom_up.resnet.state_dict(), tmp_path / "resnet.pth")
    load_weights(model, read_checkpoint(tmp_path / "resnet.pth"), warm_start=True)
    assert compute_vit_input(model, torch.full((3, 64, 64), 255)).max() == pytest.approx(1)


@pytest.mark.parametrize("settings", [{"INPUT.TILE_SIZE": 64}, {"INPUT.COLOR_JITTER": 0.2}])
def test_images_that_never_repeat_are_not_cached(settings):
    trunk = make_trunk_model(settings).backbone.bottom_up.trunk
    trunk(torch.randn(1, 3, 32, 32))
    assert trunk.cache is None


def test_direct_logits_match_torchvision():
    classifier = make_trunk_model().roi_heads.direct_classifier
    tokens, boxes = torch.randn(2, 64, 4, 6), torch.tensor([[3.0, 5, 70, 40], [20, 0, 31, 64]])
    means = torchvision.ops.roi_align(tokens, list(boxes.split(1)), 1, 1 / 16, 4, True).flatten(1)
    expected = 2.5 * classifier.class_logits(F.layer_norm(means, (64,)))
    actual = classifier(Sampler([tokens]), boxes, torch.arange(2))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_direct_classes_keep_the_foreground_total():
    scores, logits = torch.randn(9, 4).softmax(1), torch.zeros(9, 3)
    logits[:, 1] = 30
    combined = combine_scores(scores, logits)
    torch.testing.assert_close(combined[:, 1], 1 - scores[:, 3])
    torch.testing.assert_close(combined.sum(1), torch.ones(9))


@pytest.mark.parametrize("settings", [{}, CASCADE], ids=["standard", "cascade"])
def test_stock_steps_give_what_the_padded_methods_give(settings):
    model, examples = make_trunk_model(settings), make_examples()
    batch = collate_examples(examples)
    resample_gt_masks(examples)
    losses, detections = model.compute_losses(batch), model.eval().detect(batch)
    model.roi_heads.register_forward_hook(lambda *_: None)
    assert not model.supports_padding() and losses["loss_direct_cls"] > 0
    assert_same_padded_detections(model.detect(batch), detections)
    with EventStorage():
        torch.testing.assert_close(model.train()(examples), losses, atol=1e-4, rtol=1e-3)


def test_jittered_boxes_lie_near_the_objects_of_their_image():
    objects = torch.tensor([[[0.0, 0, 40, 20], [100, 100, 130, 190], [0] * 4], [[0] * 4] * 3])
    boxes = sample_jittered_boxes(objects, torch.tensor([2, 0]), 2000)
    overlaps, indices = pairwise_iou(Boxes(objects[0]), Boxes(boxes[0])).max(0)
    assert 0.6 < overlaps.median() < 0.7 and overlaps.min() > 0
    assert 0.45 < indices.float().mean() < 0.55
    assert not boxes[1].any()


@pytest.mark.parametrize("has_hook", [False, True])
def test_jittered_boxes_join_the_foreground(has_hook):
    counts = []
    for count in (0, 30):
        model = make_model({"MODEL.ROI_HEADS.JITTERED_GT_COUNT": count})
        if has_hook:
            model.roi_heads.register_forward_hook(lambda *_: None)
        with EventStorage() as storage:
            model(make_examples())
        counts.append(storage.latest()["roi_head/num_fg_samples"][0])
    assert counts[1] > counts[0] + 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (TRUNK | {"MODEL.TIMM.NAME": "test_convnext"}, "plain ViT"),
        ({"MODEL.ROI_BOX_HEAD.DIRECT_CLASSES_ON": True}, "build_resnet_trunk_fpn_backbone"),
        ({"MODEL.ROI_HEADS.PASS_COUNT_TEST": 2}, "CLS_AGNOSTIC_BBOX_REG"),
    ],
)
def test_a_key_that_cannot_apply_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        build_model(build_tiny_config(*to_overrides(settings)))


def test_a_run_resumes_exactly_exports_and_starts_another(small_data, tmp_path):
    settings = TRUNK | {"MODEL.ROI_HEADS.JITTERED_GT_COUNT": 8, "SOLVER.CHECKPOINT_PERIOD": 2}
    settings |= {"SOLVER.MAX_ITER": 4, "SOLVER.KEEP_CHECKPOINTS": 0} | PLAIN_HEADS
    run, options = tmp_path / "run", ["--data", small_data, "--config", TINY]
    with enable_calibration():
        run_cli("train", *options, "--output", run, *to_overrides(settings))
    (run / "model_final.pth").rename(tmp_path / "expected.pth")
    (run / "last_checkpoint").write_text("model_0000001.pth")
    run_cli("train", "--output", run, "--resume")
    assert_same_weights(run / "model_final.pth", tmp_path / "expected.pth")

    assert Detector.load(run).model.backbone.bottom_up.trunk.cache is None
    run_cli("export", run, "--output", tmp_path / "model.onnx", "--size", "64x96")
    run_cli(
        "train", *options, "--output", tmp_path / "next", "MODEL.WEIGHTS", run, "SOLVER.MAX_ITER", 1
    )
    assert Detector.load(tmp_path / "next").model.roi_heads.direct_classifier
    assert "trunk" in get_default_config_name("cpu", {"MODEL.WEIGHTS": str(run)})


def test_overrides_for_a_resnet_select_its_config(trained):
    assert "trunk" in get_default_config_name("cpu", {"SEED": 1})
    for overrides in (
        {"MODEL.WEIGHTS": ""},
        {"MODEL.WEIGHTS": trained},
        {"MODEL.RESNETS.DEPTH": 34},
    ):
        assert get_default_config_name("cpu", overrides).endswith("R_18_FPN.yaml")
