"""Run a detector over images and videos, and write its detections."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..errors import UserError, escape_control_characters
from ..utils.log import logger
from ..utils.output_directory import (
    DRAFT_IMAGE_DIRECTORY,
    DRAFT_NAME,
    DRAWING_DIRECTORY,
    DrawingDirectory,
    claim_paths,
    list_generated_paths,
)
from . import outputs
from .detector import Detector
from .media.inputs import Input
from .outputs import Writer
from .result import Result


class _BackgroundWriter(ThreadPoolExecutor):
    """Runs `write` in a thread, one result behind the caller."""

    def __init__(self, write: Writer) -> None:
        super().__init__(1)
        self._write = write
        self._pending: Future[None] | None = None

    def __call__(self, result: Result) -> None:
        self.wait()
        self._pending = self.submit(self._write, result)

    def wait(self) -> None:
        """Wait for the last result to be written, and raise its error."""
        if self._pending:
            self._pending.result()


def predict_files(
    detector: Detector,
    inputs: list[Input],
    output_directory: Path,
    tile_size: int | None = None,
    classes: Sequence[str] | None = None,
    write_drawings: bool = True,
    write_coco: bool = False,
) -> Counter[str]:
    """Write the detections in `inputs` to `predictions.json` and `predictions.csv`.

    After an exception, the results so far remain in files with the prefix `partial_`. A signal is
    the normal end of a camera's stream.

    Args:
        inputs: the result of `find_inputs`.
        output_directory: receives all files.
        tile_size, classes: see `Detector.predict`.
        write_drawings: also write each input with its detections drawn.
        write_coco: also write `labels.coco.json`, which must not exist, and links to its images.

    Returns:
        The counts of "images" (images and video frames), "objects" and "unreadable" files.
    """
    camera_index, counts = inputs[0].camera_index, Counter[str]()
    source: Any = inputs if camera_index is None else camera_index
    results = detector.predict(source, classes=classes, tile=tile_size, keep_unreadable=True)
    writer_factories: dict[str, Callable[[Path], Any]] = {
        "predictions.json": outputs.open_json_writer,
        "predictions.csv": outputs.open_csv_writer,
    }
    if write_coco:
        writer_factories[DRAFT_NAME] = partial(outputs.open_coco_writer, detector.class_names)
        if (draft_path := output_directory / DRAFT_NAME).exists():
            raise UserError(f"{draft_path} exists, and may hold corrections. Move it first.")
    drawn_paths = list_generated_paths(output_directory / DRAWING_DIRECTORY)
    names = [*writer_factories, *(f"{DRAWING_DIRECTORY}/{path}" for path in drawn_paths)]
    output_paths = {(output_directory / name).resolve() for name in names}
    if conflict := next((i for i in inputs if Path(i.path).resolve() in output_paths), None):
        raise UserError(f"The input {conflict.path} would be overwritten. Choose another --output.")
    partial_names = [f"partial_{name}" for name in writer_factories]
    claim_paths(output_directory, [*writer_factories, *partial_names])
    if write_coco:
        claim_paths(output_directory, [DRAFT_IMAGE_DIRECTORY])
        try:
            outputs.link_draft_images(inputs, output_directory)
        except OSError as error:  # exFAT and some network file systems have no symbolic links
            logger.info(
                f"Cannot link the images into {output_directory}: {error.strerror}. To train on "
                f"{DRAFT_NAME}, copy it into their directory."
            )
    drawing_directory = DrawingDirectory(output_directory)

    interruption: BaseException | None = None
    with ExitStack() as stack:
        writers: list[Writer] = [
            stack.enter_context(open_writer(output_directory / f"partial_{name}"))
            for name, open_writer in writer_factories.items()
        ]
        # Drawing and encoding a large image take as long as a small model does.
        draw = _BackgroundWriter(stack.enter_context(outputs.DrawingWriter(drawing_directory)))
        if write_drawings:
            writers.append(stack.enter_context(draw))
        total = None if any(x.is_video or x.is_camera for x in inputs) else len(inputs)
        stack.enter_context(closing(results))
        try:
            for result in tqdm(results, total=total, unit="image", leave=False, disable=None):
                for write in writers:
                    write(result)
                counts["unreadable" if result.frame.pixels is None else "images"] += 1
                counts["objects"] += len(result.detections)
                if result.status != "ok":
                    logger.info(escape_control_characters(f"{result.path}: {result.status}"))
            draw.wait()
        except BaseException as error:
            interruption = error  # so that the files are still closed properly
    if interruption and (camera_index is None or isinstance(interruption, Exception)):
        logger.info(
            f"Stopped. The results for {counts['images']:,} images are in "
            f"{output_directory}/partial_*"
        )
        raise interruption
    for name in writer_factories:
        (output_directory / f"partial_{name}").replace(output_directory / name)
    return counts
