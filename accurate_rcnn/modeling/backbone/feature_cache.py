"""A cache of a frozen network's outputs, which later epochs reuse."""

import hashlib
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import torch
from torch import Tensor

from ...utils.log import logger

MAX_BYTE_COUNT = 16 * 2**30


class FeatureCache:
    """Features by the hash of their image, in an anonymous temporary file.

    A full cache evicts nothing, since each epoch reads every entry once. After an I/O error the
    cache releases its disk space, and all features are computed.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._entries: dict[tuple[bytes, torch.Size], tuple[int, torch.Size]] = {}
        self.byte_count = self.capacity = 0
        try:
            self.capacity = min(shutil.disk_usage(tempfile.gettempdir()).free // 4, MAX_BYTE_COUNT)
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        except OSError as error:
            self._disable(error)

    def __deepcopy__(self, _memo: Any) -> "FeatureCache":
        return self  # validation copies the model

    def get_or_compute(self, image: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `compute(image)` in fp16, also on a miss, so that a resumed run is exact."""
        key = hashlib.sha256(image.contiguous().numpy().data).digest(), image.shape
        if self._file and key in self._entries:
            offset, shape = self._entries[key]
            features = torch.empty(shape, dtype=torch.float16)
            try:
                self._file.seek(offset)
                self._file.readinto(features.numpy().data)  # type: ignore[attr-defined]
                return features
            except OSError as error:
                self._disable(error)
        features = compute(image).half().contiguous()
        if self._file and self.byte_count + features.nbytes <= self.capacity:
            try:
                self._file.seek(self.byte_count)
                self._file.write(features.numpy().data)
                self._entries[key] = self.byte_count, features.shape
                self.byte_count += features.nbytes
            except OSError as error:
                self._disable(error)
        return features

    def _disable(self, error: OSError) -> None:
        logger.warning(
            f"The feature cache failed ({error}), so training continues without it, more slowly. "
            "TMPDIR selects its directory."
        )
        if self._file:
            with suppress(OSError):  # closing repeats the failed write
                self._file.close()
        self._file = None
