"""Which backend the layers use. Like autocast, it is set for a region of code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from ..errors import UserError
from ..utils.log import logger
from .base import Backend
from .cpu import CpuBackend

_active_backend: ContextVar[Backend | None] = ContextVar("backend", default=None)


@cache
def load_backend(name: str) -> Backend:
    """Return the backend "torch", "cpu", "winograd" or "triton". Only the last imports Triton."""
    if name == "triton":
        from .triton import TritonBackend

        return TritonBackend()
    backends = {"torch": Backend(), "cpu": CpuBackend(), "winograd": CpuBackend(uses_winograd=True)}
    return backends[name]


def get_backend(device: torch.device) -> Backend:
    """Return the active backend. Outside of `use_backend`, one that needs no verification."""
    return _active_backend.get() or load_backend("cpu" if device.type == "cpu" else "torch")


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    token = _active_backend.set(backend)
    try:
        yield
    finally:
        _active_backend.reset(token)


class BackendSelector:
    """Resolves a model's `MODEL.BACKEND`, and records the verification state of "auto"."""

    def __init__(self, name: str, precision: str = "fp32") -> None:
        self.name, self.precision = name, precision
        self.has_failed = False
        self.verified_modes: set[bool] = set()  # values of `model.training`

    def select(self, device: torch.device) -> Backend:
        """Return the backend for `device`. Raises UserError if the named one cannot run there."""
        if torch.compiler.is_exporting():
            return get_backend(device)
        name = self.name
        if name == "auto":
            fastest = {"cpu": "cpu", "cuda": "triton"}.get(device.type, "torch")
            name = "torch" if self.has_failed else fastest
        if name == "cpu" and self.precision != "fp32":
            name = "winograd"
        try:
            backend = load_backend(name)
        except ImportError as error:
            if self.name != "auto":
                raise UserError(
                    f"MODEL.BACKEND {name} is unavailable: {error}. Use auto."
                ) from None
            self.fall_back(error)
            return self.select(device)
        backend.check_device(device)
        return backend

    def is_provisional(self, device: torch.device) -> bool:
        """Return whether "auto" has chosen the triton backend, which it drops on any failure."""
        return self.name == "auto" and self.select(device).name == "triton"

    def fall_back(self, error: Exception) -> None:
        """Use the torch backend from now on. Raises `error` if that cannot help."""
        if self.name != "auto" or self.has_failed or isinstance(error, torch.OutOfMemoryError):
            raise error
        self.has_failed = True
        reason = "".join(str(error).strip().splitlines()[:1])
        logger.warning(
            f"Continuing with MODEL.BACKEND torch, which is slower, because triton failed: "
            f"{type(error).__name__}: {reason}"
        )
