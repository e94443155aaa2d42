import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import yaml
from helpers import ROOT, TINY, assert_same_weights, load_json, run_cli

from accurate_rcnn import Trainer, UserError
from accurate_rcnn.backends.selection import BackendSelector
from accurate_rcnn.config import validate_config
from accurate_rcnn.data.records import Split
from accurate_rcnn.evaluation.bootstrap import Matches, draw_resample_weights
from accurate_rcnn.evaluation.detections import Detections
from accurate_rcnn.evaluation.scoring import Evaluation
from benchmarks.ablation.__main__ import main
from benchmarks.ablation.study import Run, Study
from benchmarks.ablation.tables import compare_rows


def make_noisy_evaluation(generator, image_count=12):
    records, detections = [], []
    for number in range(image_count):
        corners = generator.uniform(0, 60, (generator.integers(0, 4), 2))
        boxes = np.concatenate([corners, corners + generator.uniform(10, 40, corners.shape)], 1)
        labels = generator.choice(3, len(boxes), p=[0.6, 0.35, 0.05])
        annotations = [
            {"bbox": box, "category_id": label} | {flag: 1}
            for box, label, flag in zip(
                boxes.tolist(),
                labels.tolist(),
                generator.choice(["plain", "difficult", "iscrowd"], len(boxes), p=[0.7, 0.2, 0.1]),
            )
        ]
        records.append(
            {
                "file_name": f"{number}",
                "image_id": number,
                "width": 99,
                "height": 99,
                "annotations": annotations,
            }
        )
        predicted_boxes = boxes.repeat(3, 0) + generator.normal(0, 1.5, (3 * len(boxes), 4))
        detections.append(
            Detections.from_arrays(
                predicted_boxes, generator.random(len(predicted_boxes)), labels.repeat(3)
            )
        )
    return Evaluation(Split("noise", records, ["a", "b", "c"], {}), detections)


@pytest.mark.parametrize("seed", range(4))
def test_reweighting_gives_the_ap_of_the_resampled_images(seed):
    evaluation = make_noisy_evaluation(np.random.default_rng(seed))
    weights = np.vstack([np.ones(12, int), draw_resample_weights(12, 4)])
    expected = []
    for counts in weights:
        indices = np.arange(12).repeat(counts)
        split = replace(evaluation.split, records=[evaluation.split.records[i] for i in indices])
        expected.append(
            Evaluation(split, [evaluation.detections[i] for i in indices]).scores["bbox"]["AP"]
        )
    assert Matches.from_evaluation(evaluation).compute_average_precision(weights) == pytest.approx(
        expected
    )


def test_a_study_resumes_separates_its_splits_and_detects_config_changes(
    data, trained, tmp_path, monkeypatch
):
    shared = {"config": TINY, "MODEL.MASK_ON": True, "SOLVER.BASE_LR": 0.001}
    continued = shared | {"from": "start", "SOLVER.MAX_ITER": 6, "SOLVER.CHECKPOINT_PERIOD": 2}
    content = {
        "train": "{data}:train",
        "splits": {"choice": ["{data}:val", "even"], "final": ["{data}:val", "odd"]},
        "seeds": [0],
        "rows": {
            "start": shared | {"MODEL.WEIGHTS": str(trained), "SOLVER.MAX_ITER": 1},
            "first": continued,
            "same": continued,
            "worse": continued | {"MODEL.RPN.POST_NMS_TOPK_TEST": 1},
        },
        "tables": {"Rows": ["first", "same", "worse"]},
    }
    file, output_directory = tmp_path / "study.yaml", tmp_path / "out"
    file.write_text(yaml.safe_dump(content))
    arguments = ["--study", str(file), "--data", str(data), "--output", str(output_directory)]

    steps, run_step = [], Trainer.run_step

    def interrupt_once(trainer):
        steps.append(trainer.iter)
        if len(steps) == 7:
            raise KeyboardInterrupt
        run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        main(arguments)
    main(arguments)
    assert steps == [0, *range(6), 4, 5, *range(6), *range(6)]
    assert_same_weights(
        output_directory / "first/seed0/model_final.pth",
        output_directory / "same/seed0/model_final.pth",
    )
    assert not list(output_directory.rglob("final.*"))

    study = Study.read(str(file), str(data), output_directory, [])
    first, same, worse = compare_rows(study, study.tables["Rows"], "choice")
    assert same.gains.tolist() == [0] and same.interval.tolist() == [0, 0]
    assert worse.interval[0] <= worse.gains[0] <= worse.interval[1] <= 0 and worse.gains[0] < 0
    assert worse.scores[0]["proposal_recall"] < first.scores[0]["proposal_recall"]
    assert f"{worse.gains[0]:+.2f}" in (output_directory / "choice.md").read_text()
    assert (output_directory / "choice.png").read_bytes().startswith(b"\x89PNG")

    # As on a GPU, where the backend's verification calls the model before the first batch does.
    (scores_path := output_directory / "first/seed0/choice.json").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(BackendSelector, "is_provisional", lambda *_: True)
        main(arguments)
    assert load_json(scores_path)["proposal_recall"] == first.scores[0]["proposal_recall"]

    main([*arguments, "--final"])
    odd_directory = tmp_path / "odd"
    shutil.copytree(data / "val", odd_directory)
    labels = load_json(odd_directory / "labels.json")
    labels["images"] = labels["images"][1::2]
    labels["annotations"] = [
        annotation for annotation in labels["annotations"] if annotation["image_id"] % 2
    ]
    (odd_directory / "labels.json").write_text(json.dumps(labels))
    run_cli(
        "evaluate",
        output_directory / "first/seed0",
        "--data",
        odd_directory,
        "--output",
        tmp_path / "scores",
    )
    expected = load_json(tmp_path / "scores/evaluation.json")["bbox"]
    assert load_json(output_directory / "first/seed0/final.json")["bbox"] == expected

    with pytest.raises(UserError, match=r"another SOLVER\.WEIGHT_DECAY\."):
        main([*arguments, "SOLVER.WEIGHT_DECAY", "0.5"])


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks/ablation/studies").glob("*.yaml")))
def test_bundled_studies_have_valid_rows_and_keys(path, tmp_path):
    study = Study.read(path.stem, "DATA", tmp_path, [])
    assert {run.row for run in study.list_runs()} <= set(study.rows)
    for row in study.rows:
        validate_config(study.build_config(Run(row, 0)))
    assert len({study.get_directory(Run(row, 0)) for row in study.rows}) == len(study.rows)


def test_one_table_of_one_stage_models(data, tmp_path):
    row = {"config": "one_stage/retinanet_R_18_FPN_finetune", "MODEL.WEIGHTS": ""}
    row |= {"SOLVER.MAX_ITER": 5, "INPUT.MIN_SIZE_TRAIN": [64, 64], "INPUT.MIN_SIZE_TEST": 64}
    content = {
        "train": "{data}:train",
        "splits": {"choice": ["{data}:val", "even"], "final": ["{data}:val", "odd"]},
        "seeds": [0],
        "rows": {"dense": row, "other": row},
        "tables": {"Dense": ["dense"], "Other": ["other"]},
    }
    (file := tmp_path / "study.yaml").write_text(yaml.safe_dump(content))
    main(["--study", str(file), "--data", str(data), "--output", str(tmp_path), "--table", "Dense"])
    assert load_json(tmp_path / "dense/seed0/choice.json")["proposal_recall"] is None
    assert not (tmp_path / "other").exists()
