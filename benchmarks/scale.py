"""Time the commands and the matcher on large inputs, each in a process of its own."""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

CLASS_COUNT = 80


def write_data(directory: Path, image_count: int, with_images: bool = True) -> list[dict[str, Any]]:
    """Write a COCO data set with ten boxes per image, and return its annotations.

    The images are small, so that the annotations dominate the time.
    """
    directory.mkdir()
    generator, jpeg = np.random.default_rng(0), io.BytesIO()
    Image.new("RGB", (128, 96)).save(jpeg, "JPEG")
    for number in range(image_count * with_images):
        (directory / f"{number}.jpg").write_bytes(jpeg.getvalue() + str(number).encode())
    boxes = generator.uniform(4, 44, (image_count * 10, 4)).round(1).tolist()
    labels = generator.integers(CLASS_COUNT, size=len(boxes)).tolist()
    annotations = [
        {"id": n, "image_id": n // 10, "category_id": label, "bbox": box}
        for n, (box, label) in enumerate(zip(boxes, labels))
    ]
    content = {
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "width": 128, "height": 96}
            for n in range(image_count)
        ],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(CLASS_COUNT)],
        "annotations": annotations,
    }
    (directory / "labels.json").write_text(json.dumps(content))
    return annotations


def write_inputs(directory: Path) -> None:
    for image_count in (10_000, 100_000):
        write_data(directory / str(image_count), image_count)
    generator = np.random.default_rng(1)
    results = [
        annotation
        | {
            "bbox": (annotation["bbox"] * generator.uniform(0.7, 1.3, 4)).round(1).tolist(),
            "score": generator.random(),
        }
        for annotation in write_data(directory / "5000", 5000, with_images=False)
        for _ in range(10)
    ]
    (directory / "results.json").write_text(json.dumps(results))


def time_matcher() -> None:
    import torch
    from detectron2.modeling.anchor_generator import DefaultAnchorGenerator

    from accurate_rcnn.modeling import EIoUMatcher
    from benchmarks.speed.turns import get_peak_resident_bytes

    strides = [4, 8, 16, 32, 64]
    generator = DefaultAnchorGenerator(
        sizes=[[8 * s] for s in strides], aspect_ratios=[[0.5, 1, 2]], strides=strides
    )
    levels = [torch.empty(1, 1, -(-800 // s), -(-1344 // s)) for s in strides]
    anchors = torch.cat([level.tensor for level in generator(levels)])
    matcher, initial_peak = EIoUMatcher([0.3, 0.7], [0, -1, 1], True), get_peak_resident_bytes()

    torch.manual_seed(0)
    for max_side in (16, 100, 400):
        sizes = 2 + torch.rand(2000, 2) * (max_side - 2)
        corners = torch.rand(2000, 2) * (torch.tensor([1344, 800]) - sizes)
        start = time.perf_counter()
        objects = torch.cat([corners, corners + sizes], 1)[None]
        matcher.label_boxes(objects, torch.tensor([2000]), anchors[None])
        print_row(
            f"matching 2,000 boxes of up to {max_side} px (added memory)",
            start,
            get_peak_resident_bytes() - initial_peak,
        )


def print_row(title: str, start: float, memory: int) -> None:
    print(f"| {title} | {time.perf_counter() - start:.2f} s | {memory / 1e9:.2f} GB |", flush=True)


def time_command(title: str, *arguments: object) -> None:
    start, command = (
        time.perf_counter(),
        [sys.executable, "-m", "accurate_rcnn", *map(str, arguments)],
    )
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"{title} failed")
    print_row(title, start, usage.ru_maxrss * 1024)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        # In another process, since a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_inputs, directory).result()
        time_command("--help", "--help")
        for image_count in (10_000, 100_000):
            time_command(
                f"check, {image_count:,} images and {10 * image_count:,} boxes",
                "check",
                "--data",
                directory / str(image_count),
            )
        options = [
            "--results",
            directory / "results.json",
            "--data",
            directory / "5000",
            "--output",
            directory / "out",
        ]
        time_command(
            "evaluate with its report, 5,000 images and 500,000 detections", "evaluate", *options
        )
    time_matcher()


if __name__ == "__main__":
    main()
