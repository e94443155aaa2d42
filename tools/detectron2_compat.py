"""Workarounds that let Detectron2 0.6 run on the latest Python, torch and setuptools.

`create_env.py` installs this module so that it is imported at start-up. Each workaround is applied
only when the module that needs it is about to be imported.
"""

import sys
from types import ModuleType
from typing import Any


def register_module(name: str, **attributes: Any) -> None:
    module = ModuleType(name)
    vars(module).update(attributes)
    sys.modules.setdefault(name, module)


def restore_jit_script() -> None:
    """torch 2.16 has no `torch.jit.script`, which fvcore and Detectron2 call on import."""
    import torch

    vars(torch.jit).setdefault("script", lambda function, *_args, **_kwargs: function)


def replace_compiled_extension() -> None:
    """No build of `detectron2._C` exists for Python 3.14. Version 0.6 imports it unconditionally,
    and `collect_env_info` calls these three functions."""
    register_module(
        "detectron2._C",
        get_compiler_version=lambda: "not compiled",
        get_cuda_version=lambda: "not available",
        has_cuda=lambda: False,
    )


def replace_fast_evaluation() -> None:
    """`COCOEvaluator` uses the compiled extension by default. pycocotools gives the same scores."""
    from pycocotools.cocoeval import COCOeval

    register_module("detectron2.evaluation.fast_eval_api", COCOeval_opt=COCOeval)


def replace_pkg_resources() -> None:
    """setuptools has dropped `pkg_resources`, with which the model zoo locates its configs."""
    from importlib.resources import files

    register_module(
        "pkg_resources", resource_filename=lambda package, name: str(files(package) / name)
    )


class WorkaroundFinder:
    """An import hook that finds no module itself."""

    @staticmethod
    def find_spec(name: str, *_args: Any) -> None:
        if name in ("detectron2", "fvcore"):
            restore_jit_script()
        if name == "detectron2":
            replace_compiled_extension()
        if name == "detectron2.evaluation":
            replace_fast_evaluation()
        if name == "detectron2.model_zoo":
            replace_pkg_resources()


sys.meta_path.insert(0, WorkaroundFinder)
