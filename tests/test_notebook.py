"""Runs the docs' notebook in a Jupyter kernel, with a tiny model instead of the default."""

import base64
import io

import nbformat
from helpers import ROOT, TINY, write_coco
from nbclient import NotebookClient
from PIL import Image


def test_the_notebook_trains_and_draws_a_prediction(tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "quickstart.ipynb", 4)
    train, predict = (cell for cell in notebook.cells if cell.cell_type == "code")
    assert len(f"{train.source}\n{predict.source}".splitlines()) <= 10
    train.source = train.source.replace("minutes=", f"config={TINY!r}, epochs=1, minutes=")
    for seed, split in enumerate(("train", "val")):
        write_coco(tmp_path / "DATA" / split, 4, seed)
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    assert "Box AP" in "".join(output.get("text", "") for output in train.outputs)
    assert (tmp_path / "runs" / "notebook" / "report.html").is_file()
    (content,) = (x for name, x in predict.outputs[-1].data.items() if name.startswith("image/"))
    assert Image.open(io.BytesIO(base64.b64decode(content))).size == (96, 64)
