"""The operators whose implementation depends on the hardware, behind `MODEL.BACKEND`."""

from .base import Backend
from .selection import BackendSelector, get_backend, load_backend, use_backend

__all__ = ["Backend", "BackendSelector", "get_backend", "load_backend", "use_backend"]
