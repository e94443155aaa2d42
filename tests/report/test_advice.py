from collections import Counter

import numpy as np
import pytest
from helpers import CLASSES, load_json

from accurate_rcnn.data.records import Split
from accurate_rcnn.evaluation.detections import Detections
from accurate_rcnn.evaluation.scoring import Evaluation
from accurate_rcnn.report.advice import build_advice
from accurate_rcnn.report.training_facts import TrainingFacts, read_training_facts

CONFIG = {"INPUT.MIN_SIZE_TEST": 320, "INPUT.MAX_SIZE_TEST": 576, "SOLVER.IMS_PER_BATCH": 4}


def advise(image_side=320, side=40, found=(0, 1), scores=(), counts=(500, 500), config=None):
    """Each image has a large cat and a dog of `side` pixels. Box 2 has no label."""
    boxes = np.array([[100, 100, 300, 300], [0, 0, side, side], [0, 200, 90, 300]], float)
    annotations = [{"bbox": boxes[label].tolist(), "category_id": label} for label in (0, 1)]
    record = {"file_name": "", "width": image_side, "height": image_side}
    records = [record | {"image_id": index, "annotations": annotations} for index in range(30)]
    detections = Detections.from_arrays(boxes[list(found)], [0.9] * len(found), np.array(found) % 2)
    evaluation = Evaluation(Split("", records, ["cat", "dog"], {}), [detections] * 30)
    curves = {"bbox/AP": {100 * number: score for number, score in enumerate(scores, 1)}}
    facts = TrainingFacts(CONFIG | (config or {}), 200, Counter(cat=counts[0], dog=counts[1]))
    return {advice.topic: advice for advice in build_advice(evaluation, curves, facts)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"side": 10},  # small, but found
        {"counts": (500, 5)},  # rare, but found
        {"found": [0]},  # missed, but neither small nor rare
        {"scores": [30, 45, 50, 50.4, 50.6, 50.5]},
        {"scores": [30, 50, 50, 48.5, 50, 50.2]},  # a dip is no gain
        {"scores": [53, 56.7, 58.2, 59.8, 59.2]},  # past its peak
        {"scores": [30]},
        {"image_side": 3200, "side": 60, "found": [0], "config": {"INPUT.TILE_SIZE": 640}},
    ],
)
def test_no_rule_applies_without_both_symptom_and_cause(options):
    assert list(advise(**options)) == ["none"]


def test_small_objects_get_tiles_only_if_resizing_shrinks_them():
    advice = advise(image_side=1280, side=48, found=[0])["small_objects"]
    assert advice.command == "--tile 640"  # which makes 48 pixels 24
    assert "finds 0% of those, against 100%" in advice.evidence
    assert advise(side=12, found=[0])["small_objects"].command == "INPUT.MIN_SIZE_TEST 640"


def test_the_learning_curve_decides_between_more_time_and_more_data():
    rising = [10, 20, 30, 35, 38, 39]
    assert advise(scores=rising)["still_improving"].command == "--epochs 24"
    timed = advise(scores=rising, config={"SOLVER.MAX_MINUTES": 5.0})
    assert timed["still_improving"].command == "--minutes 10"
    assert list(advise(scores=[10, 40, 30, 33, 35, 36])) == ["overfitting"]


def test_a_rare_class_with_a_low_score_is_named():
    evidence = advise(found=[0], counts=(20, 7))["few_examples"].evidence
    assert "dog (7 in training, AP50 0)" in evidence and "cat" not in evidence


def test_detections_without_labels_lead_to_the_audit():
    assert advise(found=[0, 1, 2])["unlabelled_objects"].command.startswith("accurate-rcnn audit")


def test_training_facts_come_from_the_run_directory(trained, data, tmp_path):
    facts = read_training_facts(trained)
    annotations = load_json(data / "train/labels.json")["annotations"]
    assert facts.object_counts == Counter(CLASSES[x["category_id"] - 1] for x in annotations)
    assert (facts.image_count, facts.config["INPUT.MIN_SIZE_TEST"]) == (40, 64)
    assert read_training_facts(tmp_path) is None
