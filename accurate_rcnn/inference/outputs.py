"""The output files of `predict`. They are written incrementally, so memory use is constant."""

import csv
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..data.drafts import DESCRIPTION, MARK_KEY, compute_mark
from ..data.paths import get_suffix
from ..errors import UserError
from ..evaluation.detections import Detections
from ..utils.files import atomic_write, open_appender
from ..utils.output_directory import DRAFT_IMAGE_DIRECTORY, DrawingDirectory
from .media.inputs import Input
from .media.video import write_video
from .result import Result, round_coordinates

Writer = Callable[[Result], None]


class _JsonList:
    """Writes the elements of a JSON list, one on each line."""

    def __init__(self, write: Callable[[str], Any]) -> None:
        self.write, self.count = write, 0

    def append(self, element: Any) -> None:
        self.write(("," if self.count else "") + "\n" + json.dumps(element, ensure_ascii=False))
        self.count += 1


@contextmanager
def open_json_writer(path: Path) -> Iterator[Writer]:
    """Yield the function that appends a result's record to the JSON list at `path`."""
    with open_appender(path, "[", "\n]\n") as append:
        records = _JsonList(append)
        yield lambda result: records.append(result.to_dict())


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    prefixes = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
    is_formula = text.lstrip().startswith(prefixes) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text


@contextmanager
def open_csv_writer(path: Path) -> Iterator[Writer]:
    """Yield the function that appends a row for each detection, or one for a frame with none."""

    def write(result: Result) -> None:
        frame = result.frame
        leading_cells = [escape_formula(frame.source.path), frame.frame_index, frame.status]
        scores, boxes = result.detections.scores.tolist(), result.detections.boxes.tolist()
        rows = [
            [escape_formula(name), round(score, 4), *round_coordinates(box)]
            for name, score, box in zip(result.get_detected_names(), scores, boxes)
        ]
        append(_format_rows([leading_cells + row for row in rows or [[None] * 6]]))

    header = ["file", "frame", "status", "class", "score", "x1", "y1", "x2", "y2"]
    # Without the BOM, Excel does not take the file as UTF-8.
    with open_appender(path, "\ufeff" + _format_rows([header])) as append:
        yield write


def _format_rows(rows: list[list[Any]]) -> str:
    text = io.StringIO()
    # Quoted, a ";" in a name starts no new cell where that is the separator.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue()


def _find_relative_path(source: Input, directory: Path) -> str | None:
    """Return the path of `source` relative to `directory`, or None if it is outside."""
    path, root = Path(source.path).parent.resolve() / Path(source.path).name, directory.resolve()
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else None


def link_draft_images(inputs: list[Input], output_directory: Path) -> None:
    """Link the images in `inputs` into `output_directory`, which then is a whole data set.

    An image that is in `output_directory` already gets no link, which would be a duplicate.
    """
    for source in inputs:
        path = Path(source.path)
        if source.is_video or not path.is_file() or _find_relative_path(source, output_directory):
            continue
        link, target = output_directory / DRAFT_IMAGE_DIRECTORY / source.name, path.resolve()
        if link.exists() and not link.is_symlink():
            raise UserError(f"{link} would be overwritten. Move it, or choose another --output.")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)


def _convert_to_coco(detections: Detections, index: int) -> dict[str, Any]:
    x1, y1, x2, y2 = detections.boxes[index].tolist()
    mask = detections.masks[index] if detections.masks else None
    return {
        "category_id": int(detections.labels[index]) + 1,
        "bbox": round_coordinates([x1, y1, x2 - x1, y2 - y1]),
        "area": int(mask.pixels.sum()) if mask else round((x2 - x1) * (y2 - y1), 2),
        "iscrowd": 0,
        "segmentation": mask.to_polygons() if mask else [],
        "score": round(float(detections.scores[index]), 4),
    }


@contextmanager
def open_coco_writer(class_names: list[str], path: Path) -> Iterator[Writer]:
    """Yield the function that adds an image to the COCO file at `path`, with masks as polygons.

    Video frames are skipped, because a labelling tool needs a file for each image.
    """

    def write(result: Result) -> None:
        frame = result.frame
        if frame.pixels is None or frame.frame_index is not None:
            return
        (height, width), image_id = frame.pixels.shape[:2], images.count + 1
        image_annotations = [
            {"id": annotations.count + index + 1, "image_id": image_id}
            | _convert_to_coco(result.detections, index)
            for index in range(len(result.detections))
        ]
        name = _find_relative_path(frame.source, path.parent) or frame.source.name
        image = {"id": image_id, "file_name": name, "width": width, "height": height}
        mark = compute_mark(image_annotations, dict(enumerate(class_names, 1)))
        images.append(image | {MARK_KEY: mark})
        for annotation in image_annotations:
            annotations.append(annotation)

    header = {
        "info": {"description": DESCRIPTION},
        "licenses": [],
        "categories": [{"id": number, "name": name} for number, name in enumerate(class_names, 1)],
    }
    with (
        atomic_write(path) as file,
        tempfile.TemporaryFile("w+", dir=path.parent) as annotation_file,
    ):
        file.write(json.dumps(header, ensure_ascii=False)[:-1] + ',\n"images": [')
        images, annotations = _JsonList(file.write), _JsonList(annotation_file.write)
        yield write
        file.write('\n],\n"annotations": [')
        annotation_file.seek(0)
        shutil.copyfileobj(annotation_file, file)
        file.write("\n]}\n")


class DrawingWriter(ExitStack):
    """Writes images and videos with their detections drawn, under the inputs' relative paths."""

    def __init__(self, directory: DrawingDirectory) -> None:
        super().__init__()
        self.directory = directory

    def __call__(self, result: Result) -> None:
        frame = result.frame
        if not frame.frame_index:
            self.close()  # the previous video, if any
        if frame.pixels is None:
            return
        image = result.plot()
        if frame.time is None:
            # JPEG cannot hold a longer side.
            image.thumbnail((65500, 65500))
            image.save(self._claim_path(frame.source, ".jpg"), quality=90)
            return
        if frame.frame_index == 0:
            path, size = self._claim_path(frame.source, ".mp4"), frame.pixels.shape[:2]
            self._add_frame = self.enter_context(write_video(path, size, frame.time))
        self._add_frame(np.asarray(image), frame.time)

    def _claim_path(self, source: Input, suffix: str) -> Path:
        name = source.name[: -len(suffix)] if get_suffix(source.name) == suffix else source.name
        return self.directory.claim_path(name, suffix)
