"""The clock is fake: only steps and validations take time."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TINY, build_tiny_config, write_coco

import accurate_rcnn
from accurate_rcnn import Trainer
from accurate_rcnn.checkpoint import read_checkpoint
from accurate_rcnn.data.catalog import load_splits
from accurate_rcnn.engine.training import time_budget


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time_budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(time_budget, "COMPARISON_SECONDS", 0)
    return clock


def simulate_run(clock, data, step_seconds, validation_seconds, *overrides):
    """Return each step's position in the schedule, and the number of validations."""
    solver = "SOLVER.MAX_MINUTES", 10, "SOLVER.MAX_ITER", 100_000, "SOLVER.WARMUP_ITERS", 100
    cfg = build_tiny_config(
        "DATASETS.TRAIN", (), "DATASETS.TEST", f"{data}:val", *solver, *overrides
    )
    budget, positions, validation_count = time_budget.TimeBudget(cfg, load_splits(cfg).test), [], 0
    clock.now += 20  # reading the data and building the model
    while budget.remaining_step_count:
        positions.append(budget.position)
        clock.now += step_seconds(len(positions))
        budget.end_step(len(positions))
        if budget.is_validation_due or not budget.remaining_step_count:
            with budget.time_validation():
                clock.now += validation_seconds(validation_count)
            validation_count += 1
        budget.start_step()
    clock.now += validation_seconds(1) * (validation_count > 1)  # the best model is scored again
    return np.array(positions), validation_count


@pytest.mark.parametrize(
    ("step_seconds", "validation_seconds"),
    [
        (lambda _: 0.5, lambda _: 5),
        (lambda step: 1.5 if step < 100 else 0.5, lambda index: 8 if index else 24),
        (lambda step: 1.5 if step < 100 else 0.5, lambda index: 30 if index else 90),
        (lambda step: 0.5 if step < 500 else 1.5, lambda _: 5),
        (lambda step: 60 if step == 1 else 0.1, lambda _: 5),
        (lambda _: 0.5, lambda _: 100),
    ],
    ids=["constant", "cached", "cached and long", "slowing", "compiled", "long validation"],
)
def test_the_schedule_completes_in_time(clock, data, step_seconds, validation_seconds):
    positions, validation_count = simulate_run(clock, data, step_seconds, validation_seconds)
    assert 550 < clock.now <= 600 and 2 <= validation_count <= 6
    increments = np.diff(positions)
    assert increments.min() > 0 and increments.max() < 1000 and positions[-1] > 99_000
    assert 30 < (positions < 100).sum() <= 100


def test_a_single_long_validation_is_estimated_from_the_steps(clock, data):
    overrides = "SOLVER.MAX_MINUTES", 2.5, "SOLVER.IMS_PER_BATCH", 1
    positions, validation_count = simulate_run(clock, data, lambda _: 10, lambda _: 60, *overrides)
    assert 130 < clock.now <= 150 and validation_count == 1 and len(positions) > 4


def test_with_enough_time_the_schedule_is_the_configs(clock, data):
    overrides = "SOLVER.MAX_ITER", 300, "TEST.EVAL_PERIOD", 100
    positions, validation_count = simulate_run(clock, data, lambda _: 0.5, lambda _: 5, *overrides)
    assert (positions.tolist(), validation_count) == (list(range(300)), 3)


def test_a_run_keeps_its_budget_over_a_resume_and_can_be_extended(
    clock, data, tmp_path, tmp_path_factory, monkeypatch, capsys
):
    run_step, rates = Trainer.run_step, []

    def run_timed_step(trainer):
        rates.append(trainer.optimizer.param_groups[0]["lr"] / trainer.cfg.SOLVER.BASE_LR)
        run_step(trainer)
        clock.now += 20
        if len(rates) == 8:
            trainer.interrupts.handle(15, None)

    def train(**options):
        return accurate_rcnn.train(data, tmp_path, config=TINY, start_time=clock.now, **options)

    monkeypatch.setattr(Trainer, "run_step", run_timed_step)
    write_coco(validation_directory := tmp_path_factory.mktemp("two_images"), 2, seed=3)
    with pytest.raises(SystemExit):
        train(minutes=6, val=validation_directory)
    clock.now += 1000
    run = train(resume=True)
    step_count, peak = len(rates), int(np.argmax(rates))
    assert 300 < 20 * step_count <= 360 and run.report_path.exists()
    assert rates[peak] > 0.99 and (np.diff(rates[peak:]) <= 0).all() and rates[-1] < 0.06
    assert read_checkpoint(tmp_path / "model_final.pth").trainer["iteration"] == step_count - 1
    train(resume=True)
    assert "finished already" in capsys.readouterr().out and len(rates) == step_count
    train(resume=True, minutes=9)
    assert 480 < 20 * len(rates) <= 540 and rates[step_count] > 0.2 > 0.06 > rates[-1]
    assert (tmp_path / f"model_final_{step_count}_steps.pth").exists()
