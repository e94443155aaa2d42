"""The model name `coco`, with a narrow model in the zoo's format in the download cache."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from helpers import load_json, load_model_weights, run_cli, train_two_steps, write_coco
from iopath.common.file_io import HTTPURLHandler
from PIL import Image

from accurate_rcnn import Detector, UserError
from accurate_rcnn.checkpoint.sources import resolve_weights_path
from accurate_rcnn.config import find_config

NAME = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x"
CACHE_NAME = f"detectron2/{NAME}/137849600/model_final_f10217.pkl"
SMALL = ["INPUT.MIN_SIZE_TEST", 64, "MODEL.RPN.POST_NMS_TOPK_TEST", 20]
NARROW = {
    "RESNETS.STEM_OUT_CHANNELS": 8,
    "RESNETS.RES2_OUT_CHANNELS": 16,
    "RESNETS.WIDTH_PER_GROUP": 4,
    "FPN.OUT_CHANNELS": 8,
    "ROI_BOX_HEAD.FC_DIM": 8,
    "ROI_MASK_HEAD.CONV_DIM": 8,
    "DEVICE": "cpu",
}


@pytest.fixture(autouse=True)
def isolate_downloads(tmp_path, monkeypatch):
    def get_cached_path(_handler, url, **_options):
        path = tmp_path / "cache" / url.removeprefix("https://dl.fbaipublicfiles.com/")
        if not path.is_file():
            raise OSError("no network")
        return str(path)

    monkeypatch.setattr(HTTPURLHandler, "_get_local_path", get_cached_path)
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stock_config(tmp_path):
    """Stock's config for the file that it puts into the cache."""
    cfg, path = get_cfg(), tmp_path / "cache" / CACHE_NAME
    cfg.merge_from_file(str(find_config(NAME)))
    narrow = [x for key, value in NARROW.items() for x in (f"MODEL.{key}", value)]
    cfg.merge_from_list([*narrow, *SMALL, "MODEL.WEIGHTS", str(path)])
    weights = build_model(cfg).state_dict()
    for name, value in weights.items():
        if name.endswith(("stem.conv1.weight", "conv3.weight", "shortcut.weight")):
            value *= 0.02 if "stem" in name else 0.5
    weights["roi_heads.box_predictor.cls_score.bias"][[0, 2]] = torch.tensor([4.0, 3.0])
    weights["roi_heads.box_predictor.cls_score.weight"] *= 50
    arrays = {name: value.numpy() for name, value in weights.items()}
    path.parent.mkdir(parents=True)
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}))
    return cfg


def test_coco_predicts_as_stock_does(stock_config, data):
    image = np.asarray(Image.open(data / "val/0.png"))[:, :, ::-1]
    expected = DefaultPredictor(stock_config)(image)["instances"]
    detector = Detector.load("coco", device="cpu", precision="fp32", overrides=SMALL)
    actual = detector(image)
    assert detector.class_names[:3] == ["person", "bicycle", "car"] and len(expected) > 3
    assert torch.equal(actual.pred_classes, expected.pred_classes)
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        actual.pred_boxes.tensor, expected.pred_boxes.tensor, atol=0.01, rtol=0
    )


def test_commands_take_coco_beside_a_data_set_of_that_name(stock_config):
    write_coco(Path("coco/train"), 4, classes=["car", "person"])
    write_coco(Path("coco/val"), 2, seed=1, classes=["car", "person"])
    Image.open("coco/val/0.png").resize((480, 16)).save("strip.png")  # stays small when resized
    run_cli("predict", "coco", "strip.png", "--output", "out", "--threshold", 0.3)
    assert load_json("out/predictions.json")[0]["detections"][0]["class"] == "person"
    run_cli("evaluate", "coco", "--data", "coco", "--output", "scores", *SMALL)
    assert "AP-person" in load_json("scores/evaluation.json")["segm"]

    options = "MODEL.WEIGHTS", "coco", "SOLVER.BASE_LR", 1e-9, "INPUT.MIN_SIZE_TRAIN", 64, *SMALL
    train_two_steps("coco", "run", *options, config="finetune/accurate_rcnn_R_18_FPN")
    name = "roi_heads.box_predictor.cls_score.weight"
    rows = pickle.loads(Path(stock_config.MODEL.WEIGHTS).read_bytes())["model"][name][[2, 0, 80]]
    np.testing.assert_allclose(load_model_weights("run/model_final.pth")[name], rows, atol=1e-6)
    cfg = Detector.load("run").cfg
    assert (cfg.MODEL.RESNETS.DEPTH, cfg.INPUT.FORMAT) == (50, "BGR")


def test_a_run_directory_named_coco_takes_precedence(stock_config):
    for source in ("./coco", Path("coco")):
        with pytest.raises(UserError, match="no checkpoint coco"):
            resolve_weights_path(source)
    Path("coco").mkdir()
    Path("coco/last_checkpoint").touch()
    with pytest.raises(UserError, match="no checkpoint coco"):
        resolve_weights_path("coco")
    Path("coco/model_best.pth").touch()
    assert resolve_weights_path("coco") == Path("coco/model_best.pth")


def test_a_failed_download_names_the_path_in_the_cache(tmp_path):
    with pytest.raises(UserError, match=f"save it here as {tmp_path}/cache/{CACHE_NAME}"):
        Detector.load("coco")
