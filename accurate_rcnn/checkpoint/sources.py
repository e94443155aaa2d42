"""Resolution of `MODEL.WEIGHTS` to a local file."""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from detectron2.utils.file_io import PathManager
from iopath.common.file_io import get_cache_dir

from ..errors import UserError
from ..utils.log import suppress_telemetry_error

BEST_NAME, FINAL_NAME, POINTER_NAME = "model_best.pth", "model_final.pth", "last_checkpoint"
HUB_PREFIX = "hf://"
COCO_NAME, COCO_CONFIG = "coco", "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x"
_COCO_FILE = f"{COCO_CONFIG}/137849600/model_final_f10217.pkl"
_HUB_NAME = re.compile(r"([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.+))?")
_DEFAULT_HUB_FILE = "model.safetensors"


def is_coco_model(source: str | os.PathLike) -> bool:
    """Return whether `source` names the zoo's Mask R-CNN.

    Only the string "coco" does, and a checkpoint or a run directory of that name takes precedence.
    Any other directory, such as the data set, does not.
    """
    path = Path(COCO_NAME)
    return source == COCO_NAME and not (
        path.is_file() or (path / POINTER_NAME).is_file() or _find_run_model(path)
    )


def list_periodic_checkpoints(directory: Path) -> list[Path]:
    """Return the `model_NNNNNNN.pth` files in a run's `directory`, oldest first."""
    paths = directory.glob("model_*.pth")
    return sorted(path for path in paths if re.fullmatch(r"model_\d{7}", path.stem))


def _find_run_model(directory: Path) -> Path | None:
    """Return the best model of a run, or else the last checkpoint that exists."""
    pointer = directory / POINTER_NAME
    last_names = [pointer.read_text().strip()] if pointer.is_file() else []
    paths = [directory / name for name in (BEST_NAME, *last_names, FINAL_NAME)]
    return next(filter(Path.is_file, [*paths, *list_periodic_checkpoints(directory)[::-1]]), None)


def resolve_weights_path(source: str | os.PathLike) -> Path:
    """Return the local file for `source`, after downloading it if necessary.

    Args:
        source: a file; a run directory, for its best model or else its last checkpoint; `coco`;
            `hf://OWNER/MODEL[@REVISION][/FILE]`; `detectron2://...`; or a URL.
    """
    if is_coco_model(source):
        return _download_url(f"detectron2://{_COCO_FILE}", Path("detectron2", _COCO_FILE))
    name = os.fspath(source)
    if name.startswith(HUB_PREFIX):
        return _download_from_hub(name)
    if "://" in name:
        return _download_url(name)
    path = Path(name).expanduser()
    if path.is_dir():
        path = _find_run_model(path) or path / FINAL_NAME
    if not path.is_file():
        raise UserError(f"There is no checkpoint {path}.")
    return path


def _download_from_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    if not (match := _HUB_NAME.fullmatch(name.removeprefix(HUB_PREFIX).rstrip("/"))):
        raise UserError(f"{name} is not of the form hf://OWNER/MODEL[@REVISION][/FILE].")
    repository, revision, file_name = match[1], match[2], match[3] or _DEFAULT_HUB_FILE
    download = partial(hf_hub_download, repository, file_name, revision=revision)
    # The cache comes first: it needs no network, and a resumed job gets the same weights.
    with suppress(OSError, ValueError):
        return Path(download(local_files_only=True))
    try:
        return Path(download())
    except Exception as error:  # the hub's client and its HTTP library share no base class
        url = f"https://huggingface.co/{repository}/resolve/{revision or 'main'}/{file_name}"
        raise _build_download_error(name, url, error) from None


def _download_url(name: str, cache_name: Path | None = None) -> Path:
    """`cache_name` is the file's path in iopath's cache, for the error message."""
    suppress_telemetry_error()
    try:
        return Path(PathManager.get_local_path(name))
    except (OSError, ValueError) as error:
        url = name.replace("detectron2://", "https://dl.fbaipublicfiles.com/detectron2/")
        cache_path = cache_name and get_cache_dir() / cache_name
        raise _build_download_error(name, url, error, cache_path) from None


def _build_download_error(
    name: str, url: str, error: BaseException, cache_path: Path | None = None
) -> UserError:
    statuses = [
        getattr(getattr(cause, "response", None), "status_code", getattr(cause, "code", None))
        for cause in (error, error.__cause__)
    ]
    # The hub answers 401 for a repository that does not exist, as for a private one.
    if 404 in statuses or type(error).__name__ == "RepositoryNotFoundError":
        return UserError(
            f"The name {name} is wrong: {url} does not exist (404), or is private. Check the "
            "spelling of each part."
        )
    reason = (str(error.__cause__ or error).splitlines() or [type(error).__name__])[0][:120]
    file_name = url.rpartition("/")[2]
    remedy = f"save it in any directory here, and add: MODEL.WEIGHTS DIRECTORY/{file_name}"
    if cache_path:
        remedy = f"and save it here as {cache_path}"
    return UserError(f"Cannot download {url} ({reason}). Fetch it on another machine, {remedy}")
