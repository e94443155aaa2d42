"""Copies of evaluation images leave training, and images that only resemble them stay."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from samples import read_training_data
from scenes import (
    add_sensor_noise,
    draw_board,
    draw_defective_board,
    draw_fixture,
    draw_form,
    draw_texture,
    transpose_example,
    write_example,
)

from accurate_rcnn.data.catalog import read_datasets
from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.splits.access import build_split
from accurate_rcnn.data.splits.history import History, compute_image_keys, merge_image_keys

OBJECTS = [(0, (30, 20, 90, 70))]
SCENES = {
    "photograph": lambda seed: (draw_texture(seed), OBJECTS),
    "defect": lambda seed: draw_defective_board(0, seed),
    "fixture": draw_fixture,
    "good part": lambda seed: (add_sensor_noise(draw_board(0), seed), []),
    "form": lambda seed: draw_form(0, [1234, "Oak Road", 5678, f"No. 40{seed}7"]),
}


def list_removed(directory):
    problems = read_training_data(directory).problems
    return sorted(Path(problem.file).stem for problem in problems if "two splits" in problem.kind)


def write_scene(directory, scene, val_suffix=".jpg"):
    """Write one validation and six training images, and return the former as it was saved."""
    for seed in range(1, 7):
        write_example(directory / f"train/{seed}.jpg", *SCENES[scene](seed))
    image, objects = SCENES[scene](0)
    write_example(path := directory / f"val/0{val_suffix}", image, objects)
    return Image.open(path), objects


@pytest.mark.parametrize("scene", SCENES)
def test_only_the_planted_copies_are_removed(tmp_path, scene):
    image, objects = write_scene(tmp_path, scene)
    assert list_removed(tmp_path) == []
    for quality in (40, 75, 95):
        write_example(tmp_path / f"train/copy_q{quality}.jpg", image, objects, quality=quality)
    for scale in (0.5, 2):
        write_example(tmp_path / f"train/copy_x{scale}.png", image, objects, scale)
    for method in Image.Transpose:
        example = transpose_example(image, objects, method)
        write_example(tmp_path / f"train/copy_{method.name}.jpg", *example)
    write_example(tmp_path / "train/copy_grey.jpg", image.convert("L"), objects)
    # Brightening would clip most of a white page.
    brightened = ImageEnhance.Brightness(image).enhance(0.85 if scene == "form" else 1.2)
    write_example(tmp_path / "train/copy_bright.jpg", brightened, objects, quality=90)
    assert list_removed(tmp_path) == sorted(x.stem for x in tmp_path.glob("train/copy*.txt"))


@pytest.mark.parametrize("scene", SCENES)
def test_exposures_in_another_format_than_the_validation_image_stay(tmp_path, scene):
    write_scene(tmp_path, scene, ".png")
    assert list_removed(tmp_path) == []


@pytest.mark.parametrize("scene", SCENES)
def test_a_mirrored_validation_image_removes_only_its_original(tmp_path, scene):
    write_scene(tmp_path, scene)
    original, objects = Image.open(tmp_path / "train/3.jpg"), SCENES[scene](3)[1]
    example = transpose_example(original, objects, Image.Transpose.FLIP_LEFT_RIGHT)
    write_example(tmp_path / "val/mirrored.jpg", *example, quality=90)
    assert list_removed(tmp_path) == ["3"]


@pytest.mark.parametrize(
    "pair",
    [
        [draw_fixture(0), draw_fixture(1, "black", label=1)],
        [draw_fixture(0), draw_fixture(1, "black")],
        [draw_fixture(0, (120, 120, 120)), draw_fixture(1, (132, 132, 132))],
        [draw_fixture(0, (200, 60, 60)), draw_fixture(1, (40, 140, 60))],  # of equal luma
        [SCENES["good part"](0), SCENES["good part"](1)],
        [SCENES["form"](3), SCENES["form"](8)],
        [(draw_texture(0), OBJECTS), (draw_texture(0).convert("L"), [(0, (90, 60, 160, 120))])],
    ],
    ids=["class", "part", "shade", "hue", "no labels", "one digit", "other boxes"],
)
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_single_similar_pair_is_no_copy(tmp_path, pair, suffix):
    for split, example in zip(("val", "train"), pair):
        write_example(tmp_path / split / f"a{suffix}", *example)
    assert list_removed(tmp_path) == []


def test_exposures_under_changing_light_stay(tmp_path):
    for seed, gain in enumerate(np.linspace(0.8, 1.1, 8)):
        split = "val" if seed in (2, 5) else "train"
        write_example(tmp_path / f"{split}/{seed}.jpg", *draw_fixture(seed, gain=gain))
    assert list_removed(tmp_path) == []


def test_a_fixture_keeps_the_parts_of_every_class(tmp_path):
    for index in range(65):
        label, split = (index % 3, "train") if index < 60 else (0, "val")
        example = draw_fixture(index, ("lime", "black", "grey")[label], label)
        write_example(tmp_path / f"{split}/{index}.jpg", *example)
    assert list_removed(tmp_path) == []


def test_few_images_of_each_fixed_view_stay(tmp_path):
    for index in range(80):
        split = "train" if index % 4 else "val"
        write_example(tmp_path / f"{split}/{index}.jpg", *draw_defective_board(index // 4, index))
    assert list_removed(tmp_path) == []


def test_holding_out_keeps_a_fixed_cameras_good_parts(tmp_path):
    for index in range(100):
        write_example(
            tmp_path / f"{index}.jpg", *SCENES["defect" if index % 2 else "good part"](index)
        )
    (dataset,) = read_datasets([f"{tmp_path}:train"], [f"{tmp_path}:val"]).values()
    records = dataset.splits["train"]
    assert (len(records), sum(not record["annotations"] for record in records)) == (80, 40)


def find_trained(directory, key_size=None):
    """Return the stems in `directory`/new that the keys of `directory`/old recognise."""
    old, new = (build_split(read_dataset(directory / name), "all") for name in ("old", "new"))
    history = History((), merge_image_keys(compute_image_keys([old])[:, :key_size]))
    is_trained = history.find_trained(new.records, new.classes)
    return sorted(Path(x["file_name"]).stem for x, flag in zip(new.records, is_trained) if flag)


@pytest.mark.parametrize("scene", SCENES)
def test_keys_recognise_no_new_image(tmp_path, scene):
    for seed in range(10):
        write_example(tmp_path / f"{'old' if seed < 5 else 'new'}/{seed}.jpg", *SCENES[scene](seed))
    write_example(tmp_path / "new/same_file.jpg", *SCENES[scene](0))
    assert find_trained(tmp_path) == ["same_file"]


def test_keys_tell_one_form_of_a_template_from_another(tmp_path):
    for seed in range(12):
        values = np.random.default_rng(seed).integers(10**5, 10**9, 4)
        write_example(
            tmp_path / f"{'new' if seed % 2 else 'old'}/{seed}.png", *draw_form(seed // 2, values)
        )
    assert find_trained(tmp_path) == []


@pytest.mark.parametrize("scene", ["photograph", "defect"])
def test_keys_recognise_copies_unless_they_lack_the_objects_pixels(tmp_path, scene):
    for seed in range(4):
        write_example(tmp_path / f"old/{seed}.png", *SCENES[scene](seed))
    write_example(tmp_path / "new/encoded.jpg", *SCENES[scene](0), quality=60)
    write_example(tmp_path / "new/resized.jpg", *SCENES[scene](1), scale=2)
    rotated = transpose_example(*SCENES[scene](2), Image.Transpose.ROTATE_90)
    write_example(tmp_path / "new/rotated.jpg", *rotated)
    write_example(tmp_path / "new/same_file.png", *SCENES[scene](3))
    assert find_trained(tmp_path) == ["encoded", "resized", "rotated", "same_file"]
    assert find_trained(tmp_path, key_size=66) == ["same_file"]
