import shutil
from importlib.metadata import version

import numpy as np
import pytest
import torch
from browser import MARKUP_NAME, PARAMETRIZE_LOADERS, assert_is_static
from helpers import CLASSES, load_json, run_cli, run_failing_cli

from accurate_rcnn.checkpoint import amend_checkpoint, read_checkpoint
from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.records import Split
from accurate_rcnn.data.splits.history import compute_image_keys
from accurate_rcnn.evaluation.comparison import compare_evaluations
from accurate_rcnn.evaluation.detections import Detections
from accurate_rcnn.evaluation.scoring import Evaluation
from accurate_rcnn.review.unseen import select_unseen_images


def copy_model(trained, directory, config=None, **fields):
    directory.mkdir()
    path = directory / "model_final.pth"
    shutil.copy(read_checkpoint(trained).path, path)
    amend_checkpoint(path, config=read_checkpoint(path).config | (config or {}), **fields)
    return directory


@pytest.fixture(scope="module")
def compared(trained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("compare")
    baseline = copy_model(trained, directory / "baseline")
    worse = copy_model(trained, directory / MARKUP_NAME, {"MODEL.RPN.POST_NMS_TOPK_TEST": 1})
    run_cli("compare", baseline, worse, baseline, "--output", directory / "out")
    return directory / "out"


def test_a_worse_run_is_told_from_an_equal_one(compared, trained):
    comparison = load_json(compared / "compare.json")
    baseline, worse, same = comparison["runs"]
    assert baseline["AP"] == pytest.approx(
        load_json(trained / "evaluation.json")["bbox"]["AP"], abs=2
    )
    assert worse["overall"]["difference"] == pytest.approx(worse["AP"] - baseline["AP"])
    assert worse["overall"]["verdict"] == "worse"
    assert (same["overall"]["verdict"], same["overall"]["interval"]) == ("noise", [0, 0])
    assert comparison["settings"] == {"MODEL.RPN.POST_NMS_TOPK_TEST": ["60", "1", "60"]}


@PARAMETRIZE_LOADERS
def test_the_page_shows_the_verdicts_with_names_as_text(compared, load_page, tmp_path):
    page = load_page(compared / "compare.html", tmp_path)
    assert_is_static(page, "Accurate R-CNN comparison")
    worse, same = page.xpath("//*[@id='summary']/p/text()")
    assert worse.startswith(f"{MARKUP_NAME} is worse than baseline (1)") and "within noise" in same
    names = page.xpath("(//table[@class='differences'])[1]/tbody/tr/th/text()")
    assert names == ["All classes", "red", "green"]


def test_images_that_any_run_trained_on_are_excluded(data, trained, tmp_path):
    splits = read_dataset(data).splits
    keys = torch.tensor(compute_image_keys([Split("val", splits["val"][:3], CLASSES, {})]))
    leaky = copy_model(trained, tmp_path / "leaky", trained_on=keys)
    checkpoints = {"first": read_checkpoint(trained), "leaky": read_checkpoint(leaky)}
    for data_paths, split_name, expected_count in ([], None, 3), ([data], "all", 43):
        split, excluded_count, warnings = select_unseen_images(checkpoints, data_paths, split_name)
        assert [x["digest"] for x in split.records] == [x["digest"] for x in splits["val"][3:]]
        assert (excluded_count, warnings) == (expected_count, [])


def test_a_run_without_a_record_is_scored_only_on_its_validation_set(data, trained, tmp_path):
    config = {"DATASETS.TEST": (f"{data}:all",)}
    old = copy_model(trained, tmp_path / "old", trained_on=None)
    other = copy_model(trained, tmp_path / "other", config, trained_on=None)
    checkpoints = {"old": read_checkpoint(old), "other": read_checkpoint(other)}
    assert len(select_unseen_images(checkpoints, [], None).split.records) == 8
    assert (
        "old, other are not recorded"
        in select_unseen_images(checkpoints, [data], "all").warnings[0]
    )


def test_a_model_is_scored_with_its_own_tiles(trained, tmp_path):
    tiled = copy_model(trained, tmp_path / "tiled", {"INPUT.TILE_SIZE": 64})
    run_cli("compare", trained, tiled, "--output", tmp_path / "out")
    whole, tiles = load_json(tmp_path / "out/compare.json")["runs"]
    assert tiles["AP"] != whole["AP"] and tiles["AP"] > whole["AP"] / 2


def test_bad_input_is_refused(data, trained, tmp_path, capsys):
    moved = copy_model(trained, tmp_path / "moved", {"DATASETS.TEST": (f"{tmp_path}/absent:val",)})
    for arguments, message in [
        ([trained], "at least two runs"),
        ([trained, trained, "--split", "test"], "--split needs --data"),
        ([trained, trained, "--data", data, "--split", "train"], "no labelled image that is new"),
        ([trained, moved], "Name the images with --data"),
    ]:
        assert message in run_failing_cli(
            capsys, "compare", *arguments, "--output", tmp_path / "out"
        )


def test_verdicts_are_paired_and_by_class():
    box, image_count = [0.0, 0, 10, 10], 40
    records = [
        {"image_id": index, "width": 99, "height": 99}
        | {"annotations": [{"bbox": box, "category_id": x} for x in range(2 + (index < 3))]}
        for index in range(image_count)
    ]
    split = Split("", records, ["gain", "trade", "rare", "absent"], {})

    def evaluate(*ranges):
        labels = [[k for k, found in enumerate(ranges) if i in found] for i in range(image_count)]
        return Evaluation(
            split, [Detections.from_arrays([box] * len(x), np.ones(len(x)), x) for x in labels]
        )

    # Both gain 6 images on balance. Only the first gain is consistent, which takes pairing to see.
    evaluations = evaluate(range(17), range(17), []), evaluate(range(23), range(17, 40), range(3))
    (result,) = compare_evaluations(evaluations)
    verdicts = {name: row["verdict"] for name, row in result["classes"].items()}
    assert verdicts == {"gain": "better", "trade": "noise", "rare": "too_few_images"}
    for name, row in result["classes"].items():
        expected = [x.scores["bbox"][f"AP-{name}"] for x in evaluations]
        assert [row["baseline_AP"], row["AP"]] == pytest.approx(expected)


def test_version_is_the_distributions(capsys):
    with pytest.raises(SystemExit, match="0"):
        run_cli("--version")
    assert capsys.readouterr().out == f"accurate-rcnn {version('accurate-rcnn')}\n"
