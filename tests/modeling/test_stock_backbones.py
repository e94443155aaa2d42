"""Detectron2's RegNet, and the Swin and ViT of its main branch, under our model and commands."""

import pytest
import torch
from detectron2.modeling import BACKBONE_REGISTRY, GeneralizedRCNN, build_resnet_backbone
from detectron2.modeling import backbone as stock
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.backbone.regnet import ResBottleneckBlock, SimpleStem
from helpers import build_tiny_config, load_model_weights, run_cli, train_two_steps
from models import assert_same_padded_detections, make_examples, make_model, to_overrides

from accurate_rcnn import Detector, UserError, collate_examples
from accurate_rcnn.checkpoint import build_weights_layers, load_weights, read_checkpoint
from accurate_rcnn.data.catalog import load_splits
from accurate_rcnn.engine.configuration import resolve_training_config
from accurate_rcnn.engine.optimizer import build_optimizer
from accurate_rcnn.modeling import DeformableFPN, build_deformable_fpn
from accurate_rcnn.modeling.build import build_model
from accurate_rcnn.runtime.bottom_up import can_ignore_margin
from accurate_rcnn.structures.padded import PaddedDetections


def build_regnet(cfg, _input_shape):
    # With AVX-512, oneDNN corrupts the heap in a strided 1x1 convolution on under 16 channels.
    widths = {"stem_width": 16, "depth": 4, "w_a": 48, "w_0": 16, "w_m": 1.5, "group_width": 8}
    blocks = {"stem_class": SimpleStem, "block_class": ResBottleneckBlock}
    regnet = stock.RegNet(**widths, **blocks, out_features=cfg.MODEL.FPN.IN_FEATURES)
    return build_deformable_fpn(cfg, regnet)


def build_swin(cfg, _input_shape):
    swin = stock.SwinTransformer(embed_dim=8, depths=(2, 1, 1, 1), num_heads=(1, 1, 1, 1))
    return build_deformable_fpn(cfg, swin)


def build_vit(cfg, _input_shape):
    windows = {"window_size": 4, "window_block_indexes": [0], "use_rel_pos": True}
    vit = stock.ViT(img_size=128, embed_dim=16, depth=2, num_heads=2, **windows)
    scales, channels = (4.0, 2.0, 1.0, 0.5), cfg.MODEL.FPN.OUT_CHANNELS
    return stock.SimpleFeaturePyramid(
        vit, "last_feat", channels, scales, LastLevelMaxPool(), square_pad=128
    )


BACKBONES = {
    "RegNet": (build_regnet, {"MODEL.FPN.IN_FEATURES": ["s1", "s2", "s3", "s4"]}),
    "SwinTransformer": (build_swin, {"MODEL.FPN.IN_FEATURES": ["p0", "p1", "p2", "p3"]}),
    "ViT": (build_vit, {"MODEL.FPN.DEFORM_ON": False, "INPUT.MAX_SIZE_TEST": 128}),
}


@pytest.fixture(params=BACKBONES)
def settings(request, monkeypatch):
    if not hasattr(stock, request.param):
        pytest.skip(f"this Detectron2 has no {request.param}")
    build_backbone, settings = BACKBONES[request.param]
    monkeypatch.setitem(BACKBONE_REGISTRY._obj_map, "build_own_backbone", build_backbone)
    return settings | {"MODEL.BACKBONE.NAME": "build_own_backbone"}


def get_bottom_up(model):
    return getattr(model.backbone, "bottom_up", None) or model.backbone.net


def test_the_padded_path_gives_stocks_detections(settings):
    model, examples = (
        make_model(settings | {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0}),
        make_examples(),
    )
    assert model.eval().supports_padding()
    with torch.no_grad():
        expected = GeneralizedRCNN.inference(model, examples, do_postprocess=False)
    actual = model.detect(collate_examples(examples, **model.get_collate_options()))
    assert_same_padded_detections(actual, PaddedDetections.from_instances(expected))


def test_imagenet_weights_load_and_get_the_backbones_rate(settings, tmp_path):
    cfg = build_tiny_config(*to_overrides(settings), "SOLVER.BACKBONE_LR_FACTOR", 0.5)
    model, weights = build_model(cfg), get_bottom_up(build_model(cfg)).state_dict()
    weights = {k: x for k, x in weights.items() if "rel_pos" not in k and not k.startswith("norm")}
    torch.save({"model": weights | {"head.fc.weight": torch.ones(9)}}, tmp_path / "whole.pth")
    load_weights(model, read_checkpoint(tmp_path / "whole.pth"), warm_start=True)
    state = get_bottom_up(model).state_dict()
    torch.testing.assert_close({name: state[name] for name in weights}, weights)
    torch.save({"model": dict(list(weights.items())[1:])}, tmp_path / "part.pth")
    with pytest.raises(UserError, match="missing from the file"):
        load_weights(model, read_checkpoint(tmp_path / "part.pth"), warm_start=True)
    rates = {
        x: group["lr"]
        for group in build_optimizer(cfg, model).param_groups
        for x in group["params"]
    }
    assert {rates[x] for x in get_bottom_up(model).parameters()} == {cfg.SOLVER.BASE_LR / 2}


def test_training_prediction_and_export(settings, data, tmp_path):
    train_two_steps(data, tmp_path, *to_overrides(settings), "MODEL.MASK_ON", False)
    weights = load_model_weights(tmp_path / "model_final.pth")
    offsets = [value for name, value in weights.items() if name.endswith("offset_weight")]
    assert sum(bool(value.any()) for value in offsets) == 3 * settings.get(
        "MODEL.FPN.DEFORM_ON", True
    )
    assert len(Detector.load(tmp_path, threshold=0.0)(data / "val/0.png")) > 0
    # The command compares the file's detections with the model's.
    run_cli("export", tmp_path, "--output", tmp_path / "model.onnx", "--size", "64x96")


class DeclaringBackbone(DeformableFPN):
    """Has every member of the backbone contract."""

    def __init__(self, cfg, input_shape):
        resnet, settings = build_resnet_backbone(cfg, input_shape), cfg.MODEL.FPN
        super().__init__(
            resnet, settings.IN_FEATURES, settings.OUT_CHANNELS, top_block=LastLevelMaxPool()
        )

    @staticmethod
    def get_preprocessing(cfg):
        return {"MODEL.PIXEL_STD": [255.0] * 3}

    def load_pretrained(self, weights):
        self.bottom_up.stem.conv1.weight.data.copy_(weights["first"])

    def get_lr_factors(self, factor, decay):
        return {self.bottom_up.stem.conv1.weight: factor * decay}

    def supports_margin(self):
        return True


@pytest.mark.parametrize("has_file", [False, True])
def test_a_backbones_declarations_replace_the_defaults(data, tmp_path, monkeypatch, has_file):
    monkeypatch.setitem(BACKBONE_REGISTRY._obj_map, "Declaring", DeclaringBackbone)
    torch.save({"first": torch.ones(16, 3, 7, 7)}, path := tmp_path / "a.pth")
    settings = {"MODEL.BACKBONE.NAME": "Declaring", "DATASETS.TRAIN": f"{data}:train"}
    settings |= {"SOLVER.LAYER_LR_DECAY": 0.5, "MODEL.WEIGHTS": path if has_file else ""}
    layers = build_weights_layers(read_checkpoint(path), warm_start=True) if has_file else []
    cfg = build_tiny_config(*to_overrides(settings))
    cfg = resolve_training_config(cfg, load_splits(cfg), 1, layers)
    assert cfg.MODEL.PIXEL_STD == [255.0] * 3
    load_weights(model := build_model(cfg), read_checkpoint(path), warm_start=True)
    weight = model.backbone.bottom_up.stem.conv1.weight
    assert (weight == 1).all() and can_ignore_margin(model.backbone)
    groups = build_optimizer(cfg, model).param_groups
    (parameters,) = (x["params"] for x in groups if x["lr"] == cfg.SOLVER.BASE_LR / 2)
    assert len(parameters) == 1 and parameters[0] is weight
