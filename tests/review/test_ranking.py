"""The ranking, on a simulated model whose detections follow from known objects."""

from functools import partial

import numpy as np
import pytest

from accurate_rcnn.data.records import Split
from accurate_rcnn.evaluation.detections import Detections, GroundTruthArrays, compute_ious
from accurate_rcnn.review.evidence import ImageEvidence
from accurate_rcnn.review.ranking import rank_suspects
from benchmarks.audit import match_suspects, plant_errors

CLASSES = ["a", "b", "c"]


def make_records(generator, image_count):
    """Each image has an object in each of its four corners."""
    records = []
    for index in range(image_count):
        corners = np.array([[0, 0], [0, 200], [200, 0], [200, 200]]) + generator.uniform(
            20, 80, (4, 2)
        )
        boxes = np.hstack([corners, corners + generator.uniform(40, 70, (4, 2))])
        annotations = [
            {"bbox": box, "category_id": int(generator.integers(3))} for box in boxes.tolist()
        ]
        records.append(
            {"file_name": f"{index}.png", "width": 400, "height": 400, "annotations": annotations}
        )
    return records


def encode_nothing(boxes):
    return np.zeros((len(boxes), 4, 1), np.float16)


def simulate_detections(generator, record, trained_record):
    """Detect the objects of `record`, and more weakly the labels of `trained_record`."""
    objects, labels = map(GroundTruthArrays.from_record, (record, trained_record))
    boxes = np.vstack([objects.boxes, labels.boxes])
    scores = [*generator.uniform(0.55, 0.95, 4), *generator.uniform(0, 0.2, len(labels.labels))]
    noisy_boxes = boxes + generator.normal(0, 1.5, boxes.shape)
    return Detections.from_arrays(noisy_boxes, scores, [*objects.labels, *labels.labels])


def test_memorised_errors_outrank_a_systematic_omission():
    generator = np.random.default_rng(0)
    objects = make_records(generator, 160)
    labelled = [
        record
        | {"annotations": [x for x in record["annotations"] if x["category_id"] < 2 or index % 2]}
        for index, record in enumerate(objects)
    ]
    records, errors = plant_errors(labelled, 3, seed=2)
    images = [
        (simulate_detections(generator, *pair), encode_nothing) for pair in zip(objects, records)
    ]
    suspects = rank_suspects(Split("", records, CLASSES, {}), images)

    rows = [{"file": f"{x.image_index}.png", "type": x.type, "box": x.box} for x in suspects]
    assert match_suspects(errors, rows) == [error["type"] for error in errors]
    assert sum(x.type == "missing" and x.label == 2 for x in suspects[2 * len(errors) :]) > 10
    for suspect in suspects[: len(errors)]:
        if suspect.type != "spurious":
            expected = GroundTruthArrays.from_record(objects[suspect.image_index])
            ious = compute_ious(suspect.suggested_box[None], expected.boxes)[0]
            assert ious.max() > 0.7 and suspect.suggested_label == expected.labels[ious.argmax()]


def test_appearance_finds_errors_that_the_model_has_memorised_completely():
    generator = np.random.default_rng(0)
    objects = make_records(generator, 160)
    records, errors = plant_errors(objects, 3, seed=2)

    def encode(record, boxes):
        truth = GroundTruthArrays.from_record(record)
        overlaps = compute_ious(boxes, truth.boxes) @ np.eye(3)[truth.labels]
        return overlaps[:, None] + generator.normal(0, 0.1, (len(boxes), 4, 3))

    images = [
        (Detections(x.boxes, np.full(len(x.labels), 0.9), x.labels), partial(encode, record))
        for record, x in zip(objects, map(GroundTruthArrays.from_record, records))
    ]
    suspects = rank_suspects(Split("", records, CLASSES, {}), images)
    rows = [{"file": f"{x.image_index}.png", "type": x.type, "box": x.box} for x in suspects]
    errors = [error for error in errors if error["type"] != "missing"]
    assert match_suspects(errors, rows) == [error["type"] for error in errors]


def test_one_class_and_no_detections_give_only_possible_types():
    records = make_records(np.random.default_rng(0), 3)
    for annotation in (x for record in records for x in record["annotations"]):
        annotation["category_id"] = 0
    records[0]["annotations"][0]["bbox"] = [5.0, 5.0, 5.0, 5.0]
    records[1]["annotations"] = []
    images = [(Detections.from_arrays([], [], []), encode_nothing)] * 3
    suspects = rank_suspects(Split("", records, CLASSES, {}), images)
    assert {x.type for x in suspects} <= {"loose_box", "spurious"}
    assert all(0 < x.score < 1 for x in suspects)


def test_a_detection_supports_only_the_label_that_fits_it_best():
    boxes = np.array([[0, 0, 10, 10], [0, 0, 10, 12], [50, 50, 100, 100]], float)
    is_crowd = np.array([False, False, True])
    ground_truth = GroundTruthArrays(boxes, np.zeros(3, int), is_crowd, is_crowd)
    detected_boxes = [boxes[0], [60, 60, 70, 70], [20, 20, 30, 30]]
    detections = Detections.from_arrays(detected_boxes, [0.9, 0.8, 0.7], [0, 0, 0])
    evidence = ImageEvidence(ground_truth, detections, (100, 100))
    observations = evidence.observe_boxes(evidence.boxes, evidence.labels, np.arange(2))
    assert observations.supports[:, 0] == pytest.approx([0.9, 0])
    objects, is_labelled = evidence.observe_objects()
    assert objects.boxes[~is_labelled].tolist() == [[20, 20, 30, 30]]  # and none in the crowd
