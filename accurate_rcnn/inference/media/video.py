"""Decoding of a video as a player shows it, and encoding of its drawn copy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...data.limits import MAX_PIXELS
from ...errors import UserError

VIDEO_SUFFIXES = frozenset(
    [".3gp", ".asf", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".ogv", ".webm", ".wmv"]
    + [".m2ts", ".mpeg", ".mpg", ".mts", ".mxf", ".ts", ".vob"]
)
# Not playlists, which would make FFmpeg open other files and addresses.
_CONTAINER_FORMATS = "asf,avi,flv,matroska,mov,mpeg,mpegts,mxf,ogg"
_TIME_BASE = Fraction(1, 90_000)


class FrameTime(NamedTuple):
    """In seconds."""

    start: float
    duration: float


def read_frames(path: str) -> Iterator[tuple[np.ndarray, FrameTime]]:
    """Yield each frame as uint8 RGB. Raises UserError where the file is damaged or ends early."""
    import av

    count, time = 0, FrameTime(0, 0)
    try:
        if Path(path).exists() and not Path(path).is_file():  # a FIFO would wait for a writer
            raise UserError(f"{path} is not a regular file.")
        with (
            open(path, "rb") as file,
            av.open(file, "r", options={"format_whitelist": _CONTAINER_FORMATS}) as video,
        ):
            stream = video.streams.video[0]
            interval = _get_frame_interval(stream)
            stated_count, stated_seconds = stream.frames, _get_stated_seconds(video, stream)
            for pixels, time in decode_frames(video, path):
                yield pixels, time
                count += 1
    except (av.FFmpegError, OSError, IndexError) as error:
        reason = getattr(error, "strerror", None) or "it has no video stream"
        raise UserError(f"{path} cannot be decoded after {count:,} frames: {reason}.") from None
    # An edit list drops frames, and a last frame may be long, so one measure is not enough.
    has_missing_frames = not stated_count or count < stated_count
    has_missing_time = time.start + 3 * max(time.duration, interval) < 0.98 * stated_seconds
    if not count or (has_missing_frames and has_missing_time):
        raise UserError(f"{path} is truncated after {count:,} frames.")


def decode_frames(video: Any, name: str) -> Iterator[tuple[np.ndarray, FrameTime]]:
    """Yield the frames of the open container `video`, which error messages call `name`."""
    stream, time, origin = video.streams.video[0], FrameTime(0, 0), 0.0
    for index, frame in enumerate(video.decode(stream)):
        origin = origin if index else frame.time or 0.0
        start = (frame.time or 0.0) - origin
        if index and start <= time.start:  # a missing or repeated timestamp
            start = time.start + time.duration
        duration = float(frame.duration * frame.time_base) or _get_frame_interval(stream)
        time = FrameTime(start, duration)
        yield _convert_frame(frame, stream.sample_aspect_ratio or 1, name), time


def _get_frame_interval(stream: Any) -> float:
    return 1 / float(stream.average_rate or stream.guessed_rate or 25)


def _get_stated_seconds(video: Any, stream: Any) -> float:
    if video.format.name == "avi":  # whose duration FFmpeg estimates from the file's size
        return float(stream.frames * stream.time_base)
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    # Matroska has it in a tag. The container's duration may be that of a longer audio stream.
    if tag := stream.metadata.get("DURATION"):
        return sum(float(x) * 60**power for power, x in enumerate(reversed(tag.split(":"))))
    return (video.duration or 0) / 1e6 if len(video.streams) == 1 else 0


def _convert_frame(frame: Any, sample_aspect_ratio: Any, path: str) -> np.ndarray:
    width = max(round(frame.width * sample_aspect_ratio), 1)
    if width * frame.height > MAX_PIXELS:
        raise UserError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels a frame.")
    pixels = frame.to_ndarray(format="rgb24", width=width)
    # Phones store a portrait video on its side, and a front camera's mirrored.
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        if abs(b) > abs(a):
            pixels, a, d = pixels.transpose(1, 0, 2), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels)


@contextmanager
def write_video(
    path: Path, size: tuple[int, ...], first_time: FrameTime
) -> Iterator[Callable[[np.ndarray, FrameTime], None]]:
    """Yield the function that adds an RGB frame to an H.264 file of `size`, as (height, width)."""
    import av

    def add_frame(pixels: np.ndarray, time: FrameTime) -> None:
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame.pts, frame.time_base = round(time.start / _TIME_BASE), _TIME_BASE
        durations[frame.pts] = round(time.duration / _TIME_BASE)
        write_packets(stream.encode(frame))

    def write_packets(packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = durations.pop(packet.pts)
            video.mux(packet)

    durations: dict[int, int] = {}
    with av.open(str(path.resolve()), "w") as video:
        rate = Fraction(1 / first_time.duration).limit_denominator(1001)
        # Without B-frames, the decoding times are the presentation times.
        stream: Any = video.add_stream("h264", rate, options={"preset": "veryfast", "bf": "0"})
        stream.time_base = stream.codec_context.time_base = _TIME_BASE
        # H.264 needs even sides.
        context = stream.codec_context
        context.height, context.width = (side + side % 2 for side in size)
        yield add_frame
        write_packets(stream.encode())
