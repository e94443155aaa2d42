import json
import os
import signal
import time

import pytest
import torch
from detectron2.engine import DefaultTrainer, hooks
from forking import run_forked_python, start_forked_python
from helpers import (
    CLASSES,
    TINY,
    assert_same_weights,
    build_tiny_config,
    load_json,
    load_model_weights,
    run_cli,
    run_failing_cli,
    write_coco,
)
from samples import write

from accurate_rcnn import Trainer, UserError
from accurate_rcnn.engine.optimizer import build_optimizer

STEPS = 12


def build_command(data, output, *overrides):
    schedule = ["SOLVER.MAX_ITER", STEPS, "SOLVER.CHECKPOINT_PERIOD", 3, "TEST.EVAL_PERIOD", 4]
    return ["train", "--data", data, "--output", output, "--config", TINY, *schedule, *overrides]


def test_a_run_learns_and_leaves_its_files(trained):
    files = {path.name for path in trained.iterdir()}
    assert files >= {
        "config.yaml",
        "metrics.json",
        "log.txt",
        "last_checkpoint",
        "model_final.pth",
        "model_best.pth",
        "evaluation.json",
        "report.html",
    }
    assert any(name.startswith("events.out.tfevents") for name in files)
    scores = load_json(trained / "evaluation.json")
    assert scores["bbox"]["AP50"] > 70 and scores["segm"]["AP50"] > 70
    checkpoint = torch.load(trained / "model_best.pth", weights_only=True)
    assert (checkpoint["class_names"], checkpoint["threshold"]) == (
        CLASSES,
        scores["operating_point"]["threshold"],
    )
    rows = [
        row
        for row in map(json.loads, (trained / "metrics.json").read_text().splitlines())
        if "bbox/AP" in row
    ]
    assert rows[-1]["validation_loss"] < rows[0]["validation_loss"]
    assert torch.load(trained / "model_best.pth")["score"] == max(row["bbox/AP"] for row in rows)


def test_a_finished_run_is_never_overwritten(trained, data, capsys):
    before = (trained / "model_final.pth").stat().st_mtime_ns
    assert "finished run" in run_failing_cli(capsys, "train", "--data", data, "--output", trained)
    run_cli("train", "--output", trained, "--resume")
    assert "finished already" in capsys.readouterr().out
    assert (trained / "model_final.pth").stat().st_mtime_ns == before


@pytest.fixture(scope="module")
def uninterrupted_run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted_run")
    run_cli(*build_command(data, directory))
    return directory


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_stopped_run_resumes_exactly(data, uninterrupted_run, tmp_path, capsys, number):
    words = build_command(data, tmp_path, "DATALOADER.NUM_WORKERS", 1)
    process, deadline = start_forked_python("-m", "accurate_rcnn", *words), time.monotonic() + 100
    while not (tmp_path / "model_best.pth").exists():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    os.killpg(process.pid, number)  # as a terminal or a cluster does: the workers get it too
    output = process.communicate(timeout=60)[0]
    assert not (tmp_path / "model_final.pth").exists()
    if number != signal.SIGKILL:
        assert (
            process.returncode == 128 + number
            and "Stopped and saved" in output
            and "Traceback" not in output
        )
    assert "--resume" in run_failing_cli(capsys, *words)
    run_cli(*words, "--resume")
    for name in ("model_final.pth", "model_best.pth"):
        assert_same_weights(tmp_path / name, uninterrupted_run / name)
    assert (
        torch.load(tmp_path / "model_final.pth")["trainer"]["best"]
        == torch.load(uninterrupted_run / "model_final.pth")["trainer"]["best"]
    )


def test_a_longer_schedule_keeps_the_earlier_final_model(small_data, tmp_path):
    run_cli(*build_command(small_data, tmp_path, "SOLVER.MAX_ITER", 2))
    first = (tmp_path / "model_final.pth").read_bytes()
    run_cli(*build_command(small_data, tmp_path, "SOLVER.MAX_ITER", 4), "--resume")
    assert (tmp_path / "model_final_2_steps.pth").read_bytes() == first
    assert torch.load(tmp_path / "model_final.pth")["trainer"]["iteration"] == 3


def test_early_stopping(small_data, tmp_path, capsys):
    frozen = [
        "SOLVER.BASE_LR",
        1e-30,
        "MODEL.RESNETS.NORM",
        "GN",
        "MODEL.RESNETS.WIDTH_PER_GROUP",
        32,
        "MODEL.RESNETS.RES2_OUT_CHANNELS",
        64,
        "MODEL.RESNETS.STEM_OUT_CHANNELS",
        64,
        "MODEL.RESNETS.DEPTH",
        18,
    ]
    run_cli(
        *build_command(
            small_data, tmp_path, *frozen, "TEST.EVAL_PERIOD", 1, "SOLVER.EARLY_STOP_PATIENCE", 2
        )
    )
    assert "Stopping early" in capsys.readouterr().out
    assert torch.load(tmp_path / "model_final.pth")["trainer"]["iteration"] == 2
    assert (tmp_path / "report.html").exists()


def test_divergence_names_the_images_and_the_remedy(data, tmp_path, capsys):
    message = run_failing_cli(
        capsys, *build_command(data, tmp_path, "SOLVER.OPTIMIZER", "SGD", "SOLVER.BASE_LR", 1e20)
    )
    assert f"{data}/train/" in message and "SOLVER.BASE_LR" in message


@pytest.mark.parametrize("checkpoint_period", [2, 4, 100])
def test_a_nan_that_is_read_late_reaches_no_checkpoint(data, tmp_path, checkpoint_period):
    settings = ["SOLVER.MAX_ITER", 30, "SOLVER.CHECKPOINT_PERIOD", checkpoint_period]
    trainer = build_trainer(data, tmp_path, *settings, "SOLVER.KEEP_CHECKPOINTS", 0)

    def corrupt_weights(trainer):
        if trainer.iter == 4:
            trainer.model.backbone.fpn_output2.bias.data[0] = torch.nan

    trainer.register_hooks([hooks.CallbackHook(after_step=corrupt_weights)])
    with pytest.raises(UserError, match="diverged at step 6: "):
        trainer.train()
    paths = list(tmp_path.glob("*.pth"))
    assert trainer.iter < 10 and len(paths) == 4 // checkpoint_period
    assert all(
        value.isfinite().all() for path in paths for value in load_model_weights(path).values()
    )


def test_fp16_sgd_survives_a_skipped_first_step():
    cfg = build_tiny_config(
        "MODEL.PRECISION", "fp16", "SOLVER.OPTIMIZER", "SGD", "SOLVER.BASE_LR", 1
    )
    model, scaler = torch.nn.Linear(64, 1, bias=False), torch.amp.GradScaler("cpu", init_scale=2)
    optimizer, expected = build_optimizer(cfg, model), model.weight.detach() * 0.95 - 1
    for value in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(model(torch.full((64,), value)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(model.weight.detach(), expected)


def build_trainer(data, directory, *overrides, trainer_class=Trainer):
    return trainer_class(
        build_tiny_config(
            "DATASETS.TRAIN",
            f"{data}:train",
            "OUTPUT_DIR",
            directory,
            "SOLVER.MAX_ITER",
            1,
            *overrides,
        )
    )


class MeanModel(torch.nn.Linear):
    def forward(self, batch):
        colours = torch.stack([example["image"].float().mean((1, 2)) for example in batch])
        return {"loss_mean": super().forward(colours / 255).square().mean()}


class MeanTrainer(Trainer):
    @classmethod
    def build_model(cls, cfg):
        return MeanModel(3, 1)


def test_accumulation_gives_the_whole_batchs_step(data, tmp_path):
    for parts in (1, 4):
        options = [
            "SOLVER.IMS_PER_BATCH",
            8,
            "SOLVER.ACCUMULATE_STEPS",
            parts,
            "SOLVER.OPTIMIZER",
            "SGD",
            "SOLVER.BASE_LR",
            1,
        ]
        trainer = build_trainer(data, tmp_path / str(parts), *options, trainer_class=MeanTrainer)
        start = trainer.model.bias.clone()
        trainer.train()
        assert (trainer.model.bias - start).abs() > 0.01
    torch.testing.assert_close(
        *(load_model_weights(tmp_path / name / "model_final.pth") for name in "14")
    )
    with pytest.raises(UserError, match="multiple of"):
        build_trainer(data, tmp_path, "SOLVER.ACCUMULATE_STEPS", 3)


def test_trainer_as_a_default_trainer_with_rates_by_part(data, tmp_path):
    trainer, iterations = (
        build_trainer(
            data,
            tmp_path,
            "SOLVER.BACKBONE_LR_FACTOR",
            0.5,
            "SOLVER.CLIP_GRADIENTS.ENABLED",
            True,
            "SEED",
            -1,
        ),
        [],
    )
    assert isinstance(trainer, DefaultTrainer) and trainer.cfg.MODEL.ROI_HEADS.NUM_CLASSES == 2
    rates = {
        p: group["initial_lr"] / 0.004
        for group in trainer.optimizer.param_groups
        for p in group["params"]
    }
    expected = {
        "backbone.bottom_up.stem.conv1.weight": 0.5,
        "backbone.fpn_deform2.weight": 0.1,
        "roi_heads.box_pooler.frm.offset.bias": 0.1,
        "backbone.fpn_output2.weight": 1,
    }
    assert {name: rates[trainer.model.get_parameter(name)] for name in expected} == pytest.approx(
        expected
    )
    trainer.register_hooks([hooks.CallbackHook(after_step=lambda t: iterations.append(t.iter))])
    trainer.resume_or_load(resume=False)
    trainer.train()
    assert iterations == [0]


def test_a_set_without_labels_gets_a_submission_file(trained, tmp_path):
    content = write_coco(tmp_path / "test-dev", 2)
    del content["annotations"]
    content["categories"] = [{"id": 50, "name": "green"}, {"id": 60, "name": "red"}]
    write(tmp_path / "test-dev/labels.json", content)
    run_forked_python(
        "train_net.py",
        "--config-file",
        trained / "config.yaml",
        "--eval-only",
        "MODEL.WEIGHTS",
        trained / "model_final.pth",
        "DATASETS.TEST",
        f"('{tmp_path}:test',)",
        "OUTPUT_DIR",
        tmp_path / "out",
    )
    results = load_json(tmp_path / "out/inference/coco_instances_results.json")
    assert {result["category_id"] for result in results} == {50, 60} and {
        result["image_id"] for result in results
    } == {0, 1}
