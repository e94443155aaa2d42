"""Live frames from a camera."""

import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

import numpy as np

from ...errors import UserError
from .video import FrameTime, decode_frames

_STOP_TIMEOUT_SECONDS = 2


def read_camera_frames(index: int) -> Iterator[tuple[np.ndarray, FrameTime]]:
    """Yield the newest frame of camera `index` as uint8 RGB, until the generator is closed.

    Frames that arrive while the caller is busy are dropped, so that latency does not accumulate.
    """
    import av

    queue: SimpleQueue[tuple[np.ndarray, FrameTime] | Exception | None] = SimpleQueue()
    is_stopped = threading.Event()
    device, device_format, options = (
        (str(index), "avfoundation", {"framerate": "30"})
        if sys.platform == "darwin"
        else (f"/dev/video{index}", "v4l2", {})
    )

    def capture_frames() -> None:
        try:
            with av.open(device, "r", format=device_format, options=options) as camera:
                for frame in decode_frames(camera, f"Camera {index}"):
                    if is_stopped.is_set():
                        break
                    with suppress(Empty):
                        queue.get_nowait()
                    queue.put(frame)
            queue.put(None)
        except Exception as error:  # raised in the caller's thread
            queue.put(error)

    thread = threading.Thread(target=capture_frames, daemon=True)
    thread.start()
    try:
        while (message := queue.get()) is not None:
            if isinstance(message, Exception):
                raise message
            yield message
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"Cannot read camera {index} ({device}): {error.strerror}.") from None
    finally:
        is_stopped.set()
        thread.join(_STOP_TIMEOUT_SECONDS)
