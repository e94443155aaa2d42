"""Every key that is set takes effect or is an error, and each value has a known source."""

import runpy
import shutil
import sys
from datetime import timedelta

import pytest
import torch
from detectron2.config import get_cfg
from helpers import (
    ROOT,
    TINY,
    build_tiny_config,
    load_json,
    run_cli,
    run_failing_cli,
    run_python,
    train_two_steps,
    write_coco,
)
from samples import write

from accurate_rcnn import Detector, UserError, add_accurate_rcnn_config
from accurate_rcnn.checkpoint import read_checkpoint, write_checkpoint
from accurate_rcnn.config import load_config
from accurate_rcnn.engine import launch
from accurate_rcnn.engine.run import train
from accurate_rcnn.modeling import EIoUMatcher
from accurate_rcnn.modeling.build import build_model

PLUGIN = """
from detectron2.config import CfgNode
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from detectron2.modeling.roi_heads import FastRCNNConvFCHead

def add_wide_config(cfg):
    cfg.MODEL.WIDE = CfgNode({"WIDTH": 8})

@ROI_BOX_HEAD_REGISTRY.register()
class WideHead(FastRCNNConvFCHead):
    @classmethod
    def from_config(cls, cfg, input_shape):
        return super().from_config(cfg, input_shape) | {"fc_dims": [cfg.MODEL.WIDE.WIDTH]}
"""


def run_train_net(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["train_net.py", *map(str, words)])
    runpy.run_path(str(ROOT / "train_net.py"), run_name="__main__")


def test_eiou_matcher_refuses_an_iou_matrix():
    matrix = torch.tensor([[0.1, 0.9]])
    assert EIoUMatcher([0.5], [0, 1], power=0)(matrix)[1].tolist() == [0, 1]
    with pytest.raises(UserError, match="match_boxes"):
        EIoUMatcher([0.5], [0, 1])(matrix)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ("faster_rcnn_R_50_C4_1x", "MODEL.FRM.ENABLED"),
        ("faster_rcnn_R_50_C4_1x", "MODEL.EIOU.ROI_MATCH_ON"),
        ("faster_rcnn_R_50_DC5_1x", "MODEL.FPN.DEFORM_ON"),
        ("retinanet_R_50_FPN_1x", "MODEL.EIOU.ROI_MATCH_ON"),
        ("retinanet_R_50_FPN_1x", "MODEL.ROI_BOX_HEAD.QUALITY_ON"),
    ],
)
def test_a_switch_without_its_component_is_an_error(config, key):
    overrides = ["MODEL.ROI_BOX_HEAD.FC_DIM", 8, "MODEL.DEVICE", "cpu"]
    with pytest.raises(UserError, match=f"{key} True needs"):
        build_model(load_config(f"COCO-Detection/{config}", [*overrides, key, True]))


def test_a_subclass_of_stock_heads_names_the_switches_that_it_lacks(monkeypatch):
    from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads

    monkeypatch.setitem(ROI_HEADS_REGISTRY._obj_map, "Own", type("Own", (StandardROIHeads,), {}))
    with pytest.raises(UserError, match=r"ROI_MATCH_ON(?s:.*)FRM.ENABLED(?s:.*)VOTE_THRESH"):
        build_model(build_tiny_config("MODEL.ROI_HEADS.NAME", "Own"))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["MODEL.ROI_HEADS.NUM_CLASSES", 3], "NUM_CLASSES is 3"),
        (["SOLVER.EARLY_STOP_PATIENCE", 3, "TEST.EVAL_PERIOD", 0], "needs DATASETS.TEST"),
        (["MODEL.KEYPOINT_ON", True], "names no keypoints"),
        (["--config", "configs/COCO-Detection/accurate_rcnn_R_50_FPN_1x.py"], "is a LazyConfig"),
        (["--import", "absent_module"], "Cannot import absent_module"),
        (["MODEL.WIDE.WIDTH", 3], "--import"),
    ],
)
def test_contradictory_settings(data, tmp_path, capsys, overrides, expected):
    words = "train", "--data", data, "--output", tmp_path, "--config", TINY, *overrides
    assert expected in run_failing_cli(capsys, *words)


@pytest.mark.parametrize(
    ("overrides", "expected"), [([], 200), (["TEST.DETECTIONS_PER_IMAGE", 100], 100)]
)
def test_an_explicit_detection_limit_is_kept(tmp_path, overrides, expected):
    for seed, split in enumerate(("train", "val")):
        content = write_coco(tmp_path / "data" / split, 2, seed, masks=False)
        first = content["annotations"][0]
        content["annotations"] += [first | {"bbox": [x / 2, 5, 20, 20]} for x in range(110)]
        write(tmp_path / "data" / split / "labels.json", content)
    train_two_steps(tmp_path / "data", tmp_path / "run", *overrides)
    run_cli("evaluate", tmp_path / "run", "--data", tmp_path / "data", "--output", tmp_path / "out")
    assert Detector.load(tmp_path / "run").cfg.TEST.DETECTIONS_PER_IMAGE == expected
    assert (
        f"TEST.DETECTIONS_PER_IMAGE {300 - expected}" not in (tmp_path / "out/log.txt").read_text()
    )


def test_the_log_has_the_source_of_each_value(trained):
    lines = (trained / "log.txt").read_text().splitlines()
    sources = {line.split()[0]: line.partition("  # ")[2] for line in lines if "  # " in line}
    assert sources["SOLVER.OPTIMIZER"] == "recipe: Base-Finetune.yaml"
    assert sources["SOLVER.BASE_LR"] == f"user: {TINY}"
    assert sources["MODEL.MASK_ON"] == "data: masks"
    assert sources["OUTPUT_DIR"] == "user: override"


def test_a_warm_start_takes_architecture_size_and_rows_by_name(trained, tmp_path):
    write_coco(tmp_path / "data", 6, seed=7, classes=["blue", "Red"])
    settings = "MODEL.WEIGHTS", trained, "SOLVER.BASE_LR", 1e-12, "MODEL.DEVICE", "cpu"
    train_two_steps(tmp_path / "data", tmp_path / "run", *settings, config="accurate_rcnn_R_18_FPN")
    old, new = read_checkpoint(trained), read_checkpoint(tmp_path / "run")
    for key in ("INPUT.MIN_SIZE_TEST", "MODEL.FPN.OUT_CHANNELS", "MODEL.ANCHOR_GENERATOR.SIZES"):
        assert new.config[key] == old.config[key]
    layers = {"box_predictor.cls_score": 1, "box_predictor.bbox_pred": 4, "mask_head.predictor": 1}
    for layer, count in layers.items():
        old_rows, new_rows = (
            x.weights[f"roi_heads.{layer}.weight"].split(count) for x in (old, new)
        )
        torch.testing.assert_close(new_rows[1:], (old_rows[0], *old_rows[2:]))
        assert not any(torch.allclose(new_rows[0], rows, atol=1e-4) for rows in old_rows)


def test_a_refused_resume_changes_no_file(trained, tmp_path, capsys):
    def read_files():
        return {
            x.name: x.read_bytes() for x in run.iterdir() if x.is_file() and x.name != "log.txt"
        }

    run = shutil.copytree(trained, tmp_path / "run")
    write_coco(tmp_path / "data", 6, seed=1, classes=["cat", "dog"])
    expected = read_files()
    words = "train", "--data", tmp_path / "data", "--output", run, "--resume", "--epochs", 999
    assert "has the classes red, green" in run_failing_cli(capsys, *words)
    assert read_files() == expected


def test_train_net_resumes_an_empty_directory_afresh(data, tmp_path, monkeypatch, capsys):
    names = "DATASETS.TRAIN", f"{data}:train", "DATASETS.TEST", f"{data}:val"
    settings = *names, "OUTPUT_DIR", tmp_path, "SOLVER.MAX_ITER", 1
    with pytest.raises(SystemExit, match="2"):
        run_train_net(monkeypatch, "--config-file", TINY, "--resume", "--eval-only", *settings)
    run_train_net(monkeypatch, "--config-file", TINY, "--resume", *settings)
    assert "starts afresh" in capsys.readouterr().out
    for path in (*tmp_path.glob("*.pth"), tmp_path / "last_checkpoint"):
        path.unlink()
    with pytest.raises(SystemExit, match="2"):
        run_train_net(monkeypatch, "--config-file", TINY, "--resume", *settings)
    assert "nothing to resume" in capsys.readouterr().err


def test_an_imported_module_adds_keys_and_components_on_every_rank(data, tmp_path, capsys):
    write(plugin := tmp_path / "wide_head.py", PLUGIN)
    write(tmp_path / "own.yaml", f"_BASE_: {TINY}\nMODEL:\n  WIDE:\n    WIDTH: 24\n")
    settings = "MODEL.ROI_BOX_HEAD.NAME", "WideHead", "SOLVER.MAX_ITER", 1, "--num-gpus", 2
    run, command = tmp_path / "run", ("-m", "accurate_rcnn")
    options = "--import", plugin, "--config", tmp_path / "own.yaml", "--output", run
    run_python(*command, "train", "--data", data, *options, *settings)
    assert len(read_checkpoint(run).weights["roi_heads.box_head.fc1.bias"]) == 24
    predict = "predict", run, data / "val/0.png", "--output", tmp_path / "out"
    assert "--import" in run_failing_cli(capsys, *predict)
    run_python(*command, *predict, "--import", plugin)
    assert load_json(tmp_path / "out/predictions.json")[0]["status"] == "ok"


def test_the_process_group_has_detectron2s_timeout(monkeypatch):
    def record_timeout(*_args, timeout, **_options):
        raise TimeoutError(timeout)

    monkeypatch.setattr(torch.distributed, "init_process_group", record_timeout)
    with pytest.raises(TimeoutError, match=str(timedelta(minutes=30))):
        launch._run_rank(None, False, "env://", 0, 1, 2)


def test_a_config_from_merge_from_file_takes_the_weights_preprocessing(data, tmp_path):
    add_accurate_rcnn_config(cfg := get_cfg())
    cfg.merge_from_file(TINY)
    stored = build_tiny_config("INPUT.FORMAT", "BGR", "SOLVER.AMP.ENABLED", True)
    write_checkpoint(tmp_path / "start.pth", build_model(stored), stored)
    assert Detector.load(tmp_path / "start.pth", precision="fp32").cfg.SOLVER.AMP.ENABLED
    cfg.MODEL.WEIGHTS, cfg.OUTPUT_DIR = str(tmp_path / "start.pth"), str(tmp_path / "run")
    cfg.DATASETS.TRAIN, cfg.SOLVER.MAX_ITER = (f"{data}:train",), 1
    train(cfg, launch.Cluster())
    assert Detector.load(tmp_path / "run").cfg.INPUT.FORMAT == "BGR"
