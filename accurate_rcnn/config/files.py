"""Finding and parsing YAML configs. No code in a file is run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import detectron2
import yaml
from detectron2.config import LazyConfig
from detectron2.utils.file_io import PathManager

from ..errors import UserError
from .defaults import flatten_config
from .sources import Origin, Source

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# A wheel has the configs inside the package, and a clone beside it.
_CONFIG_DIRECTORY = _PACKAGE_DIRECTORY / "configs"
if not _CONFIG_DIRECTORY.is_dir():
    _CONFIG_DIRECTORY = _PACKAGE_DIRECTORY.parent / "configs"
_STOCK_DIRECTORY = Path(detectron2.__file__).parent
_ZOO_DIRECTORIES = _STOCK_DIRECTORY / "model_zoo" / "configs", _STOCK_DIRECTORY.parent / "configs"
# No layer changes the values in these, since they define an experiment.
_EXACT_DIRECTORIES = "quick_schedules", "ablations"
_RETINANET_ANCHORS = "[[x,x*2**(1.0/3),x*2**(2.0/3)]forxin[32,64,128,256,512]]"


class _Loader(yaml.SafeLoader):
    def construct_expression(self, node: Any) -> list[list[float]]:
        """The zoo's RetinaNet config calls `eval` on one expression, whose value is known."""
        if ["".join(str(x).split()) for x in self.construct_sequence(node)] != [_RETINANET_ANCHORS]:
            raise ValueError("it has a Python expression, which is never evaluated")
        return [[2**power * 2 ** (step / 3) for step in range(3)] for power in range(5, 10)]


_Loader.add_constructor("tag:yaml.org,2002:python/object/apply:eval", _Loader.construct_expression)


def find_config(name: str | Path) -> Path:
    """Return the file `name`, or the config so named here or in the zoo. `.yaml` is optional."""
    if str(name).endswith(".py"):
        raise UserError(
            f"{name} is a LazyConfig, and this command takes YAML. Train it with Detectron2's "
            "tools/lazyconfig_train_net.py."
        )
    for root in (Path(), _CONFIG_DIRECTORY, *_ZOO_DIRECTORIES):
        for path in (root / name, root / f"{name}.yaml"):
            if path.is_file():
                return path
    paths = sorted(_CONFIG_DIRECTORY.glob("*/*.yaml"))
    matches = [path for path in paths if path.stem == Path(name).stem]
    if len(matches) == 1 and Path(name).parent == Path():
        return matches[0]
    names = ", ".join(path.relative_to(_CONFIG_DIRECTORY).as_posix() for path in paths)
    raise UserError(f"There is no config {name}. Give a file, or one of: {names}.")


def load_stock_lazy_config(name: str) -> Any:
    """`detectron2.model_zoo.get_config` for a `.py` file, also where Detectron2 is only a clone."""
    return LazyConfig.load(str(next(x / name for x in _ZOO_DIRECTORIES if (x / name).is_file())))


def read_config_files(path: Path) -> list[tuple[Source, dict[str, Any]]]:
    """Return the values by dotted key of `path`'s `_BASE_` files and then of `path`."""
    try:
        return list(_read_with_bases(path))
    except (yaml.YAMLError, OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from None


def _read_with_bases(path: Path) -> Iterator[tuple[Source, dict[str, Any]]]:
    if not isinstance(content := yaml.load(path.read_bytes(), _Loader), dict):
        raise ValueError(f"{path.name} has no keys")
    bases = content.pop("_BASE_", [])
    for base in [bases] if isinstance(bases, str) else bases:
        local_path = PathManager.get_local_path(base) if "://" in base else base
        yield from _read_with_bases(path.parent / Path(local_path).expanduser())
    path = path.resolve()
    is_recipe = path.is_relative_to(_CONFIG_DIRECTORY.resolve())
    if is_recipe and path.parent.name not in _EXACT_DIRECTORIES:
        yield Source(Origin.RECIPE, path.name), flatten_config(content)
    else:
        yield Source(Origin.USER, str(path)), flatten_config(content)
