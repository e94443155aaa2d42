"""The user's modules from `--import`, which register components and add config keys."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import UserError

_modules: dict[str, ModuleType] = {}


def import_plugins(names: Iterable[str]) -> None:
    """Import each of `names`: a Python file, or a module as seen from the working directory."""
    for name in names:
        is_file = name.endswith(".py")
        directory = str(Path(name).absolute().parent) if is_file else os.getcwd()
        module_name = Path(name).stem if is_file else name
        if directory not in sys.path:
            sys.path.insert(0, directory)
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise UserError(f"Cannot import {name}: {error}.") from error
        if is_file and Path(module.__file__ or "").resolve() != Path(name).resolve():
            raise UserError(f"Cannot import {name}: another module is called {module_name}.")
        # Absolute, because the working directory may change before a rank imports it.
        _modules[os.path.abspath(name) if is_file else name] = module


def list_plugin_names() -> list[str]:
    """Return what another process must give to `import_plugins` to have the same components."""
    return list(_modules)


def list_config_functions() -> list[Callable[[Any], None]]:
    """Return the plugins' functions that add keys, named as in Detectron2's projects."""
    return [
        function
        for module in _modules.values()
        for name, function in vars(module).items()
        if re.fullmatch(r"add_(\w+_)?config", name) and name != "add_accurate_rcnn_config"
    ]
