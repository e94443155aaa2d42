"""Detection of changes to a model that make its captured graphs stale."""

from collections.abc import Collection
from itertools import chain
from operator import is_
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from ...backends import BackendSelector

_SCALAR_TYPES = bool, int, float, str, type(None)
# Compared by identity only. A `BackendSelector` changes while the first graph is captured.
_OPAQUE_TYPES = type, FunctionType, MethodType, ModuleType, BackendSelector


class ModelSignature:
    """A snapshot of the Python state that a capture of `model` turns into constants.

    It covers the attributes of every module, recursively through containers and helper objects
    such as matchers. Of a tensor it covers the address, because a replay reads the current values.

    Attributes:
        constants: equal for two snapshots if a graph that is valid for one is valid for the other.
    """

    def __init__(self, model: nn.Module) -> None:
        self.constants: list[Any] = []
        self._containers: list[Collection[Any]] = []
        self._tensors: list[Tensor] = []
        self._add_value(model, set())
        self._lengths = list(map(len, self._containers))
        self._nonempty_containers = list(filter(len, self._containers))
        self._members = list(chain.from_iterable(self._nonempty_containers))
        self._tensor_states = self._get_tensor_states()
        self.constants += self._tensor_states
        # A stale graph replays once before `is_current` runs, and must not read freed memory.
        self._aliases = [tensor.detach() for tensor in self._tensors]

    def is_current(self) -> bool:
        """Return whether the model still holds the same objects. This runs on every step."""
        return (
            list(map(len, self._containers)) == self._lengths
            and all(map(is_, chain.from_iterable(self._nonempty_containers), self._members))
            and self._get_tensor_states() == self._tensor_states
        )

    def _get_tensor_states(self) -> list[tuple[int, bool]]:
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]

    def _add_value(self, value: Any, visited_ids: set[int]) -> None:
        if isinstance(value, _SCALAR_TYPES):
            self.constants.append(value)
        elif isinstance(value, Tensor):
            self._tensors.append(value)
        elif isinstance(value, tuple):  # immutable, so `is_current` need not read it
            self.constants.append(len(value))
            for member in value:
                self._add_value(member, visited_ids)
        elif isinstance(value, dict | list | set):
            if id(value) not in visited_ids:
                visited_ids.add(id(value))
                views = [value, value.values()] if isinstance(value, dict) and value else [value]
                self._containers += views
                self._add_value(tuple(chain.from_iterable(views)), visited_ids)
        else:
            self.constants.append(id(value))
            if not isinstance(value, _OPAQUE_TYPES):
                self._add_value(getattr(value, "__dict__", None), visited_ids)
