"""The images that a resumed run trains on, and those that `evaluate` scores for a run."""

import shutil

import pytest
import torch
from detectron2.data import DatasetCatalog
from helpers import build_tiny_config, load_json, run_cli, run_failing_cli, train_two_steps
from scenes import draw_fixture, write_example

from accurate_rcnn import Trainer

RESULTS_NAME = "inference/coco_instances_results.json"


def write_exposures(directory, seeds):
    for seed in seeds:
        write_example(directory / f"{seed}.jpg", *draw_fixture(seed))


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    """A run on 30 exposures of one fixture, which are in its sibling directory `data`."""
    directory = tmp_path_factory.mktemp("fixture")
    write_exposures(directory / "data", range(30))
    train_two_steps(directory / "data", directory / "run", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0)
    return directory


@pytest.fixture
def directory(original_run, tmp_path):
    return shutil.copytree(original_run, tmp_path / "copy")


def convert_to_version(run, version):
    """Remove from the run's checkpoints what `version` did not store."""
    for path in run.glob("*.pth"):
        content = torch.load(path, weights_only=True)
        if version != "current":
            content.get("trainer", {}).pop("image_digests", None)
            content["trained_on"] = content["trained_on"][:, :66]
        if version == "0.3.0":
            del content["trained_on"]
        torch.save(content, path)


def resume(directory):
    options = "--data", directory / "data", "--output", directory / "run"
    run_cli("train", "--resume", *options, "SOLVER.MAX_ITER", 3)
    (summary,) = load_json(directory / "run/check.json").values()
    return {name: split["images"] for name, split in summary["splits"].items()}


@pytest.mark.parametrize("version", ["0.3.0", "0.4.0", "current"])
def test_a_resumed_run_keeps_its_images(directory, version):
    convert_to_version(directory / "run", version)
    if version != "0.3.0":  # which recorded only the held-out images
        write_exposures(directory / "data", range(30, 35))
    assert resume(directory) == {"train": 24, "val": 6}


@pytest.mark.parametrize(("is_resumed", "expected_count"), [(True, 24), (False, 32)])
def test_a_trainer_keeps_a_runs_images_only_if_it_resumes(directory, is_resumed, expected_count):
    write_exposures(data := directory / "data", range(30, 40))
    names = "DATASETS.TRAIN", f"{data}:train", "DATASETS.TEST", f"{data}:val"
    trainer = Trainer(build_tiny_config(*names, "OUTPUT_DIR", directory / "run"))
    trainer.resume_or_load(is_resumed)
    assert len(trainer.checkpointer.history.trained_on) == expected_count
    assert len(DatasetCatalog.get(f"{data}:train")) == expected_count


def test_resuming_on_other_images_is_refused(directory, capsys):
    shutil.rmtree(directory / "data")
    write_exposures(directory / "data", range(40, 50))
    options = "--data", directory / "data", "--output", directory / "run"
    assert "none of the images" in run_failing_cli(capsys, "train", "--resume", *options)


@pytest.mark.parametrize(
    ("version", "trained_count"), [("0.3.0", 0), ("0.4.0", 2), ("current", 0), ("current", 2)]
)
def test_every_unseen_image_is_scored(directory, version, trained_count):
    convert_to_version(directory / "run", version)
    write_exposures(second := directory / "second", range(30, 60))
    held_out = {x.rpartition("/")[2] for x in load_json(directory / "run/split.json")["val"]}
    trained = sorted({f"{seed}.jpg" for seed in range(30)} - held_out)[:trained_count]
    for name in [min(held_out), *trained]:
        for path in directory.glob(f"data/{name[:-4]}.*"):
            shutil.copy(path, second)
    run_cli("evaluate", directory / "run", "--data", second, "--output", directory / "out")
    scores = load_json(directory / "out/evaluation.json")
    assert scores["images"] == 31 and not scores["images_trained_on"]

    results = directory / "out" / RESULTS_NAME
    run_cli("evaluate", "--results", results, "--data", second, "--output", directory / "again")
    assert load_json(directory / "again/evaluation.json")["images"] == 31


@pytest.mark.parametrize("options", [[], ["--split", "val"]])
def test_results_of_a_run_are_scored_on_its_own_split_after_the_data_grew(directory, options):
    (directory / "run/inference/split.json").unlink()  # as up to 0.4.0
    write_exposures(directory / "data", range(30, 60))
    options = [*options, "--data", directory / "data", "--output", directory / "out"]
    run_cli("evaluate", "--results", directory / "run" / RESULTS_NAME, *options)
    assert load_json(directory / "out/evaluation.json")["images"] == 6
