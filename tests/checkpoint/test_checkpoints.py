import errno
import os
import pickle
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from detectron2.modeling import build_model
from helpers import ROOT, build_tiny_config, draw_scene

from accurate_rcnn import Detector, UserError
from accurate_rcnn.checkpoint import (
    build_weights_layers,
    load_weights,
    read_checkpoint,
    write_checkpoint,
)
from accurate_rcnn.config import load_config, resolve_config
from accurate_rcnn.utils.log import configure_logging


def save_model(path, *overrides):
    cfg = build_tiny_config(*overrides)
    model = build_model(cfg)
    write_checkpoint(path, model, cfg)
    return model


@pytest.mark.parametrize("depth", [18, 50])
def test_imagenet_weights_give_torchvisions_features(tmp_path, depth):
    resnet = torchvision.models.get_model(f"resnet{depth}")
    resnet(torch.randn(2, 3, 64, 64))  # gives the batch norms some statistics
    safetensors.torch.save_file(resnet.eval().state_dict(), tmp_path / "model.safetensors")
    sizes = {
        "DEPTH": depth,
        "STEM_OUT_CHANNELS": 64,
        "WIDTH_PER_GROUP": 64,
        "RES2_OUT_CHANNELS": 64 if depth == 18 else 256,
        "NORM": "FrozenBN",
    }
    model = build_model(
        build_tiny_config(
            *(x for key, value in sizes.items() for x in (f"MODEL.RESNETS.{key}", value))
        )
    )
    checkpoint, image = read_checkpoint(tmp_path / "model.safetensors"), torch.randn(1, 3, 64, 64)
    load_weights(model, checkpoint, warm_start=True)
    expected = torch.nn.Sequential(*list(resnet.children())[:-2])(image)
    torch.testing.assert_close(
        model.backbone.bottom_up(image)["res5"], expected, atol=1e-3, rtol=1e-3
    )
    with pytest.raises(UserError, match="no trained detector"):
        load_weights(model, checkpoint)


def test_a_new_class_count_reinitialises_the_predictor_and_says_so(tmp_path, capsys):
    old, new = (
        save_model(tmp_path / "a.pth"),
        build_model(build_tiny_config("MODEL.ROI_HEADS.NUM_CLASSES", 3, "MODEL.MASK_ON", True)),
    )
    with configure_logging(None):
        load_weights(new, read_checkpoint(tmp_path / "a.pth"), warm_start=True)
    output = capsys.readouterr().out
    assert "re-initialised" in output and "no mask head" in output
    assert torch.equal(new.roi_heads.box_head.fc1.weight, old.roi_heads.box_head.fc1.weight)
    with pytest.raises(UserError, match=r"cls_score.weight \[81, 64\], not \[4, 64\]"):
        load_weights(new, read_checkpoint(tmp_path / "a.pth"))


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        (["MODEL.RESNETS.DEPTH", 101], "res4.6"),
        (["MODEL.FPN.OUT_CHANNELS", 8], "fpn_lateral2"),
        (["MODEL.FRM.ENABLED", False], "frm.reduce"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, overrides, name):
    save_model(tmp_path / "a.pth")
    with pytest.raises(UserError, match=name):
        load_weights(
            build_model(build_tiny_config(*overrides)), read_checkpoint(tmp_path / "a.pth"), True
        )


class DirectoryCreator:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


save_legacy = partial(torch.save, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize(
    ("name", "save"), [("a.pth", torch.save), ("a.pth", save_legacy), ("a.pkl", pickle.dump)]
)
def test_loading_runs_no_code(tmp_path, name, save):
    with open(tmp_path / name, "wb") as file:
        save({"model": DirectoryCreator(tmp_path / "ran")}, file)
    with pytest.raises(UserError, match="could run code"):
        read_checkpoint(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_stock_files_with_numpy_scalars_or_tensors_load(tmp_path):
    content = {"model": {"module.a": torch.ones(2), "module.b": np.ones(2)}, "best": np.float64(3)}
    torch.save(content, tmp_path / "a.pth")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol=5))
    for name in ("a.pth", "a.pkl"):
        assert {k: v.tolist() for k, v in read_checkpoint(tmp_path / name).weights.items()} == {
            "a": [1, 1],
            "b": [1, 1],
        }


def test_the_legacy_format_keeps_dtypes_strides_and_shared_storage(tmp_path):
    base = torch.randn(4, 6)
    expected = {
        "transposed": base.T,
        "slice": base[1:, 2:4],
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "bfloat16": base.bfloat16(),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 2),
    }
    path = tmp_path / "a.pth"
    save_legacy({"model": torch.nn.BatchNorm1d(2).state_dict() | expected}, path)
    weights = read_checkpoint(path).weights
    torch.testing.assert_close({name: weights[name] for name in expected}, expected, rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match="truncated"):
        read_checkpoint(path)


def test_truncated_foreign_and_newer_files(tmp_path):
    save_model(tmp_path / "a.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "a.pth").read_bytes()[:5000])
    torch.save([1, 2], tmp_path / "list.pth")
    torch.save(torch.load(tmp_path / "a.pth") | {"format_version": 99}, tmp_path / "new.pth")
    torch.save(torch.load(tmp_path / "a.pth") | {"config": "yolo.yaml"}, tmp_path / "other.pth")
    for name, words in {
        "other": "another program",
        "cut": "truncated",
        "list": "another type",
        "new": "Upgrade",
        "absent": "",
    }.items():
        with pytest.raises(UserError, match=f"{name}.pth.*{words}"):
            Detector.load(tmp_path / f"{name}.pth")


@pytest.mark.parametrize(
    "names",
    [
        ["backbone.body.conv1", "rpn.head.cls_logits", "roi_heads.box_predictor.cls_score"],
        ["backbone.body.conv1", "head.classification_head.cls_logits"],
        ["backbone.conv1", "neck.lateral_convs.0.conv", "roi_head.bbox_head.fc_cls"],
        ["model.backbone.conv_encoder.model.conv1", "class_labels_classifier"],
    ],
    ids=["torchvision R-CNN", "torchvision RetinaNet", "MMDetection", "Transformers"],
)
def test_another_librarys_detector_is_refused(tmp_path, names):
    torch.save({f"{name}.weight": torch.ones(2) for name in names}, tmp_path / "a.pth")
    with pytest.raises(UserError, match=r"a\.pth is another library's model.*backbone"):
        read_checkpoint(tmp_path / "a.pth")


@pytest.mark.parametrize(
    "name", ["faster_rcnn_R_50_C4", "fast_rcnn_R_50_FPN", "retinanet_R_50_FPN"]
)
def test_a_stock_detector_converts_to_weights_config_and_class_names(tmp_path, name):
    widths = {"STEM_OUT_CHANNELS": 8, "RES2_OUT_CHANNELS": 16, "WIDTH_PER_GROUP": 4}
    overrides = [x for key, value in widths.items() for x in (f"MODEL.RESNETS.{key}", value)]
    overrides += ["MODEL.FPN.OUT_CHANNELS", 8, "MODEL.DEVICE", "cpu"]
    cfg = load_config(f"COCO-Detection/{name}_1x", overrides)
    torch.save({"model": (weights := build_model(cfg).state_dict())}, tmp_path / "a.pth")
    checkpoint = read_checkpoint(tmp_path / "a.pth")
    assert checkpoint.is_detector and checkpoint.weights.keys() == weights.keys()
    assert checkpoint.training_config["MODEL.RESNETS.WIDTH_PER_GROUP"] == 4
    assert checkpoint.class_names is None
    (tmp_path / "config.yaml").write_text(cfg.dump())
    checkpoint = read_checkpoint(tmp_path / "a.pth")
    assert checkpoint.training_config["INPUT.FORMAT"] == "BGR"
    assert checkpoint.class_names[:2] == ["person", "bicycle"]


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    resource = pytest.importorskip("resource")
    save_model(tmp_path / "a.pth")
    before, limits = (tmp_path / "a.pth").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(UserError, match=f"a.pth: {os.strerror(errno.EFBIG)}"):
            save_model(tmp_path / "a.pth")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "a.pth").read_bytes() == before
    assert os.listdir(tmp_path) == ["a.pth"]


def test_zoo_weights_bring_their_preprocessing(tmp_path):
    content = {"model": {"backbone.x": np.ones(1)}, "__author__": "Detectron2 Model Zoo"}
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps(content))
    cfg = build_tiny_config("MODEL.PIXEL_MEAN", build_tiny_config().MODEL.PIXEL_MEAN)
    cfg = resolve_config(cfg, build_weights_layers(read_checkpoint(tmp_path / "zoo.pkl")))
    assert (cfg.INPUT.FORMAT, cfg.MODEL.PIXEL_STD, cfg.MODEL.RESNETS.STRIDE_IN_1X1) == (
        "BGR",
        [1, 1, 1],
        True,
    )
    assert cfg.MODEL.PIXEL_MEAN == build_tiny_config().MODEL.PIXEL_MEAN


def test_hub_and_zoo_names_resolve_or_say_what_to_fetch(tmp_path, monkeypatch):
    from detectron2.utils.file_io import PathManager

    def raise_offline(*_args, **_options):
        raise OSError("no network")

    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    (tmp_path / "detectron2/x").mkdir(parents=True)
    (tmp_path / "detectron2/x/model.pkl").write_bytes(pickle.dumps({"model": {"a": np.ones(1)}}))
    assert list(read_checkpoint("detectron2://x/model.pkl").weights) == ["a"]

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_offline)
    monkeypatch.setattr(PathManager, "get_local_path", raise_offline)
    for name, file in (
        ("hf://timm/resnet50.tv_in1k", "model.safetensors"),
        ("detectron2://x/y.pkl", "y.pkl"),
    ):
        with pytest.raises(UserError, match=f"https://.*MODEL.WEIGHTS DIRECTORY/{file}"):
            read_checkpoint(name)


def test_a_checkpoints_parts_outrank_a_configs_but_not_the_users_choice(tmp_path):
    old = read_checkpoint(ROOT / "tests/checkpoint/format_1.pth")

    def get_switches(name, *overrides, **options):
        cfg = resolve_config(load_config(name, overrides), build_weights_layers(old, **options))
        return cfg.MODEL.FPN.DEFORM_ON, cfg.MODEL.ROI_BOX_HEAD.QUALITY_ON

    name = "finetune/accurate_rcnn_R_18_FPN"
    assert get_switches(name) == (True, False)
    assert get_switches(name, warm_start=True) == (True, True)
    assert get_switches(name, "MODEL.FPN.DEFORM_ON", False) == (False, False)
    assert get_switches("ablations/baseline") == (False, False)


@pytest.mark.parametrize("has_head", [False, True])
def test_only_a_warm_start_adds_or_drops_the_quality_head(tmp_path, has_head):
    key = "MODEL.ROI_BOX_HEAD.QUALITY_ON"
    old = save_model(tmp_path / "a.pth", key, has_head)
    new = build_model(build_tiny_config(key, not has_head))
    with pytest.raises(UserError, match=r"quality\.weight"):
        load_weights(new, read_checkpoint(tmp_path / "a.pth"))
    load_weights(new, read_checkpoint(tmp_path / "a.pth"), warm_start=True)
    assert torch.equal(new.roi_heads.box_head.fc1.weight, old.roi_heads.box_head.fc1.weight)


@pytest.mark.parametrize(
    ("deviation", "overrides", "is_lowered"),
    [(0.02, [], True), (0.2, [], False), (0.02, ["SOLVER.BACKBONE_LR_FACTOR", 0.6], False)],
)
def test_the_backbones_rate_follows_the_size_of_its_kernels(
    tmp_path, deviation, overrides, is_lowered
):
    torch.save({"layer1.0.conv1.weight": torch.randn(8, 8, 3, 3) * deviation}, tmp_path / "a.pth")
    cfg = load_config("finetune/accurate_rcnn_R_18_FPN", overrides)
    before = cfg.SOLVER.BACKBONE_LR_FACTOR
    cfg = resolve_config(cfg, build_weights_layers(read_checkpoint(tmp_path / "a.pth"), True))
    assert (cfg.SOLVER.BACKBONE_LR_FACTOR < before) == is_lowered


def test_format_1_still_opens_with_the_results_that_it_had():
    detector = Detector.load(
        ROOT / "tests/checkpoint/format_1.pth", threshold=0.5, precision="fp32", device="cpu"
    )
    instances = detector(draw_scene(np.random.default_rng(3))[0])
    assert detector.recommended_threshold == 0.64
    assert [detector.class_names[label] for label in instances.pred_classes] == [
        "red",
        "red",
        "red",
    ]
    np.testing.assert_allclose(
        instances.pred_boxes.tensor,
        [[27.57, 24.72, 43.11, 51.21], [15.53, 18.23, 44.93, 48.23], [20.71, 23.5, 37.73, 50.36]],
        atol=0.05,
    )
    np.testing.assert_allclose(instances.scores, [0.8331, 0.7766, 0.6426], atol=0.002)
    np.testing.assert_allclose(instances.pred_masks.sum((1, 2)), [319, 567, 366], atol=3)
