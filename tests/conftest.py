import gc
import os
import shutil
from unittest.mock import patch

import pytest
import torch

# Both runtimes report to their makers by default.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# Before anything imports Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from helpers import BACKENDS, TINY, build_shared_directory, run_cli, write_coco
from stages import enable_calibration, enable_slow_stages, skip_slow_stages

from accurate_rcnn import plugins
from accurate_rcnn.backends import load_backend, use_backend

# cuDNN rounds fp32 convolutions to 10 bits by default, and the oracles are exact.
torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(items):
    # Each xdist worker starts with a contiguous part of `items`. With the modules that need
    # `trained` first, the last worker runs other tests while the first one trains the model.
    paths = {item.path for item in items if "trained" in item.fixturenames}
    items.sort(key=lambda item: item.path not in paths)
    # A full garbage collection would otherwise traverse every imported module.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def stub_slow_stages():
    with skip_slow_stages():
        yield


@pytest.fixture
def calibration():
    """Training ends with int8 calibration, which other tests skip."""
    with enable_calibration():
        yield


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def isolate_plugins(monkeypatch):
    """The ranks of a later test would try to import an earlier test's `--import` modules."""
    monkeypatch.setattr(plugins, "_modules", {})


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each backend in turn, active and with its device as torch's default."""
    name, device = request.param.split("-")
    if name == "triton":
        pytest.importorskip("triton")
    with torch.device(device), use_backend(load_backend(name)):
        yield load_backend(name)


@pytest.fixture(scope="session")
def tiny_encoder():
    """A random ViT in place of the audit's, which is a download."""
    import timm

    def create_model(name, pretrained, **options):
        torch.manual_seed(0)
        return timm.create_model(name, embed_dim=24, depth=1, **options)

    with patch("accurate_rcnn.review.appearance.create_timm_model", create_model):
        yield


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    def write_splits(directory):
        write_coco(directory / "train", 40, seed=1, empty=[3])
        write_coco(directory / "val", 8, seed=2, empty=[7])

    return build_shared_directory(tmp_path_factory, "data", write_splits)


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """For a run whose scores do not matter. Validating a random model is slow."""
    directory = tmp_path_factory.mktemp("small_data")
    write_coco(directory / "train", 10, seed=1, empty=[3])
    write_coco(directory / "val", 2, seed=2, empty=[1])
    return directory


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """The directory of a finished run, whose mask model has learned `data`."""

    def train(output):
        with enable_slow_stages():
            run_cli("train", "--data", data, "--output", output, "--config", TINY, "--epochs", 15)

    # Each worker has a copy, because some tests lock the directory or append to its log.
    directory = build_shared_directory(tmp_path_factory, "run", train)
    return shutil.copytree(directory, tmp_path_factory.mktemp("run"), dirs_exist_ok=True)
