from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ..data.reading.class_selection import map_predicted_labels
from ..data.records import Split
from ..data.splits.holdout import SPLIT_NAME, write_split_file
from ..utils.log import logger
from ..utils.output_directory import require_writable
from .detections import Detections
from .results import write_results
from .scoring import Evaluation


class Evaluator(DatasetEvaluator):
    """COCO's scores, and VOC's for VOC data. Each rank processes its part of the images.

    Args:
        split: the ground truth, with the model's labels.
        max_detections: COCO's limit for each image and class.
        directory: where to write a COCO results file, if anywhere.
        oks_sigmas: the tolerance of each keypoint, if the model predicts any.
    """

    def __init__(
        self,
        split: Split,
        max_detections: int = 100,
        directory: Path | None = None,
        oks_sigmas: Sequence[float] = (),
    ) -> None:
        self.split, self.max_detections, self.directory = split, max_detections, directory
        self.oks_sigmas = oks_sigmas
        self.reset()

    def reset(self) -> None:
        self.has_run = False
        self._detections: dict[str, Detections] = {}
        self.evaluation: Evaluation | None = None  # on the main process, after `evaluate`

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for example, output in zip(inputs, outputs):
            instances = output["instances"]
            detections = Detections.from_instances(instances).encode_masks(instances.image_size)
            self._detections[example["file_name"]] = detections

    def evaluate(self) -> dict[str, dict[str, float]]:
        self.has_run = True
        rank_results = comm.gather(self._detections)
        if not comm.is_main_process():
            return {}
        by_file = {name: x for rank_result in rank_results for name, x in rank_result.items()}
        detections = [by_file[record["file_name"]] for record in self.split.records]
        if self.split.class_map:
            labels = np.array(map_predicted_labels(self.split.classes, self.split.class_map))
            detections = [replace(x, labels=labels[x.labels]) for x in detections]
            detections = [x[x.labels >= 0] for x in detections]
        location = ""
        if self.directory:
            require_writable(self.directory)
            path = self.directory / "coco_instances_results.json"
            write_results(path, self.split, detections)
            location = f" The detections are in {path}."
            # `evaluate --results` cannot tell from the data which images these are.
            if self.split.is_held_out:
                write_split_file(self.directory, self.split.records)
            else:
                (self.directory / SPLIT_NAME).unlink(missing_ok=True)
        if not any(record["annotations"] for record in self.split.records):
            logger.info(f"{self.split.name} has no labels, so it has no score.{location}")
            return {}
        self.evaluation = Evaluation(self.split, detections, self.max_detections, self.oks_sigmas)
        return self.evaluation.scores
