"""Keypoints and test-time augmentation, and our configs under Detectron2's own trainers."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from detectron2 import solver
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer, defaults
from detectron2.modeling import GeneralizedRCNNWithTTA, build_model
from detectron2.utils.events import EventStorage
from helpers import ROOT, TINY, build_tiny_config, load_json, run_cli, write_coco
from models import make_examples
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from samples import write

from accurate_rcnn import Detector, Trainer, UserError, add_accurate_rcnn_config
from accurate_rcnn.config import load_config
from accurate_rcnn.data.catalog import load_split
from accurate_rcnn.data.mapper import Mapper
from accurate_rcnn.engine import stock
from accurate_rcnn.engine.optimizer import build_optimizer

R50 = str(ROOT / "configs/COCO-Detection/accurate_rcnn_R_50_FPN_1x")


def write_keypoints(directory, image_count, seed):
    content = write_coco(directory, image_count, seed, masks=False)
    for category in content["categories"]:
        category["keypoints"] = ["left_end", "right_end", "top"]
    for annotation in content["annotations"]:
        x, y, width, height = annotation["bbox"]
        points = [
            x + 2,
            y + height // 2,
            2,
            x + width - 3,
            y + height // 2,
            2,
            x + width // 2,
            y + 2,
            2,
        ]
        annotation |= {
            "keypoints": points,
            "num_keypoints": 3,
            "iscrowd": 0,
            "area": width * height,
        }
        annotation["id"] += 1
    write(directory / "labels.json", content | {"info": {}})


@pytest.mark.usefixtures("calibration")
def test_keypoints_are_learned_and_scored_as_in_pycocotools(trained, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    write_keypoints(data / "train", 20, 1)
    write_keypoints(data / "val", 6, 2)
    settings = ["MODEL.WEIGHTS", trained, "MODEL.KEYPOINT_ON", True, "SOLVER.MAX_ITER", 40]
    settings += ["MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS", (16,), "TEST.KEYPOINT_OKS_SIGMAS", [0.15] * 3]
    run_cli(
        "train", "--data", data, "--output", run, "--config", TINY, *settings, "TEST.EVAL_PERIOD", 0
    )
    ground_truth = COCO(data / "val/labels.json")
    results = ground_truth.loadRes(
        [
            {key: value for key, value in result.items() if key != "bbox"}
            for result in load_json(run / "inference/coco_instances_results.json")
        ]
    )
    oracle = COCOeval(ground_truth, results, "keypoints")
    oracle.params.kpt_oks_sigmas = np.full(3, 0.15)
    for stage in (oracle.evaluate, oracle.accumulate, oracle.summarize):
        stage()
    score = load_json(run / "evaluation.json")["keypoints"]["AP"]
    assert score == pytest.approx(100 * oracle.stats[0], abs=1e-3) and score > 20
    run_cli("predict", run, data / "val/0.png", "--output", tmp_path / "out", "--threshold", 0.05)
    detection = load_json(tmp_path / "out/predictions.json")[0]["detections"][0]
    assert np.shape(detection["keypoints"]) == (3, 3)


def test_a_flip_exchanges_left_and_right_keypoints(tmp_path):
    write_keypoints(tmp_path, 1, 1)
    record = load_split(f"{tmp_path}:train").records[0]
    cfg = build_tiny_config("DATASETS.TRAIN", f"{tmp_path}:train", "MODEL.KEYPOINT_ON", True)
    np.random.seed(0)
    points = torch.cat(
        [Mapper(cfg, True)(record)["instances"].gt_keypoints.tensor for _ in range(8)]
    )
    assert (points[:, 0, 0] < points[:, 1, 0]).all() and points[::2, 0, 0].std() > 10


def test_augmented_scores_are_those_of_stocks_wrapper(data, trained, tmp_path):
    settings = ["TEST.AUG.ENABLED", True, "TEST.AUG.MIN_SIZES", (56, 72), "MODEL.PRECISION", "fp32"]
    run_cli("evaluate", trained, "--data", data, "--output", tmp_path, *settings)
    scores = load_json(tmp_path / "evaluation.json")
    assert scores["test_time_augmentation"] and scores["segm"]["AP50"] > 70
    detector = Detector.load(trained, overrides=settings[2:])
    example = Mapper(detector.cfg, False)(load_split(f"{data}:val").records[0])
    (expected,) = GeneralizedRCNNWithTTA(detector.cfg, detector.model)([example])
    results = load_json(tmp_path / "inference/coco_instances_results.json")
    actual = [result["score"] for result in results if result["image_id"] == 0]
    assert actual == pytest.approx(expected["instances"].scores.tolist(), abs=1e-4)
    with pytest.raises(UserError, match="applies to evaluation"):
        Detector.load(trained, overrides=settings)


def test_training_reports_augmented_scores(data, trained, tmp_path):
    settings = "TEST.AUG.ENABLED", True, "TEST.AUG.MIN_SIZES", (48,), "SOLVER.MAX_ITER", 1
    options = "--output", tmp_path, "--config", TINY, "MODEL.WEIGHTS", trained
    run_cli("train", "--data", data, *options, *settings, "SOLVER.BASE_LR", 1e-9)
    last_metrics = json.loads((tmp_path / "metrics.json").read_text().splitlines()[-1])
    assert 0 < load_json(tmp_path / "evaluation.json")["bbox"]["AP"] != last_metrics["bbox/AP"]


def test_default_trainer_gets_our_optimizer_and_hub_weights(tmp_path, monkeypatch):
    weights = torchvision.models.resnet18().state_dict()
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, **__: tmp_path / "model.safetensors"
    )
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    content = write_coco(tmp_path / "data", 2)
    write(labels := tmp_path / "data/labels.json", content)
    register_coco_instances("for_default_trainer", {}, str(labels), str(labels.parent))
    add_accurate_rcnn_config(cfg := get_cfg())
    cfg.merge_from_file(str(ROOT / "configs/finetune/accurate_rcnn_R_18_FPN.yaml"))
    cfg.merge_from_list(["DATASETS.TRAIN", ("for_default_trainer",), "OUTPUT_DIR", str(tmp_path)])
    cfg.merge_from_list(["SOLVER.MAX_ITER", 2, "SOLVER.WARMUP_ITERS", 0, "SOLVER.IMS_PER_BATCH", 1])
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    loaded = trainer.model.backbone.bottom_up.res5[1].conv2.weight
    assert isinstance(trainer.optimizer, torch.optim.AdamW)
    assert torch.equal(loaded.cpu(), weights["layer4.1.conv2.weight"])
    trainer.train()
    assert not torch.equal(loaded.cpu(), weights["layer4.1.conv2.weight"])
    assert type(DefaultTrainer.build_optimizer(get_cfg(), trainer.model)) is torch.optim.SGD


def test_only_add_accurate_rcnn_config_changes_default_trainer(data, tmp_path, monkeypatch):
    for name in ("build_model", "build_optimizer"):
        monkeypatch.setattr(defaults, name, None)
    stock._replace_default_builders.cache_clear()
    LazyConfig.load(f"{R50}.py")
    Trainer(build_tiny_config("DATASETS.TRAIN", f"{data}:train", "OUTPUT_DIR", tmp_path))
    assert defaults.build_model is None and defaults.build_optimizer is None
    add_accurate_rcnn_config(get_cfg())
    stock._replace_default_builders.cache_clear()
    assert defaults.build_model and defaults.build_optimizer
    assert not hasattr(solver.build_optimizer, "__wrapped__")


def test_the_lazy_config_is_the_yaml_config(tmp_path):
    def summarize_optimizer(optimizer):
        groups = optimizer.param_groups
        return sorted(
            (x["lr"], x["weight_decay"], x["momentum"], p.numel())
            for x in groups
            for p in x["params"]
        )

    lazy, cfg = LazyConfig.load(f"{R50}.py"), load_config(R50, ["MODEL.DEVICE", "cpu"])
    models = instantiate(lazy.model), build_model(cfg)
    for name, value in models[1].state_dict().items():
        if name.endswith("conv3.norm.weight"):
            value.fill_(0.1)
    DetectionCheckpointer(models[1], tmp_path).save("model")
    models[0].load_state_dict(torch.load(tmp_path / "model.pth")["model"])
    examples, losses = make_examples(), []
    for model in models:
        torch.manual_seed(0)
        with EventStorage(), torch.no_grad():
            losses.append(model(examples))
    torch.testing.assert_close(*losses)
    lazy.optimizer.params.model = models[0]
    optimizers = instantiate(lazy.optimizer), build_optimizer(cfg, models[1])
    assert summarize_optimizer(optimizers[0]) == summarize_optimizer(optimizers[1])
    assert (lazy.train.max_iter, lazy.train.init_checkpoint) == (
        cfg.SOLVER.MAX_ITER,
        cfg.MODEL.WEIGHTS,
    )


def test_the_zoos_retinanet_trains_and_predicts(data, tmp_path):
    widths = {"STEM_OUT_CHANNELS": 8, "RES2_OUT_CHANNELS": 16, "WIDTH_PER_GROUP": 4, "NORM": "BN"}
    settings = [x for key, value in widths.items() for x in (f"MODEL.RESNETS.{key}", value)]
    settings += ["MODEL.WEIGHTS", "", "MODEL.FPN.OUT_CHANNELS", 8, "INPUT.MIN_SIZE_TRAIN", 64]
    settings += ["SOLVER.MAX_ITER", 1, "SOLVER.STEPS", (), "DATALOADER.NUM_WORKERS", 0]
    settings += ["MODEL.MASK_ON", False, "MODEL.RETINANET.SCORE_THRESH_TEST", 0.0]
    options = "--output", tmp_path, "--config", "COCO-Detection/retinanet_R_50_FPN_1x"
    run_cli("train", "--data", data, *options, *settings)
    instances = Detector.load(tmp_path, threshold=0.0)(data / "val/0.png")
    assert len(instances) == 100 and instances.pred_classes.max() < 2
    assert len(Detector.load(tmp_path, threshold=0.9)(data / "val/0.png")) == 0
