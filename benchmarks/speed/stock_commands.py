"""Stock Detectron2's ways to train, evaluate and predict, with bf16 and channels-last.

Usage: stock_commands.py train|evaluate|predict CONFIG DATA_DIRECTORY
"""

import json
import sys
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.data.datasets import register_coco_instances
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.evaluation import COCOEvaluator
from detectron2.evaluation.coco_evaluation import instances_to_coco_json

from accurate_rcnn.config import get_default_config

from .variants import tune_stock


class TunedTrainer(DefaultTrainer):
    @classmethod
    def build_model(cls, cfg: CfgNode) -> Any:
        model = super().build_model(cfg)
        autocast = tune_stock(model)
        model.register_forward_pre_hook(lambda *_: autocast.__enter__() and None)
        model.register_forward_hook(lambda *_: autocast.__exit__(None, None, None) or None)
        return model


def main(command: str, config_path: str, data_directory: str) -> None:
    cfg = get_default_config()
    cfg.merge_from_file(config_path)
    for split in ("train", "val"):
        directory = Path(data_directory, split)
        register_coco_instances(split, {}, str(directory / "annotations.json"), str(directory))
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("train",), () if command == "train" else ("val",)
    if command == "train":
        trainer = TunedTrainer(cfg)
        trainer.resume_or_load(resume=False)
        trainer.train()
    elif command == "evaluate":
        model = TunedTrainer.build_model(cfg)
        DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
        # The fast implementation needs the compiled extension.
        evaluator = COCOEvaluator("val", output_dir=cfg.OUTPUT_DIR, use_fast_impl=False)
        TunedTrainer.test(cfg, model, [evaluator])
    else:
        predictor, results = DefaultPredictor(cfg), []
        predict = tune_stock(predictor.model)(predictor)
        for path in sorted(Path(data_directory, "val").glob("*.jpg")):
            instances = predict(read_image(str(path), "BGR"))["instances"].to("cpu")
            results += instances_to_coco_json(instances, path.name)
        Path(cfg.OUTPUT_DIR, "predictions.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
