import torch
from torch.utils._python_dispatch import TorchDispatchMode

# These read a value on the host, copy one from it, or have a shape that depends on values.
HOST_OPERATORS = {
    "nonzero",
    "_local_scalar_dense",
    "masked_select",
    "lift_fresh",
    "equal",
    "_unique2",
}


class OperatorRecorder(TorchDispatchMode):
    """Records each operator with its input shapes. Indexing by a mask is recorded as `nonzero`."""

    def __init__(self):
        super().__init__()
        self.calls, self.devices = [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        has_indices = name.startswith("index") and isinstance(args[1], list | tuple)
        if has_indices and any(getattr(x, "dtype", None) == torch.bool for x in args[1]):
            name = "nonzero"
        self.calls.append((name, [tuple(x.shape) for x in args if isinstance(x, torch.Tensor)]))
        # An operator's lists are not nested, and `tree_leaves` is slow.
        leaves = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
        self.devices |= {x.device.type for x in leaves if isinstance(x, torch.Tensor)}
        return operator(*args, **(kwargs or {}))
