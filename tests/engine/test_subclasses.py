"""The usual overrides of `DefaultTrainer` keep validation, the best model and the report."""

import copy
import json

import pytest
import torch
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, DatasetEvaluators
from helpers import assert_same_weights, build_tiny_config, load_json, write_coco
from samples import build_voc, write, write_image

from accurate_rcnn import Detector, Trainer
from accurate_rcnn.checkpoint import read_checkpoint
from accurate_rcnn.data.catalog import load_ground_truth
from accurate_rcnn.engine import run
from accurate_rcnn.engine.launch import Cluster
from accurate_rcnn.engine.testing.runner import export_ground_truth


def train_run(trainer_class, data, directory, *overrides, resume=False):
    names = "DATASETS.TRAIN", f"{data}:train", "DATASETS.TEST", f"{data}:val"
    schedule = "SOLVER.MAX_ITER", 4, "TEST.EVAL_PERIOD", 2, "SOLVER.WARMUP_ITERS", 0
    cfg = build_tiny_config(*names, *schedule, "OUTPUT_DIR", directory, *overrides)
    run.train(cfg, Cluster(), resume, trainer_class=trainer_class)


class ImageCounter(DatasetEvaluator):
    def reset(self):
        self.count = 0

    def process(self, inputs, outputs):
        self.count += sum(output["instances"].has("pred_masks") for output in outputs)

    def evaluate(self):
        return {"images": {"count": self.count}}


class CocoTrainer(Trainer):
    @classmethod
    def build_evaluator(cls, cfg, dataset_name):
        return COCOEvaluator(dataset_name, output_dir=cfg.OUTPUT_DIR, use_fast_impl=False)


class TwoEvaluatorTrainer(Trainer):
    @classmethod
    def build_evaluator(cls, cfg, dataset_name):
        return DatasetEvaluators([super().build_evaluator(cfg, dataset_name), ImageCounter()])


class OwnTestTrainer(Trainer):
    @classmethod
    def test(cls, cfg, model, evaluators=None):
        return super().test(cfg, model, [ImageCounter()])


@pytest.mark.parametrize("trainer_class", [CocoTrainer, TwoEvaluatorTrainer, OwnTestTrainer])
def test_other_evaluators_keep_the_best_model_and_the_report(
    data, trained, tmp_path, trainer_class
):
    settings = "MODEL.WEIGHTS", trained, "MODEL.MASK_ON", True, "SOLVER.BASE_LR", 1e-5
    train_run(trainer_class, data, tmp_path, *settings)
    scores, metrics = (
        load_json(tmp_path / "evaluation.json"),
        (tmp_path / "metrics.json").read_text(),
    )
    assert read_checkpoint(tmp_path / "model_best.pth").score == scores["bbox"]["AP"] > 30
    assert (tmp_path / "report.html").exists() and not list(data.parent.glob("*_coco_format.json"))
    if trainer_class is CocoTrainer:
        final_score = read_checkpoint(tmp_path / "model_final.pth").score
        assert json.loads(metrics.splitlines()[-1])["bbox/AP"] == pytest.approx(final_score)
    else:
        assert '"images/count": 8' in metrics


@pytest.mark.usefixtures("calibration")
def test_a_run_directory_means_its_best_model(data, trained, tmp_path, capsys):
    class DegradingTrainer(CocoTrainer):
        def run_step(self):
            super().run_step()
            if self.iter == 2:
                self.model.roi_heads.box_predictor.cls_score.bias.data[-1] = 100

    settings = "MODEL.WEIGHTS", trained, "SOLVER.BASE_LR", 1e-5, "SOLVER.EARLY_STOP_PATIENCE", 1
    train_run(DegradingTrainer, data, tmp_path, *settings, "SOLVER.MAX_ITER", 20)
    output, scores = capsys.readouterr().out, load_json(tmp_path / "evaluation.json")
    assert "Stopping early" in output and "model_best.pth, from step 2" in output
    assert read_checkpoint(tmp_path / "model_final.pth").score == 0
    assert scores["model"] == "model_best.pth" and scores["bbox"]["AP"] > 30
    assert "model_best.pth" in (tmp_path / "report.html").read_text()
    assert len(Detector.load(tmp_path)(data / "val/0.png")) > 0
    assert len(Detector.load(tmp_path / "model_final.pth")(data / "val/0.png")) == 0


class PlainStepTrainer(Trainer):
    """As Detectron2's users write it."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.loss_weight = 2

    def run_step(self):
        examples = next(self._trainer._data_loader_iter)
        torch.manual_seed(self.iter)
        losses = self.model(examples)
        self.optimizer.zero_grad()
        (self.loss_weight * sum(losses.values())).backward()
        self._trainer._write_metrics(losses, 0.0)
        self.optimizer.step()


def test_an_overridden_step_is_validated_and_resumes_exactly(small_data, tmp_path):
    constant_rate = "SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR"
    train_run(PlainStepTrainer, small_data, tmp_path / "a", *constant_rate)
    train_run(PlainStepTrainer, small_data, tmp_path / "b", *constant_rate, "SOLVER.MAX_ITER", 2)
    train_run(PlainStepTrainer, small_data, tmp_path / "b", *constant_rate, resume=True)
    state = read_checkpoint(tmp_path / "a/model_final.pth").trainer
    assert (state["iteration"], state["best"]["last_validated"]) == (3, 4)
    assert_same_weights(tmp_path / "a/model_final.pth", tmp_path / "b/model_final.pth")


def test_a_stock_loader_gets_the_models_labels(data, tmp_path):
    class StockLoaderTrainer(Trainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader(cfg, mapper=DatasetMapper(cfg, True))

    content = write_coco(tmp_path / "other", 1, classes=["blue", "red"])
    names = f"{data}:train", f"{tmp_path}/other:train"
    cfg = build_tiny_config("DATASETS.TRAIN", names, "OUTPUT_DIR", tmp_path / "run")
    trainer = StockLoaderTrainer(cfg)
    examples = (x for batch in trainer._trainer._data_loader_iter for x in batch)
    example = next(x for x in examples if "other" in x["file_name"])
    expected = [[2, 0][annotation["category_id"] - 1] for annotation in content["annotations"]]
    assert example["instances"].gt_classes.tolist() == expected
    assert trainer.cfg.is_frozen() and not cfg.is_frozen() and cfg.MODEL.ROI_HEADS.NUM_CLASSES == 80


def test_another_evaluator_does_not_change_our_ground_truth(tmp_path):
    write_image(tmp_path / "data/a.jpg")
    write(tmp_path / "data/a.xml", build_voc(extra="<difficult>1</difficult>"))
    name = f"{tmp_path}/data:all"
    expected = copy.deepcopy(load_ground_truth(name).records)
    export_ground_truth(build_tiny_config("DATASETS.TEST", name, "OUTPUT_DIR", tmp_path / "run"))
    assert load_ground_truth(name).records == expected
