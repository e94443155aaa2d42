"""`--classes` in `check`, `train` and `evaluate`."""

import json

import pytest
from helpers import load_json, run_cli, run_failing_cli, train_two_steps

from accurate_rcnn import UserError
from accurate_rcnn.checkpoint import read_checkpoint
from accurate_rcnn.data.reading.class_selection import build_class_map, split_class_list


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ship", {"ship": "ship"}),
        ("SHIP, jet", {"ship": "ship", "jet": "jet"}),
        ("ship=jet", {"jet": "ship", "ship": "ship"}),
        ("ship=jet,jet=ship", {"jet": "ship", "ship": "jet"}),
        ('a=b,"c, d"', {"a=b": "a=b", "c, d": "c, d"}),
    ],
)
def test_class_map(text, expected):
    classes = ["jet", "ship", "a=b", "c, d"]
    assert build_class_map(split_class_list(text), classes, is_strict=True) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shop", "'shop', but the data has"),
        ("", "NEW=OLD"),
        ("a=", "NEW=OLD"),
        ("a=jet,jet", "maps"),
    ],
)
def test_bad_class_list_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        build_class_map(split_class_list(text), ["jet", "ship"], is_strict=True)


def test_check_selects_and_merges_classes(data, capsys):
    def count_objects(*options):
        run_cli("check", "--json", "--data", data, *options)
        train = json.loads(capsys.readouterr().out)["splits"]["train"]
        assert train["images"] == 40
        return train["objects_per_class"]

    counts = count_objects()
    assert count_objects("--classes", "lime=green") == {"lime": counts["green"]}
    assert count_objects("--classes", "dot=red,dot=green") == {"dot": sum(counts.values())}
    assert "red, green" in run_failing_cli(capsys, "check", "--data", data, "--classes", "blue")


def test_a_model_is_evaluated_and_resumed_with_its_own_selection(data, tmp_path):
    train_two_steps(data, run := tmp_path / "run", "--classes", "lime=green")
    assert read_checkpoint(run).class_names == ["lime"]
    run_cli("evaluate", run, "--data", data, "--output", tmp_path / "out")
    assert load_json(tmp_path / "out/evaluation.json") == load_json(run / "evaluation.json")
    run_cli("train", "--resume", "--output", run, "SOLVER.MAX_ITER", 3)
    assert read_checkpoint(run / "model_final.pth").class_names == ["lime"]


def test_evaluate_maps_the_detections_too(data, trained, tmp_path):
    def evaluate(name, *options):
        run_cli("evaluate", *options, "--data", data, "--output", tmp_path / name)
        return load_json(tmp_path / name / "evaluation.json")

    expected = load_json(trained / "evaluation.json")["bbox"]["AP-green"]
    scores = evaluate("model", trained, "--classes", "lime=green")
    assert scores["bbox"]["AP"] == scores["bbox"]["AP-lime"] == pytest.approx(expected, abs=0.5)
    assert scores["operating_point"]["precision"] > 70  # the red detections are not counted
    for directory in (trained, tmp_path / "model"):
        results = directory / "inference/coco_instances_results.json"
        scores = evaluate("results", "--results", results, "--classes", "lime=green")
        assert scores["bbox"]["AP"] == pytest.approx(expected, abs=0.5)
