"""Asynchronous copies from a GPU to pinned host memory."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class HostCopy:
    """Starts to copy the tensors in `value`, which may be nested, to the host."""

    def __init__(self, value: Any) -> None:
        self._value = tree_map_only(torch.Tensor, lambda x: x.to("cpu", non_blocking=True), value)
        devices = [x.device for x in tree_leaves(value) if getattr(x, "is_cuda", False)]
        self._event = torch.cuda.current_stream(devices[0]).record_event() if devices else None

    def wait(self) -> Any:
        """Return the copy. This waits only for the work that was queued before it."""
        if self._event is not None:
            self._event.synchronize()
        return self._value
