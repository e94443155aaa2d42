"""Related images in a held-out split, and a checkpoint's training history."""

import shutil

import numpy as np
from helpers import TINY, load_json, run_cli, write_coco
from PIL import Image
from samples import write
from scenes import draw_texture

from accurate_rcnn.checkpoint import read_checkpoint
from accurate_rcnn.data.checks.problems import find_problems
from accurate_rcnn.data.checks.summary import summarize_dataset
from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.splits.holdout import hold_out

ROW = "0 0.5 0.5 0.4 0.4"


def write_example(path, image, row=ROW):
    write(path.with_suffix(".txt"), row)
    image.save(path)


def train_two_steps(output, *arguments):
    run_cli("train", "--output", output, "--config", TINY, *arguments, "SOLVER.MAX_ITER", 2)
    return load_json(output / "evaluation.json")


def test_augmented_copies_are_held_out_together(tmp_path):
    for index in range(30):
        image = draw_texture(index % 10)
        variants = image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), image.rotate(2)
        write_example(tmp_path / f"{index}.jpg", variants[index // 10])
    splits = hold_out(read_dataset(tmp_path)).splits
    train, val = (
        {int(record["image_id"]) % 10 for record in records} for records in splits.values()
    )
    assert (len(train), len(val), len(splits["train"])) == (8, 2, 24)


def test_single_clip_is_held_out_in_contiguous_segments(tmp_path):
    panorama = np.hstack([draw_texture(seed) for seed in range(5)])
    for index in range(100):
        frame = Image.fromarray(panorama[:, 8 * index : 8 * index + 200])
        write_example(tmp_path / f"walk_frame{index}.png", frame)
    val = hold_out(read_dataset(tmp_path)).splits["val"]
    segments = [int(record["image_id"].removeprefix("walk_frame")) // 4 for record in val]
    assert (len(val), len(set(segments))) == (20, 5)


def test_unrelated_images_named_frame_are_no_clip(tmp_path):
    names = ["steel_frame", "carbon_frame", "wheel"]
    for index in range(120):
        path = tmp_path / f"{names[index % 3]}_{index // 3}.jpg"
        write_example(path, draw_texture(index), f"{index % 3} 0.5 0.5 0.4 0.4")
    write(tmp_path / "classes.txt", "\n".join(names))
    summary = summarize_dataset(hold_out(read_dataset(tmp_path)))
    assert all(4 <= count <= 12 for count in summary["splits"]["val"]["objects_per_class"].values())
    assert summary["problems"] == []


def test_clip_in_two_splits_is_reported(tmp_path):
    for index, split in enumerate(["train", "val"]):
        write_example(tmp_path / f"{split}/walk_mp4-{index}.png", draw_texture(index))
    assert "frames of walk_mp4" in find_problems(read_dataset(tmp_path))[-1].message


def test_warm_start_keeps_training_history(data, trained, tmp_path):
    write_coco(tmp_path / "new", 10, seed=5)
    train_two_steps(tmp_path / "run", "--data", tmp_path / "new", "MODEL.WEIGHTS", trained)
    run_cli(
        "evaluate", tmp_path / "run", "--data", data, "--split", "all", "--output", tmp_path / "x"
    )
    scores = load_json(tmp_path / "x/evaluation.json")
    assert (scores["images"], scores["images_trained_on"]) == (48, 40)
    assert "trained on 40 of these images" in (tmp_path / "x/report.html").read_text()


def test_warm_start_validates_on_unseen_images(data, trained, tmp_path):
    shutil.copytree(data / "train", tmp_path / "grown/old")
    write_coco(tmp_path / "grown/new", 20, seed=5)
    scores = train_two_steps(
        tmp_path / "run", "--data", tmp_path / "grown", "MODEL.WEIGHTS", trained
    )
    assert scores["images"] >= 12 and scores["images_trained_on"] == 0


def test_repeated_data_is_merged_by_class_name(data, tmp_path):
    write_coco(tmp_path / "more", 10, seed=5, classes=["Green", "blue"])
    sources = "--data", data, "--data", tmp_path / "more"
    scores = train_two_steps(tmp_path / "run", *sources)
    checkpoint = read_checkpoint(tmp_path / "run")
    assert checkpoint.class_names == ["red", "green", "blue"]
    assert (len(checkpoint.trained_on), scores["images"]) == (50, 8)
    run_cli("evaluate", tmp_path / "run", *sources, "--output", tmp_path / "out")
    assert load_json(tmp_path / "out/evaluation.json") == scores
