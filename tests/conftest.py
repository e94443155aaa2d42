import os
from unittest.mock import patch

import pytest
import torch

# Both runtimes report to their makers by default.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# Before anything imports Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from helpers import BACKENDS, TINY, run_cli, write_coco

from accurate_rcnn.backends import load_backend, use_backend

# cuDNN rounds fp32 convolutions to 10 bits by default, and the oracles are exact.
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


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
    directory = tmp_path_factory.mktemp("data")
    write_coco(directory / "train", 40, seed=1, empty=[3])
    write_coco(directory / "val", 8, seed=2, empty=[7])
    return directory


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """The directory of a finished run, whose mask model has learned `data`."""
    directory = tmp_path_factory.mktemp("run")
    run_cli("train", "--data", data, "--output", directory, "--config", TINY, "--epochs", 15)
    return directory
