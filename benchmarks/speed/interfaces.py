"""What each interface adds to its model's own time on a CPU. A small model shows that most."""

import json
import shutil
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import av
from PIL import Image

from accurate_rcnn import Detector
from accurate_rcnn.data.shapes import draw_shapes

from .commands import run_python
from .timed_command import record_model_calls
from .variants import print_table, write_model

_CONFIG = "finetune/accurate_rcnn_R_18_FPN"
# Below 100, a full result is not taken for a crowd and repeated.
_SETTINGS = "TEST.DETECTIONS_PER_IMAGE", 20, "INPUT.MIN_SIZE_TEST", 320, "INPUT.MAX_SIZE_TEST", 576
_IMAGE_SIZE, _PHOTOGRAPH_SIZE, _TILE_SIZE = (640, 426), (4000, 3000), 1024


def write_video(path: Path, image_paths: Sequence[Path]) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, width=_IMAGE_SIZE[0], height=_IMAGE_SIZE[1])
        for image_path in image_paths:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(image_path))))
        container.mux(stream.encode())


def write_photographs(directory: Path, image_paths: Sequence[Path]) -> Path:
    directory.mkdir()
    for path in image_paths:
        Image.open(path).resize(_PHOTOGRAPH_SIZE).save(directory / path.name, quality=90)
    return directory


def summarize_calls(start: float, end: float, calls: Sequence[Sequence[float]]) -> list[float]:
    """Return the seconds in all, before the first of `calls` and in them, and the two ratios."""
    total, start_up, model = end - start, calls[0][0] - start, sum(b - a for a, b in calls)
    return [total, start_up, model, total / model, (total - start_up) / model]


def time_command(*words: Any) -> list[float]:
    start = time.time()
    output = run_python("-m", f"{__package__}.timed_command", *words, "--device", "cpu")
    return summarize_calls(start, time.time(), json.loads(output.splitlines()[-1]))


def time_detector(detector: Detector, inputs: Sequence[Any]) -> list[float]:
    detector(inputs[0])
    with record_model_calls() as calls:
        start = time.time()
        for source in inputs:
            detector(source)
        return summarize_calls(start, time.time(), calls)


def measure(args: Namespace) -> None:
    root, count = Path(args.directory, "interfaces"), args.command_images
    data = root / "data"
    draw_shapes(data, {"train": 2, "val": count}, _IMAGE_SIZE)
    paths = sorted((data / "val").glob("*.jpg"))
    photograph_count, tiled_count = max(count // 20, 1), max(count // 100, 1)
    write_video(video := root / "video.mp4", paths)
    photographs = write_photographs(root / "photographs", paths[:photograph_count])
    tiled = write_photographs(root / "tiled", paths[:tiled_count])
    options = {"config": _CONFIG, "data": f"{data}:train", "directory": str(root)}
    for name, has_masks in (("boxes.pth", False), ("masks.pth", True)):
        write_model(
            Namespace(**vars(args) | options), "ours", *_SETTINGS, "MODEL.MASK_ON", has_masks
        )
        shutil.move(root / "model.pth", root / name)

    boxes, masks = root / "boxes.pth", root / "masks.pth"
    detector, batch = Detector.load(boxes, device="cpu"), paths[:16]
    rows = [
        ["Detector, one image at a time", *time_detector(detector, batch)],
        [f"Detector, a batch of {len(batch)}", *time_detector(detector, [batch])],
    ]
    commands = {
        f"predict, {count} images, drawn": ["predict", boxes, data / "val"],
        f"predict, a video of {count} frames, drawn": ["predict", boxes, video],
        f"predict, masks in {photograph_count} of 12 MP, drawn": ["predict", masks, photographs],
        f"predict, tiles in {tiled_count} of 12 MP, drawn": [
            "predict",
            boxes,
            tiled,
            "--tile",
            _TILE_SIZE,
        ],
        f"evaluate, {count} images": ["evaluate", boxes, "--data", data],
        "Cold start: predict, one image": ["predict", boxes, paths[0]],
    }
    for index, (name, words) in enumerate(commands.items()):
        threshold = ["--threshold", 0.05] * (words[0] == "predict")
        rows.append([name, *time_command(*words, *threshold, "--output", root / str(index))])
    titles = ["seconds", "start-up", "model", "x model", "x model, after start-up"]
    print_table(rows, [f"interface, {_CONFIG}", *titles])
