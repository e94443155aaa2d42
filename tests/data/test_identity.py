"""Recognition of images by their pixels, across splits and in a checkpoint's training history."""

import shutil

import numpy as np
import pytest
from helpers import TINY, load_json, run_cli, write_coco
from PIL import Image, ImageEnhance
from samples import write

from accurate_rcnn.checkpoint import read_checkpoint
from accurate_rcnn.data.checks import find_problems
from accurate_rcnn.data.holdout import hold_out
from accurate_rcnn.data.reading import read_dataset

ROW = "0 0.5 0.5 0.4 0.4"


def draw_texture(seed):
    """Return multi-scale noise, whose spectrum resembles that of a natural image."""
    generator = np.random.default_rng(seed)
    grids = (generator.integers(0, 200, (side, side, 3), np.uint8) for side in (4, 12, 40))
    layers = [Image.fromarray(grid).resize((200, 150), Image.Resampling.BICUBIC) for grid in grids]
    return Image.fromarray(np.mean(layers, 0).astype(np.uint8))


def write_example(path, image, row=ROW):
    write(path.with_suffix(".txt"), row)
    image.save(path)


def train_two_steps(output, *arguments):
    run_cli("train", "--output", output, "--config", TINY, *arguments, "SOLVER.MAX_ITER", 2)
    return load_json(output / "evaluation.json")


@pytest.mark.parametrize("row", [ROW, "0 0.2 0.3 0.1 0.1"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda image: image,
        lambda image: image.resize((400, 300)),
        lambda image: image.convert("L"),
        lambda image: ImageEnhance.Brightness(image).enhance(1.2),
        *(lambda image, method=method: image.transpose(method) for method in Image.Transpose),
    ],
)
def test_jpeg_copy_of_validation_image_is_excluded_from_training(tmp_path, transform, row):
    for seed in range(6):
        write_example(tmp_path / f"{'val' if seed < 2 else 'train'}/{seed}.png", draw_texture(seed))
    write_example(tmp_path / "train/copy.jpg", transform(draw_texture(1)), row)
    dataset = read_dataset(tmp_path)
    assert [record["image_id"] for record in dataset.splits["train"]] == list("2345")
    assert "val/1.png" in dataset.problems[-1].message


def test_fixed_camera_images_are_copies_only_with_equal_boxes(tmp_path):
    for name, x in [*((f"train/{x}.jpg", x) for x in range(5, 95, 9)), ("val/0.png", 23)]:
        image = draw_texture(0)
        image.paste("red", (x, 20, x + 4, 24))
        write_example(tmp_path / name, image, f"0 {(x + 2) / 200} {22 / 150} 0.02 {4 / 150}")
    problems = [
        problem.file for problem in read_dataset(tmp_path).problems if "two splits" in problem.kind
    ]
    assert problems == ["train/23.jpg"]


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
    for index in range(100):
        write_example(tmp_path / f"walk_frame{index}.png", draw_texture(index))
    val = hold_out(read_dataset(tmp_path)).splits["val"]
    segments = [int(record["image_id"].removeprefix("walk_frame")) // 4 for record in val]
    assert (len(val), len(set(segments))) == (20, 5)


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
    assert (len(checkpoint.trained_on), scores["images"]) == (48, 10)
    run_cli("evaluate", tmp_path / "run", *sources, "--output", tmp_path / "out")
    assert load_json(tmp_path / "out/evaluation.json") == scores
