import json
import math

import numpy as np
import pytest
import torch
from detectron2.data.datasets import register_pascal_voc
from detectron2.evaluation import PascalVOCDetectionEvaluator
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from detectron2.structures import Boxes, Instances
from helpers import load_json, run_cli, run_failing_cli, write_coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from samples import build_voc, write, write_image

from accurate_rcnn.data import masks
from accurate_rcnn.data.catalog import load_split
from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.records import Split
from accurate_rcnn.data.splits.holdout import hold_out
from accurate_rcnn.evaluation.detections import Detections
from accurate_rcnn.evaluation.operating_point import NO_LABEL
from accurate_rcnn.evaluation.scoring import Evaluation


def score_results(directory, ground_truth, results):
    write(directory / "truth.json", ground_truth)
    write(directory / "results.json", results)
    run_cli(
        "evaluate",
        "--results",
        directory / "results.json",
        "--data",
        directory / "truth.json",
        "--output",
        directory / "out",
    )
    return load_json(directory / "out/evaluation.json")


def convert_box_to_rle(box):
    x, y, w, h = box
    return masks.to_rle([[x, y, x + w, y, x + w, y + h, x, y + h]], 300, 300)


def make_random_coco(seed):
    generator, annotations, results = np.random.default_rng(seed), [], []
    for number in range(1, 120):
        box = [*generator.uniform(0, 150, 2), *generator.uniform(5, 140, 2)]
        ids = {
            "image_id": int(generator.integers(1, 12)),
            "category_id": int(generator.choice([3, 7])),
        }
        annotations.append(
            ids
            | {
                "id": number,
                "bbox": box,
                "area": box[2] * box[3] * 0.8,
                "iscrowd": int(number % 15 == 0),
                "segmentation": convert_box_to_rle(box),
            }
        )
        for _ in range(generator.integers(3)):
            jittered_box = (box + generator.normal(0, 0.06, 4) * min(box[2:])).tolist()
            results.append(
                ids
                | {
                    "bbox": jittered_box,
                    "score": round(generator.random(), 2),
                    "segmentation": convert_box_to_rle(jittered_box),
                }
            )
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 300, "height": 300} for n in range(1, 14)]
    categories = [{"id": n, "name": f"c{n}"} for n in (3, 7, 9)]
    return {
        "info": {},
        "images": images,
        "annotations": annotations,
        "categories": categories,
    }, results


@pytest.mark.parametrize("seed", range(3))
def test_coco_scores_equal_pycocotools(tmp_path, seed):
    ground_truth, results = make_random_coco(seed)
    ground_truth["images"].reverse()  # the scores tie, and the order of the ids decides
    actual = score_results(tmp_path, ground_truth, results)
    for task, omitted_key in (("bbox", "segmentation"), ("segm", "bbox")):
        reference = COCO(str(tmp_path / "truth.json"))
        reference_results = reference.loadRes(
            [{k: v for k, v in entry.items() if k != omitted_key} for entry in results]
        )
        oracle = COCOeval(reference, reference_results, task)
        oracle.evaluate(), oracle.accumulate(), oracle.summarize()
        keys = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR"]
        assert [actual[task][key] for key in keys] == pytest.approx(
            100 * oracle.stats[[0, 1, 2, 3, 4, 5, 8]]
        )
        assert actual[task]["AP-c9"] is None


def convert_to_results(ground_truth):
    return [entry | {"score": 0.9} for entry in ground_truth["annotations"]]


def test_ground_truth_scores_100_with_id_zero_and_is_not_cached(tmp_path):
    ground_truth = write_coco(tmp_path, 4)
    assert ground_truth["annotations"][0]["id"] == 0
    scores = score_results(tmp_path, ground_truth, convert_to_results(ground_truth))
    assert scores["bbox"]["AP"] == scores["segm"]["AP"] == pytest.approx(100)
    stale = json.loads(json.dumps(convert_to_results(ground_truth)))
    ground_truth["annotations"][0] |= {"bbox": [0, 0, 3, 3], "segmentation": [[0, 0, 3, 0, 3, 3]]}
    assert score_results(tmp_path, ground_truth, stale)["bbox"]["AP"] < 95


def test_a_missing_area_is_computed_from_the_mask(tmp_path):
    ground_truth = write_coco(tmp_path, 1)
    # 800 pixels are a small object, and the box's 1,600 a medium one.
    triangle = {"bbox": [0, 0, 40, 40], "segmentation": [[0, 0, 40, 0, 0, 40]]}
    ground_truth["annotations"] = [ground_truth["annotations"][0] | triangle]
    scores = score_results(tmp_path, ground_truth, convert_to_results(ground_truth))
    for task in ("bbox", "segm"):
        assert (scores[task]["APs"], scores[task]["APm"]) == (pytest.approx(100), None)


def test_voc_keeps_a_one_pixel_box_and_matches_at_the_iou_threshold(tmp_path):
    boxes = [("cat", [10, 10, 11, 11]), ("cat", [20, 20, 40, 40])]
    write_image(tmp_path / "data/a.jpg")
    write(tmp_path / "data/a.xml", build_voc(objects=boxes))
    results = [
        {"image_id": "a", "category_id": 1, "score": 0.9, "bbox": box}
        for box in ([10, 10, 1, 1], [20, 20, 20, 10])
    ]
    write(tmp_path / "results.json", results)
    options = ["--data", tmp_path / "data", "--output", tmp_path / "out"]
    run_cli("evaluate", "--results", tmp_path / "results.json", *options)
    scores = load_json(tmp_path / "out/evaluation.json")
    assert scores["voc"]["mAP"] == 100 and scores["errors"]["background"] == 0


@pytest.mark.parametrize("template", ["{}", "{}.png", "other/machine/{directory}/{}.png"])
def test_results_may_name_images_by_stem_name_or_path(tmp_path, template):
    ground_truth = write_coco(tmp_path, 4)
    results = [
        entry | {"image_id": template.format(entry["image_id"], directory=tmp_path.name)}
        for entry in convert_to_results(ground_truth)
    ]
    # Each stem but "0" is also the id of another image.
    for entry in ground_truth["images"]:
        entry["id"] += 1
    for entry in ground_truth["annotations"]:
        entry["image_id"] += 1
    assert score_results(tmp_path, ground_truth, results)["bbox"]["AP"] == pytest.approx(100)


def test_predictions_json_has_the_same_ap_as_the_model(trained, data, tmp_path):
    run_cli(
        "evaluate", trained, "--data", data, "--output", tmp_path / "model", "--precision", "fp32"
    )
    options = ["--threshold", 0.05, "--no-draw", "--precision", "fp32"]
    run_cli("predict", trained, data / "val", "--output", tmp_path, *options)
    run_cli(
        "evaluate", "--results", tmp_path / "predictions.json", "--data", data, "--output", tmp_path
    )
    actual, expected = (load_json(x / "evaluation.json") for x in (tmp_path, tmp_path / "model"))
    for task in ("bbox", "segm"):
        assert actual[task]["AP"] == pytest.approx(expected[task]["AP"], abs=0.5)


def test_results_on_the_held_out_images_are_scored_on_those(tmp_path):
    ground_truth = write_coco(tmp_path, 10)
    held_out = {record["image_id"] for record in hold_out(read_dataset(tmp_path)).splits["val"]}
    results = [entry for entry in convert_to_results(ground_truth) if entry["image_id"] in held_out]
    scores = score_results(tmp_path, ground_truth, results)
    assert (scores["images"], scores["bbox"]["AP"]) == (2, pytest.approx(100))
    assert score_results(tmp_path, ground_truth, convert_to_results(ground_truth))["images"] == 10


def test_a_crowded_image_raises_max_detections(tmp_path):
    ground_truth = write_coco(tmp_path, 1)
    ground_truth["annotations"] = [
        {"image_id": 0, "category_id": 1, "bbox": [n % 20 * 4, n // 20 * 4, 3, 3]}
        for n in range(250)
    ]
    scores = score_results(tmp_path, ground_truth, convert_to_results(ground_truth))["bbox"]
    assert (scores["AP"], scores["max_detections"]) == (pytest.approx(100), 400)


def test_no_detections_score_zero(tmp_path):
    scores = score_results(tmp_path, write_coco(tmp_path, 2), [])
    assert (scores["bbox"]["AP"], scores["errors"]["missed"]) == (0, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 99}, "ids 99"),
        ({"category_id": 0}, "category id 0"),
        ({"score": None}, "Detection 1"),
        ({"bbox": [1]}, "bbox has 1"),
    ],
)
def test_invalid_results_are_an_error(tmp_path, capsys, change, message):
    write(
        tmp_path / "results.json",
        [convert_to_results(write_coco(tmp_path / "data", 1))[0] | change],
    )
    assert message in run_failing_cli(
        capsys,
        "evaluate",
        "--results",
        tmp_path / "results.json",
        "--data",
        tmp_path / "data",
        "--output",
        tmp_path / "out",
    )


@pytest.mark.parametrize("year", [2007, 2012])
def test_voc_scores_equal_detectron2s(tmp_path, monkeypatch, year):
    # Detectron2 needs an IoU above the threshold, and the devkit one that reaches it.
    monkeypatch.setattr(
        "detectron2.evaluation.pascal_voc_evaluation.voc_eval",
        lambda *args, ovthresh, **options: voc_eval(*args, ovthresh - 1e-12, **options),
    )
    generator, detections, scores = (
        np.random.default_rng(year),
        [],
        iter(np.random.default_rng(0).permutation(999) / 1000),
    )
    for number in range(15):
        corners = generator.integers(0, 30, (6, 2))
        boxes, labels = (
            np.hstack([corners, corners + generator.integers(15, 45, (6, 2))]),
            generator.integers(2, size=6),
        )
        text = build_voc(
            objects=[("ab"[k], box) for k, box in zip(labels, boxes)],
            extra="<pose>x</pose><truncated>0</truncated><difficult>0</difficult>",
        )
        write(
            tmp_path / f"Annotations/{number}.xml",
            text.replace("<difficult>0", "<difficult>1", number % 3),
        )
        indices = generator.integers(6, size=10)
        detections.append(
            Detections.from_arrays(
                boxes[indices] + generator.integers(-6, 7, (10, 4)),
                [next(scores) for _ in indices],
                labels[indices],
            )
        )
    write(tmp_path / "ImageSets/Main/test.txt", "\n".join(map(str, range(15))))
    register_pascal_voc(f"voc_oracle_{year}", str(tmp_path), "test", year, ["a", "b"])

    oracle = PascalVOCDetectionEvaluator(f"voc_oracle_{year}")
    oracle.reset()
    for number, image_detections in enumerate(detections):
        instances = Instances(
            (80, 100),
            pred_boxes=Boxes(torch.tensor(image_detections.boxes)),
            scores=image_detections.scores,
            pred_classes=image_detections.labels,
        )
        oracle.process([{"image_id": number}], [{"instances": instances}])
    actual = Evaluation(load_split(f"voc_oracle_{year}"), detections).scores["voc"]
    assert 20 < actual["mAP"] == pytest.approx(oracle.evaluate()["bbox"]["AP50"])
    assert actual["mAP"] == pytest.approx((actual["AP-a"] + actual["AP-b"]) / 2)


def test_threshold_errors_and_confusions():
    def make_box(slot, shift=0):
        return [slot * 100 + shift, 0, slot * 100 + 50 + shift, 50]

    annotations = [{"bbox": make_box(slot), "category_id": 0} for slot in range(5)]
    annotations += [{"bbox": make_box(5), "category_id": 0, "difficult": 1}]
    record = {
        "file_name": "a",
        "image_id": 1,
        "width": 900,
        "height": 50,
        "annotations": annotations,
    }
    rows = [
        (make_box(0), 0.9, 0),
        (make_box(0, 2), 0.9, 0),
        (make_box(1), 0.9, 1),
        (make_box(2, 30), 0.9, 0),
        (make_box(7), 0.9, 0),
        (make_box(5), 0.9, 0),
        (make_box(3), 0.6, 0),
        (make_box(8), 0.4, 0),
    ]
    evaluation = Evaluation(
        Split("s", [record], ["a", "b"], {}), [Detections.from_arrays(*zip(*rows))]
    )
    point = evaluation.scores["operating_point"]
    assert 0.45 < point["threshold"] < 0.55
    assert (point["precision"], point["recall"]) == pytest.approx((100 * 2 / 6, 100 * 2 / 5))
    assert evaluation.errors == dict.fromkeys(
        ["class", "location", "duplicate", "background", "missed"], 1
    )
    assert evaluation.diagnoses[0].confusions == {
        (0, 0): 2,
        (0, 1): 1,
        (NO_LABEL, 0): 3,
        (0, NO_LABEL): 2,
    }
    assert math.isnan(evaluation.scores["bbox"]["AP-b"])
