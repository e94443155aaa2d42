"""`auto` must drop a triton backend that is wrong or fails, and keep one that is right."""

import sys

import pytest
import torch
from detectron2.utils.events import EventStorage
from helpers import CUDA_MARKS
from models import ADAPTIVE_POOLING, CASCADE, flatten_gradients, make_examples, make_model

from accurate_rcnn import UserError, collate_examples
from accurate_rcnn.backends import Backend, BackendSelector, load_backend, selection
from accurate_rcnn.backends.sampler import Sampler
from accurate_rcnn.runtime import comparison
from accurate_rcnn.runtime.verification import verify_backend


class Correct(Backend):
    name = "triton"


class Crashing(Correct):
    def max_pool(self, x):
        raise RuntimeError("no kernel image is available")


class TransposingSampler(Sampler):
    def sample(self, y, x, *args):
        return super().sample(x, y, *args)


class WrongSamples(Correct):
    sampler_class = TransposingSampler


class DetachingSampler(Sampler):
    def sample(self, y, x, *args):
        return super().sample(y.detach(), x.detach(), *args)


class WrongCoordinateGradient(Correct):
    sampler_class = DetachingSampler


class WrongNms(Correct):
    def select_by_nms(self, boxes, scores, threshold, power, limit):
        return super().select_by_nms(boxes, scores, 1.0, power, limit)


class WrongMatches(Correct):
    def assign_objects(self, *args):
        return super().assign_objects(*args) * 0


def use_as_fastest(monkeypatch, backend):
    """Have "auto" choose `backend` on a CPU, as it chooses Triton on a GPU."""
    monkeypatch.setattr(
        selection,
        "load_backend",
        lambda x: backend if x in ("cpu", "winograd") else load_backend(x),
    )


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize(
    "backend_class",
    [Correct, Crashing, WrongSamples, WrongCoordinateGradient, WrongNms, WrongMatches],
)
def test_training_gives_the_torch_backends_results(monkeypatch, caplog, backend_class, has_hook):
    use_as_fastest(monkeypatch, backend_class())
    examples, results = make_examples((3, 2)), []
    for name in ("auto", "torch"):
        model = make_model({"MODEL.BACKEND": name, "MODEL.RESNETS.NORM": "BN"})
        if has_hook:
            model.roi_heads.register_forward_hook(lambda *_: None)
        with EventStorage():
            losses = model(examples)
        state = model.state_dict(), torch.get_rng_state()
        results.append((losses, flatten_gradients(model, losses), state))
        if name == "auto":
            assert model.backend.name == ("triton" if backend_class is Correct else "torch")
    torch.testing.assert_close(*results)
    assert ("MODEL.BACKEND torch" in caplog.text) == (backend_class is not Correct)


@pytest.mark.parametrize("backend_class", [Correct, Crashing, WrongSamples, WrongNms])
def test_inference_is_verified_even_without_a_detection(monkeypatch, backend_class):
    use_as_fastest(monkeypatch, backend_class())
    model = make_model({"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 1.0}).eval()
    assert not model.detect(collate_examples(make_examples())).is_valid.any()
    assert model.backend.name == ("triton" if backend_class is Correct else "torch")


class OtherRounding(Correct):
    def convolve(self, x, weight, bias, residual, shape, relu):
        inputs = (None if value is None else value.float() for value in (x, weight, bias, residual))
        with torch.autocast("cpu", enabled=False):
            return super().convolve(*inputs, shape, relu).bfloat16()


@pytest.mark.parametrize("backend_class", [OtherRounding, WrongCoordinateGradient])
def test_rounding_beyond_the_tolerance_is_compared_with_fp32(monkeypatch, backend_class):
    monkeypatch.setattr(comparison, "_TENSOR_TOLERANCE", 1e-4)
    use_as_fastest(monkeypatch, backend_class())
    model = make_model({"MODEL.PRECISION": "bf16", "MODEL.MASK_ON": False})
    model.compute_losses(collate_examples(make_examples((3, 2))))
    assert model.backend.name == ("triton" if backend_class is OtherRounding else "torch")
    assert model.precision == "bf16"


def test_a_fault_in_the_input_keeps_the_backend(monkeypatch):
    use_as_fastest(monkeypatch, Correct())
    model, examples = make_model(), [{"image": x["image"]} for x in make_examples()]
    with pytest.raises(UserError, match="ground truth"):
        model.compute_losses(collate_examples(examples))
    assert model.backend.name == "triton"


def test_without_triton_only_auto_falls_back(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "accurate_rcnn.backends.triton", None)
    monkeypatch.setattr(selection, "load_backend", load_backend.__wrapped__)
    assert BackendSelector("auto").select(torch.device("cuda")).name == "torch"
    assert "MODEL.BACKEND torch" in caplog.text
    with pytest.raises(UserError, match="unavailable"):
        BackendSelector("triton").select(torch.device("cuda"))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=CUDA_MARKS)])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("variant", [{}, CASCADE | ADAPTIVE_POOLING])
def test_the_real_triton_backend_passes(device, precision, variant):
    model = make_model({"MODEL.DEVICE": device, "MODEL.PRECISION": precision} | variant)
    batch = collate_examples(make_examples((3, 2))).to(device)
    for training in (True, False):
        errors = verify_backend(model.train(training), load_backend("triton"), batch, training)
        assert max(errors.values()) < (0.05 if precision == "fp32" else 1), errors
