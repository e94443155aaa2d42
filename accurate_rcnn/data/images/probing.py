"""Parallel execution of `probe_image` on a data set's images."""

import multiprocessing
import os
import sys
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import batched
from threading import Thread
from typing import Any

from tqdm import tqdm

from ...errors import UserError
from ..prefetch import CPU_COUNT
from .decoding import ImageInfo, probe_image

_BATCH_SIZE = 64
# Small images spend most of their time holding the GIL, so processes are faster for many.
_MIN_IMAGES_FOR_PROCESSES = 4000

ProbeResults = dict[str, ImageInfo | UserError]


def probe_images(root: str, images: list[str]) -> ProbeResults:
    """Return the `ImageInfo` or the error for each of `images`, which are relative to `root`."""
    results: ProbeResults = {}
    executor = _start_executor(len(images))
    try:
        batches = executor.map(partial(_probe_batch, root), batched(images, _BATCH_SIZE))
        with tqdm(
            desc="Checking images", total=len(images), delay=2, leave=False, disable=None
        ) as progress_bar:
            for batch in batches:
                results |= batch
                progress_bar.update(len(batch))
    finally:
        executor.shutdown(cancel_futures=True)
    return results


def _start_executor(image_count: int) -> Executor:
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if image_count < _MIN_IMAGES_FOR_PROCESSES or not can_fork:
        return ThreadPoolExecutor(CPU_COUNT)
    # The other start methods need a `__main__` guard in the user's script.
    return ProcessPoolExecutor(CPU_COUNT, multiprocessing.get_context("fork"), _exit_with_parent)


def _exit_with_parent() -> None:
    """Exit when the parent does. An orphaned worker would block forever and keep its locks."""

    def wait_and_exit(parent: Any) -> None:
        parent.join()
        os._exit(1)

    Thread(target=wait_and_exit, args=[multiprocessing.parent_process()], daemon=True).start()


def _probe_batch(root: str, images: tuple[str, ...]) -> ProbeResults:
    results: ProbeResults = {}
    for image in images:
        try:
            results[image] = probe_image(os.path.join(root, image))
        except UserError as error:
            results[image] = error.with_traceback(None)
    return results
