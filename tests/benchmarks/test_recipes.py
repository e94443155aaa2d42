from helpers import TINY, load_json, run_cli, write_coco

from benchmarks import recipes


def test_the_table_has_each_runs_score_and_trains_once(tmp_path, monkeypatch, capsys):
    for seed, split in enumerate(("train", "val", "test")):
        write_coco(tmp_path / "shapes" / split, 3, seed)
    commands = []
    monkeypatch.setattr(recipes, "run_command", lambda *x: (commands.append(x[0]), run_cli(*x)))
    arguments = ["--data", tmp_path / "shapes", "--config", TINY, "--output", tmp_path / "out"]
    arguments = [*map(str, arguments), "--epochs", "1"]
    recipes.main(arguments)
    run = tmp_path / "out" / "shapes" / "tiny"
    assert not (run / "test").exists()
    recipes.main([*arguments, "--final"])
    assert commands == ["train", "evaluate"]
    scores = load_json(run / "test" / "evaluation.json")
    assert scores["data"].endswith("test")
    assert f"{scores['bbox']['AP']:.1f}" in capsys.readouterr().out.splitlines()[-1]
