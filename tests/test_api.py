import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from forking import run_forked_python
from helpers import TINY, assert_same_weights, load_json, train_two_steps

import accurate_rcnn
from accurate_rcnn import Trainer, UserError


def test_train_equals_the_command_also_in_concurrent_threads(data, trained, tmp_path):
    settings = {"MODEL.WEIGHTS": trained, "SOLVER.BASE_LR": 1e-5}
    train_two_steps(data, tmp_path / "command", *(x for pair in settings.items() for x in pair))

    def train(name):
        with torch.no_grad():
            overrides = settings | {"SOLVER.MAX_ITER": 2}
            return accurate_rcnn.train(str(data), tmp_path / name, config=TINY, overrides=overrides)

    with ThreadPoolExecutor(2) as executor:
        runs = list(executor.map(train, "ab"))
    for run in runs:
        assert_same_weights(run.directory / "model_final.pth", tmp_path / "command/model_final.pth")
    assert run.scores == load_json(tmp_path / "command/evaluation.json")
    assert run.report_path.is_file() and len(run.load_detector()(data / "val/0.png")) > 0
    report = accurate_rcnn.evaluate(run.directory, data, run.directory)
    assert report.report_path == run.directory / "evaluation/report.html"
    assert report.scores["bbox"] == run.scores["bbox"]


def test_two_ranks_keep_to_a_time_budget_in_a_script_without_a_guard(data, tmp_path):
    (tmp_path / "script.py").write_text(
        "import accurate_rcnn\n"
        "print('The script runs.')\n"
        f"run = accurate_rcnn.train({str(data)!r}, {str(tmp_path / 'run')!r}, config={TINY!r},\n"
        "    num_gpus=2, minutes=0.001, overrides=['SOLVER.EMA_DECAY', 0.9])\n"
        "print(run.scores['images'], 'images in', __file__)\n"
    )
    output = run_forked_python(tmp_path / "script.py")
    assert output.count("The script runs.") == 1 and f"8 images in {tmp_path}/script.py" in output


def test_an_interrupt_saves_and_raises_keyboard_interrupt(data, tmp_path, monkeypatch):
    run_step = Trainer.run_step

    def run_interrupted_step(trainer):
        run_step(trainer)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "run_step", run_interrupted_step)
    with pytest.raises(KeyboardInterrupt):
        accurate_rcnn.train(data, tmp_path, config=TINY)
    assert (tmp_path / "model_0000000.pth").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs is 0"),
        ({"minutes": -1}, "MAX_MINUTES"),
        ({"tile": 1.5}, "TILE_SIZE"),
        ({"overrides": "SEED 1"}, "a list"),
        ({"resume": True}, "nothing to resume"),
    ],
)
def test_invalid_arguments(data, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        accurate_rcnn.train(data, tmp_path, config=TINY, **options)
