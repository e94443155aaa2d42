"""A frozen network's outputs, kept between epochs."""

import hashlib
import shutil
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MAX_BYTE_COUNT = 16 * 2**30


class FeatureCache:
    """Features by the hash of their image, in a file without a name that the system keeps in RAM
    while it has room. A full cache evicts nothing, since each epoch reads every entry once."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._entries: dict[tuple[bytes, torch.Size], tuple[int, torch.Size]] = {}
        self.byte_count = 0
        self.capacity = min(shutil.disk_usage(tempfile.gettempdir()).free // 4, MAX_BYTE_COUNT)

    def __deepcopy__(self, _memo: Any) -> "FeatureCache":
        return self  # validation copies the model

    def get_or_compute(self, image: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `compute(image)` in fp16, also on a miss, so that a resumed run is exact."""
        key = hashlib.sha256(image.contiguous().numpy().data).digest(), image.shape
        if key in self._entries:
            offset, shape = self._entries[key]
            features = torch.empty(shape, dtype=torch.float16)
            self._file.seek(offset)
            self._file.readinto(features.numpy().data)
            return features
        features = compute(image).half().contiguous()
        if self.byte_count + features.nbytes <= self.capacity:
            self._file.seek(self.byte_count)
            self._file.write(features.numpy().data)
            self._entries[key] = self.byte_count, features.shape
            self.byte_count += features.nbytes
        return features
