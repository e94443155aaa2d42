"""Whether a fast path may replace a module that a user could have changed."""

from typing import Any

from torch import nn


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def inherits_methods(value: Any, base: type, *names: str) -> bool:
    """Return whether `value`, an instance or a class, has all of `base`'s methods `names`."""

    def get_function(owner: Any, name: str) -> Any:
        method = getattr(owner, name)
        return getattr(method, "__func__", method)

    is_derived = issubclass(value, base) if isinstance(value, type) else isinstance(value, base)
    return is_derived and all(get_function(value, x) is get_function(base, x) for x in names)


def can_bypass(module: Any, base: type, *names: str) -> bool:
    """Return whether calling `module` runs only `base`'s `forward` and methods `names`."""
    return inherits_methods(module, base, "forward", *names) and not has_hooks(module)


def is_unmodified(module: nn.Module, *classes: type) -> bool:
    """Return whether `module` and its descendants are exactly `classes`, and have no hooks."""
    return all(
        type(child) in classes and "forward" not in vars(child) and not has_hooks(child)
        for child in module.modules()
    )
