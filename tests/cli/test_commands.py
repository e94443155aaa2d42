import errno
import json

import pytest
from helpers import CLASSES, TINY, load_json, run_cli, run_failing_cli, run_python, write_coco
from PIL import Image
from samples import write

from accurate_rcnn.utils.output_directory import lock_directory


def test_check_prints_json_and_draws(data, tmp_path, capsys):
    run_cli("check", "--data", data, "--json", "--output", tmp_path)
    summary = json.loads(capsys.readouterr().out)
    assert (summary["classes"], summary["problems"]) == (CLASSES, [])
    assert {name: (s["images"], s["objects"]) for name, s in summary["splits"].items()} == {
        "train": (40, 78),
        "val": (8, 14),
    }
    assert [Image.open(path).size for path in tmp_path.glob("drawn/*.jpg")] == [(96, 64)] * 20


def test_evaluate_repeats_the_runs_score_in_any_category_order(trained, tmp_path):
    content = write_coco(tmp_path / "val", 8, seed=2, empty=[7])
    for entry in (*content["categories"], *content["annotations"]):
        key = "category_id" if "category_id" in entry else "id"
        entry[key] = 10 - entry[key]
    write(tmp_path / "val/labels.json", content)
    run_cli("evaluate", trained, "--data", tmp_path, "--output", tmp_path / "a")
    results = tmp_path / "a/inference/coco_instances_results.json"
    run_cli("evaluate", "--results", results, "--data", tmp_path, "--output", tmp_path / "b")
    run, again, from_file = (
        load_json(directory / "evaluation.json")
        for directory in (trained, tmp_path / "a", tmp_path / "b")
    )
    for task in ("bbox", "segm"):
        assert again[task] == run[task] and from_file[task] == pytest.approx(run[task], abs=0.01)


def test_evaluate_counts_at_a_given_threshold(data, trained, tmp_path, capsys):
    options = "--data", data, "--threshold"
    run_cli("evaluate", trained, *options, 0.1, "--output", tmp_path / "a")
    results = tmp_path / "a/inference/coco_instances_results.json"
    run_cli("evaluate", "--results", results, *options, 0.1, "--output", tmp_path / "b")
    count = sum(detection["score"] >= 0.1 for detection in load_json(results))
    for directory in (tmp_path / "a", tmp_path / "b"):
        scores = load_json(directory / "evaluation.json")
        false_count = sum(value for name, value in scores["errors"].items() if name != "missed")
        assert scores["operating_point"]["threshold"] == 0.1
        assert scores["operating_point"]["precision"] == pytest.approx(
            100 - 100 * false_count / count
        )
        assert "Best threshold" not in (directory / "report.html").read_text()
    arguments = "evaluate", trained, *options, 0.01, "--output", tmp_path / "c"
    assert "from 0.05 to 1" in run_failing_cli(capsys, *arguments)


def test_a_held_out_split_is_stored_and_scored_again(tmp_path, capsys):
    write_coco(tmp_path / "data", 11, masks=False)
    (tmp_path / "data/4.png").write_text("damaged")
    run = tmp_path / "data/run"
    run_cli("train", "--data", tmp_path / "data", "--output", run, "--config", TINY, "--epochs", 1)
    assert "4.png is not an image" in capsys.readouterr().out
    assert (
        len(load_json(run / "split.json")["val"]) == 2
        and "MASK_ON: false" in (run / "config.yaml").read_text()
    )
    before = (run / "evaluation.json").read_bytes()
    run_cli("evaluate", run, "--data", tmp_path / "data", "--output", tmp_path / "again")
    assert load_json(tmp_path / "again/evaluation.json") == json.loads(before)
    results = ["--results", run / "inference/coco_instances_results.json", "--split", "val"]
    run_cli("evaluate", *results, "--data", tmp_path / "data", "--output", tmp_path / "file")
    assert load_json(tmp_path / "file/evaluation.json")["images"] == 2
    run_cli("evaluate", run, "--data", tmp_path / "data", "--output", run, "--split", "train")
    assert (run / "evaluation.json").read_bytes() == before
    assert load_json(run / "evaluation/evaluation.json")["images"] == 8


def test_validation_data_inside_the_training_data_is_not_trained_on(tmp_path):
    write_coco(tmp_path / "data/day", 4)
    write_coco(tmp_path / "data/night", 2, seed=1)
    options = ["--data", tmp_path / "data", "--val", tmp_path / "data/night", "--config", TINY]
    run_cli("train", *options, "--output", tmp_path / "run", "--epochs", 1)
    summaries = load_json(tmp_path / "run/check.json")
    assert summaries[str(tmp_path / "data")]["splits"]["train"]["images"] == 4
    assert load_json(tmp_path / "run/evaluation.json")["images"] == 2


def test_validation_data_from_elsewhere(data, tmp_path):
    run_cli(
        "train",
        "--data",
        data / "val",
        "--val",
        data / "train/labels.json",
        "--output",
        tmp_path,
        "--config",
        TINY,
        "--epochs",
        1,
    )
    assert load_json(tmp_path / "evaluation.json")["images"] == 40


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check --data {out}", "does not exist"),
        ("check --data {empty}", "no annotations"),
        ("train --data {data} --output {out} --resume", "nothing to resume"),
        ("train --data {data} --output {out} SOLVER.BASE_RL 1", "Did you mean SOLVER.BASE_LR"),
        ("train --data {data} --output {out} SOLVER.MAX_ITER many", "SOLVER.MAX_ITER is 'many'"),
        ("train --data {data} --output {out} SOLVER.BASE_LR 0", "must be above 0"),
        ("{train} MODEL.ROI_HEADS.NAME FRMRoiHeads", "MODEL.ROI_HEADS.NAME FRMRoiHeads"),
        ("{train} MODEL.RESNETS.NORM bn", "MODEL.RESNETS.NORM bn"),
        ("{train} MODEL.RPN.IN_FEATURES p9", "MODEL.RPN.IN_FEATURES p9"),
        ("{train} SOLVER.LR_SCHEDULER_NAME Cosine", "SOLVER.LR_SCHEDULER_NAME"),
        ("{train} MODEL.ROI_BOX_HEAD.FC_DIM 1000000000000", "not enough memory"),
        ("train --data {data} --output {out} SEED", "pairs"),
        ("train --data {data} --output {out} --config absent", "finetune/accurate_rcnn_R_18_FPN"),
        ("train --data {data} --output {out} --device cuda:99", "cuda:99"),
        ("train --data {data} --output {out} MODEL.WEIGHTS absent.pth", "absent.pth"),
        (
            "train --data {data} --output {out} --config {tiny} MODEL.RPN.BBOX_REG_LOSS_TYPE l2",
            "aiou",
        ),
        ("train --data {data} --output {model}/x --config {tiny}", "model_final.pth/x"),
        ("train --data {tests} --output {out}", "no training split"),
        ("evaluate --data {data} --output {out}", "either a MODEL or --results"),
        ("evaluate {model} --data {tests} --output {out}", "--split"),
        ("evaluate {model} --data {tests} --split test --output {out}", "share no name"),
        ("predict {model} {empty} --output {out}", "no image or video"),
        ("predict {model} {data} --output {out} --threshold 50", "from 0 to 1"),
        ("predict {data}/val/0.png {data} --output {out}", "another type of file"),
        ("export {model} --output {model}", ".onnx"),
    ],
)
def test_user_errors(data, trained, tmp_path, capsys, words, message):
    (tmp_path / "empty").mkdir()
    write_coco(tmp_path / "only/test", 2, classes=["cat", "dog"])
    paths = {
        "data": data,
        "model": trained / "model_final.pth",
        "tiny": TINY,
        "tests": tmp_path / "only",
    }
    paths |= {name: tmp_path / name for name in ("out", "empty")}
    words = words.replace("{train}", "train --data {data} --output {out} --config {tiny}")
    assert message in run_failing_cli(capsys, *(word.format(**paths) for word in words.split()))


WRITERS = [
    "train --data {data} --output {out} --config {tiny}",
    "evaluate {model} --data {data} --output {out}",
    "evaluate --results {model}/inference/coco_instances_results.json --data {data} --output {out}",
    "predict {model} {data}/val --output {out}",
]


@pytest.mark.parametrize("words", WRITERS)
def test_two_commands_cannot_share_a_directory(data, trained, tmp_path, capsys, monkeypatch, words):
    monkeypatch.setattr("accurate_rcnn.utils.output_directory._LOCK_TIMEOUT_SECONDS", 0)
    paths = {"data": data, "model": trained, "tiny": TINY, "out": tmp_path}
    with lock_directory(tmp_path):
        assert "Another run" in run_failing_cli(capsys, *(w.format(**paths) for w in words.split()))


@pytest.mark.parametrize(
    "words",
    [
        *WRITERS,
        "export {model} --output {out}/model.onnx",
        "check --data {data} --output {out}",
        "demo --output {out}",
    ],
)
def test_a_read_only_directory_is_refused(data, trained, tmp_path, capsys, monkeypatch, words):
    def refuse(**_):  # permissions would not stop root
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr("accurate_rcnn.utils.output_directory.tempfile.TemporaryFile", refuse)
    paths = {"data": data, "model": trained, "tiny": TINY, "out": tmp_path}
    message = run_failing_cli(capsys, *(word.format(**paths) for word in words.split()))
    assert f"Cannot write in the directory {tmp_path}: Permission denied" in message
    assert not any(tmp_path.iterdir())


def test_help_and_check_do_not_load_torch(data):
    script = (
        f"import sys; from accurate_rcnn.cli import main; main(['check', '--data', '{data}']); "
        "print('torch' in sys.modules)"
    )
    assert run_python("-c", script).endswith("False\n")


def test_without_detectron2_the_first_import_says_how_to_get_it():
    script = "import sys; sys.modules['detectron2'] = None; from accurate_rcnn import Detector"
    assert "conda install -c conda-forge detectron2" in run_python("-c", script, status=1)


def test_a_config_file_runs_no_code(tmp_path, capsys, data):
    write(tmp_path / "a.yaml", f"SEED: !!python/object/apply:os.mkdir ['{tmp_path}/ran']")
    assert "a.yaml" in run_failing_cli(
        capsys,
        "train",
        "--data",
        data,
        "--output",
        tmp_path / "out",
        "--config",
        tmp_path / "a.yaml",
    )
    assert not (tmp_path / "ran").exists()


def test_a_console_that_lacks_a_names_characters(tmp_path, monkeypatch):
    write_coco(tmp_path, 2, classes=["红", "绿"])
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"\u7ea2" in run_python("-m", "accurate_rcnn", "check", "--data", tmp_path)
