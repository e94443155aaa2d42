"""No command loses a user's file, or work that it has done."""

import csv
import errno
import os
import shutil
import signal

import psutil
import pytest
from helpers import TINY, build_tiny_config, load_json, run_cli, run_failing_cli

from accurate_rcnn import Trainer, UserError
from accurate_rcnn.checkpoint import read_checkpoint
from accurate_rcnn.data.reading.dataset import read_dataset

TRAIN = "train --data {data} --output {out} --config {tiny} SOLVER.MAX_ITER 1"
EVALUATE = "evaluate {model} --data {data} --output {out}"
PREDICT = "predict {model} {data}/val --output {out} --coco"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((TRAIN, name) for name in ("report.html", "split.json", "config.yaml", "metrics.json")),
        (EVALUATE, "evaluation.json"),
        (PREDICT, "predictions.csv"),
    ],
)
@pytest.mark.parametrize("was_used", [False, True])
def test_a_users_file_is_not_overwritten(
    small_data, trained, tmp_path, capsys, command, name, was_used
):
    paths = {"data": small_data, "model": trained, "out": tmp_path, "tiny": TINY}
    if was_used:
        run_cli(*(EVALUATE if command == PREDICT else PREDICT).format(**paths).split())
    (tmp_path / name).write_text("mine")
    assert name in run_failing_cli(capsys, *command.format(**paths).split())
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("output", [".", "train", "runs/first"])
def test_an_output_inside_the_data_leaves_the_data_as_it_was(small_data, trained, tmp_path, output):
    shutil.copytree(small_data, tmp_path, dirs_exist_ok=True)
    expected = read_dataset(tmp_path)
    paths = {"data": tmp_path, "model": trained, "out": tmp_path / output, "tiny": TINY}
    for command in (TRAIN, EVALUATE, PREDICT):
        run_cli(*command.format(**paths).split())
    dataset = read_dataset(tmp_path)
    assert dataset.splits == expected.splits
    assert {problem.kind for problem in dataset.problems} <= {"detections beside labels"}


def test_a_rerun_removes_only_its_own_drawings(data, trained, tmp_path):
    run_cli("predict", trained, data / "val/0.png", data / "val/1.png", "--output", tmp_path)
    (tmp_path / "drawn/2.png.jpg").write_text("mine")
    run_cli("predict", trained, data / "val/2.png", "--output", tmp_path)
    assert sorted(x.name for x in tmp_path.glob("drawn/*.jpg")) == ["2.png.jpg", "2.png_.jpg"]
    assert (tmp_path / "drawn/2.png.jpg").read_text() == "mine"


def test_a_full_disk_keeps_the_finished_predictions(data, trained, tmp_path, capsys, monkeypatch):
    def write_up_to_limit(descriptor, content, position, write=os.pwrite):
        if position >= 1500:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, content[: 1500 - position], position)

    monkeypatch.setattr(os, "pwrite", write_up_to_limit)
    assert "No space" in run_failing_cli(
        capsys, "predict", trained, data / "val", "--output", tmp_path
    )
    files = {record["file"] for record in load_json(tmp_path / "partial_predictions.json")}
    with open(tmp_path / "partial_predictions.csv", encoding="utf-8-sig") as table:
        assert 0 < len(files) < 8 and {row["file"] for row in csv.DictReader(table)} == files


@pytest.mark.parametrize("cause", ["png", "worker"])
def test_a_loader_failure_saves_a_checkpoint(data, tmp_path, cause):
    shutil.copytree(data / "train", tmp_path / "data")
    children = set(psutil.Process().children())

    class SabotagedTrainer(Trainer):
        def after_step(self):
            super().after_step()
            if self.iter == 2 and cause == "png":
                shutil.rmtree(tmp_path / "data")
            elif self.iter == 2:
                (worker,) = set(psutil.Process().children()) - children
                worker.send_signal(signal.SIGKILL)

    names = "DATASETS.TRAIN", f"{tmp_path}/data:train", "OUTPUT_DIR", tmp_path / "run"
    with pytest.raises(UserError, match=cause):
        SabotagedTrainer(build_tiny_config(*names, "DATALOADER.NUM_WORKERS", 1)).train()
    (path,) = (tmp_path / "run").glob("*.pth")
    assert read_checkpoint(path).trainer["iteration"] >= 2


def test_control_characters_do_not_reach_the_terminal(data, trained, tmp_path, capsys):
    directory = shutil.copytree(data / "val", tmp_path / "a\x1b[2Jb")
    run_cli("evaluate", trained, "--data", directory, "--output", tmp_path / "c\x1b[2Jd")
    run_cli("predict", trained, directory, "--output", tmp_path / "e\x1b[2Jf")
    run_cli("check", "--data", directory, "--output", tmp_path / "g\x1b[2Jh")
    assert "\x1b" not in capsys.readouterr().out
