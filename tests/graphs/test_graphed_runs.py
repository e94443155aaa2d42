"""The trainer, `evaluate` and `Detector` on graphs, against the torch backend."""

import numpy as np
import pytest
import torch
from detectron2.utils.events import EventStorage
from helpers import (
    CLASSES,
    CUDA_MARKS,
    compute_relative_error,
    load_json,
    load_model_weights,
    run_cli,
)
from models import make_config, make_model
from PIL import Image
from recorder import HOST_OPERATORS, OperatorRecorder

from accurate_rcnn import Detector, Trainer
from accurate_rcnn.checkpoint import write_checkpoint
from accurate_rcnn.inference.predictor import Predictor
from accurate_rcnn.runtime.graphs import runner


@pytest.fixture
def weights(tmp_path):
    settings = {"MODEL.ROI_HEADS.NUM_CLASSES": 2, "MODEL.ROI_HEADS.CLASS_NAMES": CLASSES}
    write_checkpoint(tmp_path / "start.pth", make_model(settings), make_config(settings))
    return tmp_path / "start.pth"


@pytest.fixture
def replays(monkeypatch):
    """For each replay, whether it was a training step's."""
    calls, replay_bucket = [], runner.GraphRunner._replay_bucket

    def record_replay(self, *args):
        outputs = replay_bucket(self, *args)
        calls.append(self.training)
        return outputs

    monkeypatch.setattr(runner.GraphRunner, "_replay_bucket", record_replay)
    return calls


def make_trainer(data, weights, output, settings, resume=False):
    defaults = {
        "DATASETS.TRAIN": f"{data}:train",
        "MODEL.ROI_HEADS.NUM_CLASSES": len(CLASSES),
        "MODEL.WEIGHTS": weights,
        "OUTPUT_DIR": output,
        "SOLVER.OPTIMIZER": "SGD",
        "SOLVER.BASE_LR": 1e-4,
        "SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR",
        "SOLVER.WARMUP_ITERS": 0,
    }
    trainer = Trainer(make_config(defaults | settings))
    trainer.resume_or_load(resume)
    return trainer


def flatten_weights(path):
    return torch.cat([value.flatten() for value in load_model_weights(path).values()])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resumed_run_with_accumulation_and_validation_equals_an_eager_one(
    device, data, weights, tmp_path, replays, precision
):
    if (device, precision) == ("cpu", "fp16"):
        pytest.skip("fp16 convolutions are too slow on a CPU")
    settings = {
        "MODEL.DEVICE": device,
        "MODEL.PRECISION": precision,
        "DATASETS.TEST": f"{data}:val",
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.ACCUMULATE_STEPS": 2,
        "SOLVER.MAX_ITER": 4 if precision == "fp32" else 16,  # the scaler skips the first steps
        "TEST.EVAL_PERIOD": 3,
        "DATALOADER.NUM_WORKERS": 1,
    }
    make_trainer(data, weights, tmp_path / "eager", settings | {"MODEL.BACKEND": "torch"}).train()
    assert not replays
    make_trainer(data, weights, tmp_path / "graph", settings | {"SOLVER.MAX_ITER": 2}).train()
    trainer = make_trainer(data, weights, tmp_path / "graph", settings, resume=True)
    trainer.train()
    assert replays.count(True) == 2 * settings["SOLVER.MAX_ITER"] and replays.count(False)
    assert not trainer.model.backend_selector.has_failed
    changes = (
        flatten_weights(tmp_path / name / "model_final.pth") - flatten_weights(weights)
        for name in ("graph", "eager")
    )
    assert compute_relative_error(*changes) < (0.01 if precision == "fp32" else 0.2)


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_a_step_reads_no_value(data, weights, tmp_path, optimizer):
    settings = {"MODEL.BACKEND": "torch", "SOLVER.OPTIMIZER": optimizer}
    trainer = make_trainer(data, weights, tmp_path, settings)
    with EventStorage() as storage:
        trainer.run_step()
        trainer._trainer._batches = iter([next(trainer._trainer._batches)] * 2)
        with OperatorRecorder() as recorder:
            trainer.run_step()
            trainer.run_step()
    assert len(recorder.calls) > 1000 and not {name for name, _ in recorder.calls} & HOST_OPERATORS
    assert len(storage.history("total_loss").values()) == 1


@pytest.mark.parametrize("gpu", [pytest.param("cuda", marks=CUDA_MARKS)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_never_synchronises_with_the_gpu(gpu, data, weights, tmp_path, precision):
    settings = {"MODEL.DEVICE": gpu, "MODEL.PRECISION": precision, "INPUT.MIN_SIZE_TRAIN": (64,)}
    trainer = make_trainer(data, weights, tmp_path, settings)
    with EventStorage():
        trainer.run_step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(3):
                trainer.run_step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert trainer._trainer.graphed_losses.graphs and trainer.model.backend.name == "triton"


def test_ddp_receives_a_graphs_gradients(device, data, weights, tmp_path, replays):
    torch.distributed.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=torch.distributed.HashStore(),
        rank=0,
        world_size=1,
    )
    settings = {"MODEL.DEVICE": device, "SOLVER.MAX_ITER": 3, "SOLVER.ACCUMULATE_STEPS": 2}
    reduced = []

    def record_bucket(_state, bucket):
        reduced.append(bucket.buffer().norm())
        future = torch.distributed.all_reduce(bucket.buffer(), async_op=True).get_future()
        return future.then(lambda result: result.value()[0])

    try:
        trainer = make_trainer(data, weights, tmp_path / "ddp", settings)
        trainer.model = torch.nn.parallel.DistributedDataParallel(
            trainer.model, broadcast_buffers=False, gradient_as_bucket_view=True
        )
        trainer.model.register_comm_hook(None, record_bucket)
        trainer.train()
    finally:
        torch.distributed.destroy_process_group()
    assert replays == [True] * 6 and len(reduced) >= 3 and all(norm > 0 for norm in reduced)
    make_trainer(data, weights, tmp_path / "alone", settings | {"MODEL.BACKEND": "torch"}).train()
    changes = (
        flatten_weights(tmp_path / name / "model_final.pth") - flatten_weights(weights)
        for name in ("ddp", "alone")
    )
    assert compute_relative_error(*changes) < 0.01


@pytest.mark.parametrize(
    ("image_format", "norm", "replay_count"), [("RGB", "", 4), ("BGR", "", 4), ("RGB", "GN", 6)]
)
def test_a_detector_batches_any_sizes_without_changing_a_result(
    device, weights, monkeypatch, replays, image_format, norm, replay_count
):
    if norm:
        settings = {"MODEL.FPN.NORM": norm, "MODEL.FPN.OUT_CHANNELS": 32}
        settings["MODEL.ROI_HEADS.CLASS_NAMES"] = ["a", "b", "c"]
        write_checkpoint(weights, make_model(settings), make_config(settings))
    monkeypatch.setattr(Predictor, "batch_size", 4)
    random = np.random.default_rng(0)
    # With a short side of 64 nothing is resized, so the results must be equal.
    sizes = [(64, 96), (64, 150), (120, 64), (64, 64), (64, 100), (70, 64)]
    images = [random.integers(0, 256, (*size, 3), np.uint8) for size in sizes]
    actual, expected = (
        Detector.load(
            weights, device=device, overrides=["MODEL.BACKEND", name, "INPUT.FORMAT", image_format]
        )(images)
        for name in ("auto", "torch")
    )
    assert len(replays) == replay_count
    for first, second in zip(actual, expected, strict=True):
        assert len(second) > 5 and torch.equal(first.pred_classes, second.pred_classes)
        torch.testing.assert_close(first.scores, second.scores, atol=1e-4, rtol=0)
        torch.testing.assert_close(
            first.pred_boxes.tensor, second.pred_boxes.tensor, atol=0.02, rtol=0
        )
        assert (first.pred_masks != second.pred_masks).float().mean() < 1e-4


@pytest.mark.parametrize("size", [(40, 57), (300, 211), (2100, 2300)])
def test_resizing_on_the_device_is_pillows(device, weights, size):
    predictor = Detector.load(weights, device=device).predictor
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    new_size = predictor._get_resized_size(pixels)
    expected = np.array(Image.fromarray(pixels).resize(new_size[::-1], Image.Resampling.BILINEAR))
    actual = predictor._resize_on_device(pixels, new_size).permute(1, 2, 0).cpu().numpy()
    difference = np.abs(actual.astype(int) - expected)
    assert min(new_size) == 64 and difference.max() <= 1 and difference.mean() < 0.02


def test_evaluate_gives_the_eager_results(device, data, weights, tmp_path, replays):
    results = []
    for name in ("auto", "torch"):
        options = ["--data", data, "--output", tmp_path / name, "--device", device]
        run_cli("evaluate", weights, *options, "MODEL.BACKEND", name)
        results.append(load_json(tmp_path / name / "inference/coco_instances_results.json"))
    assert replays and len(results[0]) == len(results[1]) > 50
    for actual, expected in zip(*results):
        assert actual["image_id"] == expected["image_id"]
        assert actual["score"] == pytest.approx(expected["score"], abs=1e-3)
