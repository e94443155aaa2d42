"""The scores, the operating point and the errors of one set of detections on one split."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..data.records import Split, compute_detection_limit, has_masks
from ..errors import escape_control_characters
from .coco import compute_coco_scores
from .detections import Detections, GroundTruthArrays
from .matching import match_detections, rank_detections
from .operating_point import (
    ERROR_TYPES,
    Diagnosis,
    diagnose_errors,
    find_best_threshold,
    select_threshold,
)
from .voc import compute_voc_scores


class Evaluation:
    def __init__(
        self,
        split: Split,
        detections: list[Detections],
        max_detections: int = 100,
        oks_sigmas: Sequence[float] = (),
    ) -> None:
        """
        Args:
            split: the ground truth.
            detections: one element for each of `split.records`.
            max_detections: COCO's limit, which is raised for images with more objects.
            oks_sigmas: one for each keypoint, if those are to be scored.
        """
        self.split, self.detections = split, detections
        # How many of the images the model was trained on, or None if it does not know.
        self.trained_count: int | None = None
        self.model_name: str | None = None  # the checkpoint's file name
        self.is_augmented = self.has_fixed_threshold = False
        records, classes = split.records, split.classes
        self.ground_truths = [GroundTruthArrays.from_record(record) for record in records]
        self.matches = [match_detections(*pair) for pair in zip(detections, self.ground_truths)]
        self.ranking = rank_detections(
            self.ground_truths, detections, [m.outcomes for m in self.matches], len(classes)
        )

        max_detections = max(max_detections, compute_detection_limit(records))
        with_masks = has_masks(records) and any(x.masks is not None for x in detections)
        tasks = ["bbox", "segm"] if with_masks else ["bbox"]
        if oks_sigmas and any("keypoints" in x for r in records for x in r["annotations"]):
            tasks.append("keypoints")
        inputs = records, detections, classes, max_detections, oks_sigmas
        self.scores = {task: compute_coco_scores(task, *inputs) for task in tasks}
        if split.voc_year:
            self.scores["voc"] = compute_voc_scores(records, detections, classes, split.voc_year)
        self.scores["operating_point"] = find_best_threshold(self.ranking)

    @property
    def threshold(self) -> float:
        return self.scores["operating_point"]["threshold"]

    def set_threshold(self, threshold: float | None) -> None:
        """Put the operating point at `threshold`. With None it stays where F1 is best."""
        if threshold is not None:
            self.scores["operating_point"] = select_threshold(self.ranking, np.array([threshold]))
            self.has_fixed_threshold = True
            for name in ("diagnoses", "errors"):
                vars(self).pop(name, None)

    @cached_property
    def diagnoses(self) -> list[Diagnosis]:
        images = zip(self.detections, self.ground_truths, self.matches)
        return [diagnose_errors(*image, self.threshold) for image in images]

    @cached_property
    def errors(self) -> dict[str, int]:
        total = sum((diagnosis.errors for diagnosis in self.diagnoses), Counter[str]())
        return {name: total[name] for name in ERROR_TYPES}

    def to_json(self) -> dict[str, Any]:
        """The content of `evaluation.json`. JSON has no NaN, so an undefined score is null."""
        scores = {
            task: {key: None if math.isnan(value) else value for key, value in values.items()}
            for task, values in self.scores.items()
        }
        return {
            "data": self.split.name,
            "model": self.model_name,
            "test_time_augmentation": self.is_augmented,
            "images": len(self.split.records),
            "images_trained_on": self.trained_count,
            **scores,
            "errors": self.errors,
        }

    def format_summary(self) -> str:
        name = escape_control_characters(self.split.name)
        lines = [f"{name}, {len(self.split.records):,} images:"]
        if self.trained_count:
            lines.append(
                f"  The model was trained on {self.trained_count:,} of them, "
                "so these scores are too high."
            )
        for task, title in (("bbox", "boxes"), ("segm", "masks"), ("keypoints", "keypoints")):
            if scores := self.scores.get(task):
                values = "  ".join(f"{key} {scores[key]:.1f}" for key in ("AP", "AP50", "AP75"))
                lines.append(
                    f"  {title}: {values}  (up to {scores['max_detections']} detections an image "
                    "and class)"
                )
        if voc := self.scores.get("voc"):
            lines.append(f"  VOC mAP {voc['mAP']:.1f} by the {voc['rule']} rule")
        template = "threshold {threshold:.2f}: precision {precision:.1f}, recall {recall:.1f}"
        prefix = "  " if self.has_fixed_threshold else "  best "
        return "\n".join([*lines, prefix + template.format(**self.scores["operating_point"])])
