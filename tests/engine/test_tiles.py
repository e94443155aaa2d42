import json

import numpy as np
import pytest
from helpers import TINY, load_json, run_cli, run_failing_cli, train_two_steps, write_coco
from PIL import Image

from accurate_rcnn.checkpoint import read_checkpoint


@pytest.fixture(scope="module")
def large_data(tmp_path_factory):
    """Each split is one image of 288x256 with two of the usual scenes, whose objects are small."""
    directory = tmp_path_factory.mktemp("large_data")
    for seed, split in enumerate(("train", "val")):
        content = write_coco(directory / split, 2, seed)
        pixels = np.random.default_rng(0).integers(0, 60, (256, 288, 3), np.uint8)
        corners = (20, 30), (150, 170)
        for number, (x, y) in enumerate(corners):
            pixels[y : y + 64, x : x + 96] = Image.open(directory / split / f"{number}.png")
            (directory / split / f"{number}.png").unlink()
        for annotation in content["annotations"]:
            corner = corners[annotation["image_id"]]
            annotation["bbox"][:2] = np.add(annotation["bbox"][:2], corner).tolist()
            outline = np.reshape(annotation["segmentation"], (-1, 2)) + corner
            annotation |= {"image_id": 0, "segmentation": [outline.ravel().tolist()]}
        content["images"] = [{"id": 0, "file_name": "0.png", "width": 288, "height": 256}]
        Image.fromarray(pixels).save(directory / split / "0.png")
        (directory / split / "labels.json").write_text(json.dumps(content))
    return directory


@pytest.mark.usefixtures("calibration")
def test_a_tiled_run_is_validated_and_evaluated_as_predict_tiles(
    large_data, trained, tmp_path, capsys
):
    settings = "MODEL.WEIGHTS", trained, "SOLVER.BASE_LR", 1e-5
    train_two_steps(large_data, run := tmp_path / "run", *settings)
    tile_size = read_checkpoint(run).config["INPUT.TILE_SIZE"]
    assert f"tiles:        {tile_size} pixels" in capsys.readouterr().out and tile_size == 64

    def evaluate(*arguments):
        run_cli("evaluate", *arguments, "--data", large_data, "--output", tmp_path / "scores")
        return load_json(tmp_path / "scores/evaluation.json")

    scores = load_json(run / "evaluation.json")
    assert scores["bbox"]["AP50"] > 50 and scores["segm"]["AP50"] > 50
    assert evaluate(run)["segm"] == scores["segm"]
    assert evaluate(run, "--tile", 0)["bbox"]["AP50"] < 25
    output = tmp_path / "predictions"
    options = "--tile", 64, "--threshold", 0.05, "--no-draw", "--output", output
    run_cli("predict", run, large_data / "val/0.png", "--precision", "fp32", *options)
    predicted = evaluate("--results", output / "predictions.json")
    assert predicted["bbox"]["AP"] == pytest.approx(scores["bbox"]["AP"], abs=1)


def test_settings_that_cannot_apply_are_refused(trained, data, tmp_path, capsys):
    options = "--data", data, "--output", tmp_path
    words = "evaluate", trained, *options, "--tile", 64, "TEST.AUG.ENABLED", True
    assert "does not apply to tiles" in run_failing_cli(capsys, *words)
    words = "train", *options, "--config", TINY, "INPUT.COPY_PASTE", 1, "MODEL.MASK_ON", False
    assert "needs data with masks" in run_failing_cli(capsys, *words)
