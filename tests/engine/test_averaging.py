import pytest
import torch
from detectron2.engine import hooks
from helpers import assert_same_weights, build_tiny_config, load_model_weights

from accurate_rcnn import Trainer


def build_trainer(data, directory, *overrides):
    names = "DATASETS.TRAIN", f"{data}:train", "OUTPUT_DIR", directory
    solver = "SOLVER.MAX_ITER", 6, "SOLVER.WARMUP_ITERS", 0, "SOLVER.EMA_DECAY", 0.3
    trainer = Trainer(build_tiny_config(*names, *solver, "MODEL.BACKBONE.FREEZE_AT", 1, *overrides))
    trainer.resume_or_load()
    return trainer


def copy_weights(model):
    return {name: x.clone() for name, x in model.state_dict().items() if x.is_floating_point()}


def test_the_average_is_validated_saved_and_resumed(small_data, tmp_path, monkeypatch):
    trainer, history = build_trainer(small_data, tmp_path / "plain", "SOLVER.EMA_DECAY", 0), []
    record = hooks.CallbackHook(after_step=lambda x: history.append(copy_weights(x.model)))
    trainer.register_hooks([record])
    trainer.train()
    expected = history[0]
    for step, weights in enumerate(history[1:], 2):
        decay = min(0.3, step / (step + 9))
        expected = {name: decay * x + (1 - decay) * weights[name] for name, x in expected.items()}

    evaluate, validated = Trainer.evaluate, []

    def record_evaluation(_, cfg, model):
        validated.append(copy_weights(model))
        return evaluate(cfg, model)

    monkeypatch.setattr(Trainer, "evaluate", record_evaluation)
    trainer = build_trainer(
        small_data, tmp_path / "whole", "DATASETS.TEST", f"{small_data}:val", "TEST.EVAL_PERIOD", 3
    )
    trainer.train()
    final = torch.load(tmp_path / "whole/model_final.pth")
    for weights in (final["model"], validated[-1], trainer.model.state_dict()):
        torch.testing.assert_close({name: weights[name] for name in expected}, expected)
    best = load_model_weights(tmp_path / "whole/model_best.pth")
    assert all(best[name].equal(x) for name, x in validated[trainer.best.step // 3 - 1].items())
    raw_weights = final["trainer"]["raw_weights"]
    assert all(history[-1][name].equal(value) for name, value in raw_weights.items())
    assert any("running_var" in x for x in raw_weights) and not any(
        "stem" in x for x in raw_weights
    )

    stopped = build_trainer(small_data, tmp_path / "resumed")
    interrupt = hooks.CallbackHook(
        after_step=lambda x: x.iter == 2 and x.interrupts.handle(15, None)
    )
    stopped.register_hooks([interrupt])
    with pytest.raises(SystemExit):
        stopped.train()
    build_trainer(small_data, tmp_path / "resumed").train()
    assert_same_weights(tmp_path / "resumed/model_final.pth", tmp_path / "whole/model_final.pth")
