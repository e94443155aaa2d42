"""Readers for `.pkl` and `.pth` files that run no code from them."""

import codecs
import io
import pickle
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

# numpy 1 and 2 keep these in different modules.
_NUMPY_GLOBALS: dict[str, Any] = {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype} | {
    f"numpy.{core}.{name}": example.__reduce_ex__(protocol)[0]
    for core in ("core", "_core")
    for name, example, protocol in (
        ("multiarray._reconstruct", np.zeros(1), 2),
        ("multiarray.scalar", np.float64(0), 2),
        ("numeric._frombuffer", np.zeros(1), 5),
    )
}
_STORAGE_DTYPES = {
    f"torch.{name}": dtype for dtype, name in torch.storage._dtype_to_storage_type_map().items()
}


def read_pth(path: Path) -> Any:
    """Return the object that `torch.save` wrote, in either of its formats."""
    if not zipfile.is_zipfile(path):
        return _read_legacy_format(path.read_bytes())
    # Stock checkpoints hold numpy scalars in their hooks' state.
    numeric_dtypes = [type(np.dtype(code)) for code in "?bBhiqlefd"]
    allowed = [(value, name) for name, value in _NUMPY_GLOBALS.items()]
    with torch.serialization.safe_globals([*allowed, *numeric_dtypes]):
        return torch.load(path, "cpu", weights_only=True, mmap=True)


def read_pkl(path: Path) -> Any:
    """Return the object that `pickle.dump` wrote. Detectron2's own reader would run its code."""
    with path.open("rb") as file:
        return _RestrictedUnpickler(file, path.stat().st_size).load()


def _read_legacy_format(content: bytes) -> Any:
    """Read the format of torch 1.5 and earlier, which pickled tensors still use.

    `torch.load(weights_only=True)` refuses it since torch 2.16. It is five pickles (magic number,
    protocol, system, the object, storage keys), then each storage's length and bytes.
    """
    file = io.BytesIO(content)
    unpicklers = [_RestrictedUnpickler(file, len(content)) for _ in range(5)]
    if unpicklers[0].load() != torch.serialization.MAGIC_NUMBER:
        raise ValueError("The magic number is not torch's.")
    _, _, result, keys = (unpickler.load() for unpickler in unpicklers[1:])
    storages = unpicklers[3].storages
    for key in keys:
        buffer = storages.pop(key).view(torch.uint8).numpy()
        if len(file.read(8)) + file.readinto(buffer) != 8 + len(buffer):
            raise EOFError(f"Storage {key} is truncated.")
    if storages:
        raise EOFError(f"{len(storages)} storages have no data.")
    return result


def _rebuild_tensor(storage: Tensor, offset: int, size: Any, stride: Any, *_ignored: Any) -> Tensor:
    # Unlike torch's own function, as_strided checks the view against the storage's bounds.
    return storage.as_strided(size, stride, offset)


_ALLOWED_GLOBALS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "__builtin__.set": set,
    "_codecs.encode": codecs.encode,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_ignored: tensor,
    "torch.storage._load_from_bytes": _read_legacy_format,
    **_NUMPY_GLOBALS,
    **_STORAGE_DTYPES,
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds containers, arrays and tensors. Storages are flat tensors that the caller fills."""

    def __init__(self, file: IO[bytes], byte_limit: int) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}
        self.remaining_bytes = byte_limit

    def find_class(self, module: str, name: str) -> Any:
        if (allowed := _ALLOWED_GLOBALS.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"Unsupported global {module}.{name}")
        return allowed

    def persistent_load(self, identifier: Any) -> Tensor:
        _, dtype, key, _, length, view = identifier
        if view is not None:
            raise ValueError("Storage views are not supported.")
        if key not in self.storages:
            self.remaining_bytes -= length * dtype.itemsize
            if self.remaining_bytes < 0:
                raise EOFError("The storages are larger than the file.")
            self.storages[key] = torch.empty(length, dtype=dtype)
        return self.storages[key]
