"""Runs the `sh` and `python` blocks of the docs, with a tiny model instead of the default."""

import re
import runpy
import shlex
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
from helpers import ROOT, TINY, run_cli, write_coco

from accurate_rcnn.config import flatten_config, get_default_config, load_config, validate_config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def substitute_tiny_config(match):
    """Check the config that a command names, because the command then runs without it."""
    path = Path(match[0]) if Path(match[0]).exists() else ROOT / match[0]
    assert path.is_file(), f"The config {match[0]} does not exist."
    validate_config(load_config(str(path)))
    return TINY


def run_command(line, monkeypatch):
    line = re.sub(r"configs/\S+", substitute_tiny_config, line)
    program, *arguments = shlex.split(line, comments=True)
    is_training = arguments[0] == "train" or (
        program == "python" and "--eval-only" not in arguments
    )
    arguments += ["SOLVER.MAX_ITER", "2"] * is_training
    if program == "accurate-rcnn":
        run_cli(*arguments)
    else:
        assert (program, arguments[0]) == ("python", "train_net.py")
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(str(ROOT / "train_net.py"), run_name="__main__")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, trained, tiny_encoder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("accurate_rcnn.engine.recipe.get_default_config_name", lambda *_: TINY)
    for seed, split in enumerate(("train", "val", "test")):
        write_coco(tmp_path / "DATA" / split, 3, seed)
    shutil.copy(trained / "model_final.pth", "MODEL")
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(text, {})
        else:
            for line in text.replace("\\\n", "").splitlines():
                run_command(line, monkeypatch)
        assert capsys.readouterr().out.strip(), text


def list_anchors(page):
    """Return GitHub's slug for each heading of `page`. A repeated slug gets a number."""
    text = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    slug_counts = Counter(
        re.sub(r"\]\([^)]*\)|[^\w -]", "", heading.strip().lower()).replace(" ", "-")
        for heading in re.findall(r"^#{1,6} (.+)", text, re.MULTILINE)
    )
    return [
        f"{slug}-{index}" if index else slug
        for slug, count in slug_counts.items()
        for index in range(count)
    ]


def list_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\(([^)]+)", page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


def test_a_link_needs_its_file_and_its_heading(tmp_path):
    (tmp_path / "b.md").write_text("## `a_b.py`: C-D, [e](a.md)\n## F\n### F\n```\n# G\n```\n")
    valid_links = ["b.md", "#top", "b.md#a_bpy-c-d-e", "b.md#f", "b.md#f-1"]
    broken_links = ["c.md", "c.md#f", "#f", "b.md#top", "b.md#f-2", "b.md#g"]
    links = " ".join(f"[text]({link})" for link in valid_links + broken_links)
    (tmp_path / "a.md").write_text(f"# Top\n{links}")
    assert list_broken_links(tmp_path / "a.md") == broken_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_keys_exist(page):
    text, keys = page.read_text("utf-8"), flatten_config(get_default_config())
    assert list_broken_links(page) == []
    keys |= dict.fromkeys(re.findall(r"cfg\.([A-Z_.]+) = CfgNode", text))  # an example's own
    text = re.sub(r"(MODEL\.MY_\w+)\.\w+", r"\1", text)
    documented_keys = re.findall(
        r"\b(?:MODEL|SOLVER|INPUT|DATASETS|TEST)\.[A-Z0-9_.]*[A-Z0-9]", text
    )
    assert [name for name in documented_keys if not any(key.startswith(name) for key in keys)] == []


def test_every_added_config_key_is_documented():
    from detectron2.config import get_cfg

    text = (ROOT / "docs/training.md").read_text("utf-8")
    added_keys = {
        key: value
        for key, value in flatten_config(get_default_config()).items()
        if key not in flatten_config(get_cfg())
    }
    assert [key for key, value in added_keys.items() if f"| `{key}` | {value} |" not in text] == []
