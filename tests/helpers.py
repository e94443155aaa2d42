import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image, ImageDraw

from accurate_rcnn.cli import main
from accurate_rcnn.config import load_config

ROOT = Path(__file__).parent.parent
TINY = str(ROOT / "tests" / "tiny.yaml")
CLASSES = ["red", "green"]
HAS_CUDA = torch.cuda.is_available()
CUDA_MARKS = [pytest.mark.cuda, pytest.mark.skipif(not HAS_CUDA, reason="needs CUDA")]
DEVICES = ["cpu", pytest.param("cuda", marks=CUDA_MARKS)]
# Without a GPU, Triton's interpreter runs the kernels.
BACKENDS = [
    "torch-cpu",
    "cpu-cpu",
    pytest.param("torch-cuda", marks=CUDA_MARKS),
    pytest.param("triton-cuda" if HAS_CUDA else "triton-cpu", marks=pytest.mark.cuda),
]


def build_tiny_config(*overrides):
    return load_config(TINY, overrides)


def make_random_boxes(count, extent=200, largest=80):
    corner = torch.rand(count, 2) * extent
    return torch.cat([corner, corner + 1 + torch.rand(count, 2) * largest], 1)


def assert_same_with_gradients(actual, expected, inputs, **tolerance):
    if expected.dtype == torch.float32:
        tolerance = tolerance or {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(actual, expected, **tolerance)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, inputs, upstream) for x in (actual, expected)), **tolerance
    )


def compute_relative_error(actual, expected):
    return float((actual.detach().float() - expected.detach()).norm() / expected.detach().norm())


def draw_scene(random, objects=2, size=(96, 64)):
    """Red and green ellipses on noise, and for each its label and box."""
    image = Image.fromarray(random.integers(0, 60, (size[1], size[0], 3), np.uint8))
    ground_truth = []
    for slot in range(objects):
        width, height = random.integers(18, 34, 2).tolist()
        x, y = (
            slot * 48 + int(random.integers(0, 48 - width)),
            int(random.integers(0, size[1] - height)),
        )
        label = int(random.integers(2))
        ImageDraw.Draw(image).ellipse(
            (x, y, x + width - 1, y + height - 1), fill=["red", "lime"][label]
        )
        ground_truth.append((label, [x, y, width, height]))
    return image, ground_truth


def write_coco(directory, count, seed=0, empty=(), classes=CLASSES, masks=True):
    random, images, annotations = np.random.default_rng(seed), [], []
    directory.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        image, ground_truth = draw_scene(random, 0 if number in empty else 2)
        image.save(directory / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 96, "height": 64})
        for label, (x, y, w, h) in ground_truth:
            angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
            outline = np.stack(
                [x + w / 2 * (1 + np.cos(angles)), y + h / 2 * (1 + np.sin(angles))], 1
            )
            annotation = {
                "id": len(annotations),
                "image_id": number,
                "category_id": label + 1,
                "bbox": [x, y, w, h],
            }
            annotations.append(
                annotation | ({"segmentation": [outline.ravel().tolist()]} if masks else {})
            )
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "labels.json").write_text(json.dumps(content))
    return content


def run_cli(*words):
    main([str(word) for word in words])


def train_two_steps(data, output, *arguments, config=TINY):
    options = "--data", data, "--output", output, "--config", config
    run_cli("train", *options, *arguments, "SOLVER.MAX_ITER", 2)


def run_failing_cli(capsys, *words):
    """The message of a command that must fail as a user error."""
    with pytest.raises(SystemExit) as stop:
        run_cli(*words)
    assert stop.value.code == 2
    return capsys.readouterr().err


def start_python(*words):
    command = [sys.executable, *map(str, words)]
    return subprocess.Popen(
        command,
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def run_python(*words, status=0):
    process = start_python(*words)
    output = process.communicate(timeout=200)[0]
    assert process.returncode == status, output
    return output


def load_json(path):
    return json.loads(Path(path).read_bytes())


def load_model_weights(path):
    return torch.load(path, weights_only=True)["model"]


def assert_same_weights(first, second):
    torch.testing.assert_close(
        dict(load_model_weights(first)), dict(load_model_weights(second)), rtol=0, atol=0
    )


def build_shared_directory(tmp_path_factory, name, write_files):
    """Return the directory `name`, which only the first xdist worker fills with `write_files`."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    directory, completion_marker = root / f"shared_{name}", root / f"shared_{name}.complete"
    with FileLock(root / f"shared_{name}.lock"):
        if not completion_marker.exists():
            shutil.rmtree(directory, ignore_errors=True)  # from another worker's failed attempt
            directory.mkdir()
            write_files(directory)
            completion_marker.touch()
    return directory
