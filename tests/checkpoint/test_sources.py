"""Caffe2's ImageNet files, the zoo's classes, and names on the hub."""

import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_backbone, build_model
from helpers import build_tiny_config

from accurate_rcnn import UserError
from accurate_rcnn.checkpoint import build_weights_layers, load_weights, read_checkpoint
from accurate_rcnn.checkpoint.sources import resolve_weights_path
from accurate_rcnn.config import load_config, resolve_config

NARROW = [
    *("MODEL.RESNETS.STEM_OUT_CHANNELS", 8, "MODEL.RESNETS.RES2_OUT_CHANNELS", 16),
    *("MODEL.RESNETS.WIDTH_PER_GROUP", 4, "MODEL.DEVICE", "cpu", "MODEL.ROI_BOX_HEAD.FC_DIM", 8),
]
BRANCHES = {"conv1": "branch2a", "conv2": "branch2b", "conv3": "branch2c", "shortcut": "branch1"}
SUFFIXES = {"weight": "w", "norm.weight": "bn_s", "norm.bias": "bn_b"}


def write_msra_file(path, model):
    """Random weights under the names in MSRA/R-50.pkl, with its stem bias and its classifier."""
    blobs = {name: np.zeros(8, np.float32) for name in ("conv1_b", "fc1000_w", "fc1000_b")}
    for name, value in model.state_dict().items():
        pattern = r"(?:stem|(res\d)\.(\d+))\.(\w+)\.(weight|norm\.weight|norm\.bias)$"
        if match := re.search(pattern, name):
            stage, block, layer, suffix = match.groups()
            stem_name = "conv1" if suffix == "weight" else "res_conv1"
            prefix = f"{stage}_{block}_{BRANCHES[layer]}" if stage else stem_name
            blobs[f"{prefix}_{SUFFIXES[suffix]}"] = torch.randn_like(value).numpy()
    path.write_bytes(pickle.dumps(blobs))


@pytest.mark.parametrize("name", ["faster_rcnn_R_50_FPN_1x", "faster_rcnn_R_50_C4_1x"])
def test_caffe2_names_load_as_in_stock(tmp_path, name):
    cfg = load_config(f"COCO-Detection/{name}", NARROW)
    model, expected = build_model(cfg), build_model(cfg)
    expected.load_state_dict(model.state_dict())
    write_msra_file(tmp_path / "R-50.pkl", model)
    DetectionCheckpointer(expected).load(str(tmp_path / "R-50.pkl"))
    load_weights(model, checkpoint := read_checkpoint(tmp_path / "R-50.pkl"), warm_start=True)
    torch.testing.assert_close(
        dict(model.state_dict()), dict(expected.state_dict()), atol=2e-5, rtol=0
    )
    cfg = resolve_config(
        load_config("accurate_rcnn_R_18_FPN"), build_weights_layers(checkpoint, True)
    )
    resnet = cfg.MODEL.RESNETS
    assert (resnet.DEPTH, resnet.WIDTH_PER_GROUP, cfg.INPUT.FORMAT) == (50, 4, "BGR")


@pytest.mark.parametrize(
    "name",
    [
        "COCO-Detection/faster_rcnn_R_50_FPN_1x",
        "COCO-Detection/faster_rcnn_X_101_32x8d_FPN_3x",
        "Misc/cascade_mask_rcnn_X_152_32x8d_FPN_IN5k_gn_dconv",
    ],
)
@pytest.mark.parametrize("is_detector", [False, True])
def test_zoo_weights_get_the_preprocessing_of_their_zoo_config(tmp_path, name, is_detector):
    def get_preprocessing(cfg):
        model = cfg.MODEL
        return cfg.INPUT.FORMAT, model.PIXEL_MEAN, model.PIXEL_STD, model.RESNETS.STRIDE_IN_1X1

    narrow = "MODEL.RESNETS.WIDTH_PER_GROUP", 1, "MODEL.RESNETS.DEFORM_ON_PER_STAGE", [False] * 4
    expected, path = load_config(name, [*NARROW, *narrow]), tmp_path / "zoo.pkl"
    model = torch.nn.ModuleDict({"backbone": build_backbone(expected)})
    if is_detector:
        arrays = {name: value.numpy() for name, value in model.state_dict().items()}
        path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}))
    else:
        write_msra_file(path, model)
    layers = build_weights_layers(read_checkpoint(path), warm_start=True)
    actual = resolve_config(load_config("finetune/accurate_rcnn_R_50_FPN"), layers)
    assert get_preprocessing(actual) == get_preprocessing(expected)


@pytest.mark.parametrize(
    ("names", "last_name", "expected"),
    [
        (["0000004", "0000009"], "0000004", "0000004"),
        (["0000004", "0000009", "final_5_steps"], None, "0000009"),
        (["0000009", "final"], "0000009", "0000009"),
        (["0000009", "final"], None, "final"),
        (["final"], "0000009", "final"),
        (["0000009", "best", "final"], "final", "best"),
    ],
)
def test_a_run_directory_stands_for_its_best_or_last_model(tmp_path, names, last_name, expected):
    with pytest.raises(UserError, match="no checkpoint"):
        resolve_weights_path(tmp_path)
    for name in names:
        (tmp_path / f"model_{name}.pth").touch()
    if last_name:
        (tmp_path / "last_checkpoint").write_text(f"model_{last_name}.pth")
    assert resolve_weights_path(tmp_path).name == f"model_{expected}.pth"


def test_a_zoo_models_rows_have_cocos_names(tmp_path):
    old = build_model(build_tiny_config())
    arrays = {name: value.numpy() for name, value in old.state_dict().items()}
    content = {"model": arrays, "__author__": "Detectron2 Model Zoo"}
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps(content))
    new = build_model(build_tiny_config("MODEL.ROI_HEADS.NUM_CLASSES", 2))
    load_weights(new, read_checkpoint(tmp_path / "zoo.pkl"), True, ["car", "person"])
    old_rows, new_rows = (x.roi_heads.box_predictor.cls_score.weight for x in (old, new))
    assert torch.equal(new_rows, old_rows[[2, 0, 80]])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hf://a/b", ("a/b", "model.safetensors", None)),
        ("hf://a/b@v1.2", ("a/b", "model.safetensors", "v1.2")),
        ("hf://a/b/runs/best.pth", ("a/b", "runs/best.pth", None)),
        ("hf://a/b@0f3c/best.pth", ("a/b", "best.pth", "0f3c")),
    ],
)
def test_hub_names_with_a_revision_and_a_file(monkeypatch, name, expected):
    def format_request(repository, file_name, revision, **_options):
        return repr((repository, file_name, revision))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", format_request)
    assert str(resolve_weights_path(name)) == repr(expected)


def test_a_404_says_that_the_name_is_wrong(monkeypatch):
    def raise_not_found(*_args, **_options):
        error = OSError("Client Error")
        error.response = SimpleNamespace(status_code=404)
        raise error

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_not_found)
    with pytest.raises(UserError, match="The name hf://a/b is wrong"):
        resolve_weights_path("hf://a/b")
