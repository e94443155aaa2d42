"""Discovery and decoding of the images, videos and camera streams that `predict` receives."""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, repeat, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.images.decoding import describe_unread_pages, read_first_page
from ...data.paths import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, get_suffix
from ...data.prefetch import map_prefetched
from ...data.reading.file_index import walk_files
from ...errors import UserError, format_names
from .camera import read_camera_frames
from .video import VIDEO_SUFFIXES, FrameTime, read_frames

MEMORY_NAME, UNREADABLE_PREFIX = "The image data", "unreadable: "
_INPUT_SUFFIXES = IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES | VIDEO_SUFFIXES


class Input(NamedTuple):
    path: str  # as the user specified it; empty for an image in memory
    name: str  # from `find_inputs`, relative to the common directory of all, and therefore unique
    content: bytes | np.ndarray | None = None  # an encoded image, or RGB pixels
    camera_index: int | None = None
    is_from_directory: bool = False

    @property
    def is_camera(self) -> bool:
        return self.camera_index is not None

    @property
    def is_video(self) -> bool:
        return get_suffix(self.path) in VIDEO_SUFFIXES


class Frame(NamedTuple):
    source: Input
    pixels: np.ndarray | None
    status: str = "ok"
    frame_index: int | None = None  # None for an image
    time: FrameTime | None = None


def build_camera_input(index: int) -> Input:
    if index < 0:
        raise UserError(f"The camera index is {index}; indices count from 0.")
    return Input(f"camera:{index}", f"camera{index}", camera_index=index)


def has_input_suffix(path: str) -> bool:
    """Return whether `path` is named like an image or a video."""
    return get_suffix(path) in _INPUT_SUFFIXES


def find_inputs(arguments: list[str]) -> list[Input]:
    """Return the distinct files in `arguments`, with directories searched recursively.

    A single argument that is a number, and not an existing path, is a camera index.

    Raises:
        UserError: if an argument does not exist, or if there is no file.
    """
    if len(arguments) == 1 and arguments[0].isdecimal() and not os.path.lexists(arguments[0]):
        return [build_camera_input(int(arguments[0]))]
    if missing_paths := [argument for argument in arguments if not os.path.exists(argument)]:
        raise UserError(f"There is no image, video or directory {format_names(missing_paths)}.")
    paths: dict[str, str] = {}
    directories = []
    for argument in arguments:
        is_directory, argument_paths = os.path.isdir(argument), [argument]
        if is_directory:
            names = filter(has_input_suffix, walk_files(Path(argument)))
            argument_paths = [os.path.join(argument, name) for name in names]
        directories.append(os.path.abspath(argument if is_directory else os.path.dirname(argument)))
        paths |= {os.path.abspath(path): path for path in argument_paths}
    if not paths:
        raise UserError(f"There is no image or video in {', '.join(arguments)}.")
    root, named_paths = os.path.commonpath(directories), set(arguments)
    return [
        Input(x, Path(key).relative_to(root).as_posix(), is_from_directory=x not in named_paths)
        for key, x in paths.items()
    ]


def read_inputs(
    inputs: Iterable[Input], pixel_range: Sequence[float], thread_count: int = 1
) -> Generator[Frame, None, None]:
    """Decode `inputs` in background threads, ahead of the caller.

    Args:
        pixel_range: `INPUT.PIXEL_RANGE`, for images of more than 8 bits.
        thread_count: the number of threads for images. Videos use one.

    Yields:
        Each image and video frame in order. After a decoding error, a frame without `pixels`.
    """
    read_source = partial(_read_source, pixel_range=pixel_range)
    for (is_live, is_video), sources in groupby(inputs, lambda x: (_is_live(x), x.is_video)):
        if is_live:
            yield from chain.from_iterable(map(read_source, sources))
        elif is_video:
            frames = chain.from_iterable(map(read_source, sources))
            # One thread, since frames are decoded in order.
            decoded = map_prefetched(partial(next, frames), repeat(None), 1)
            yield from takewhile(lambda frame: frame is not None, decoded)
        else:
            yield from map_prefetched(lambda x: next(read_source(x)), sources, thread_count)


def _is_live(source: Input) -> bool:
    """Return whether `source` may be a live frame, to which prefetching only adds latency."""
    return source.is_camera or isinstance(source.content, np.ndarray)


def _read_source(source: Input, pixel_range: Sequence[float]) -> Iterator[Frame]:
    try:
        if isinstance(source.content, np.ndarray):
            yield Frame(source, source.content)
        elif source.is_camera or source.is_video:
            camera = source.camera_index
            frames = read_frames(source.path) if camera is None else read_camera_frames(camera)
            for index, (pixels, time) in enumerate(frames):
                yield Frame(source, pixels, frame_index=index, time=time)
        else:
            name = source.path if source.content is None else MEMORY_NAME
            pixels, page_count = read_first_page(name, 1, pixel_range, source.content)
            status = f"partly read: {describe_unread_pages(page_count)}" if page_count > 1 else "ok"
            yield Frame(source, pixels, status)
    except UserError as error:
        yield Frame(source, None, f"{UNREADABLE_PREFIX}{error}")
