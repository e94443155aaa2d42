"""A study file: the data, the rows to train, and the tables that compare them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from detectron2.config import CfgNode

from accurate_rcnn.config import load_config
from accurate_rcnn.errors import UserError
from accurate_rcnn.utils.files import read_text


class Run(NamedTuple):
    row: str
    seed: int


@dataclass
class Study:
    output: Path
    overrides: list[str]  # the user's, for every row
    train: str
    # "choice" and "final": a data set name, and "even", "odd" or "all" of its images.
    splits: dict[str, list[str]]
    seeds: list[int]
    # Each has a `config`, config keys, and perhaps `from`: the row whose first run it continues.
    rows: dict[str, dict[str, Any]]
    # By title. The others are compared with a table's first row.
    tables: dict[str, list[str]]

    @classmethod
    def read(cls, name: str, data: str, output: Path, overrides: list[str]) -> "Study":
        """Read a study file.

        Args:
            name: a path, or the stem of a file in `studies/`.
            data: the directory that replaces "{data}".
            output: the directory for all runs.
            overrides: config KEY, VALUE pairs, for the keys that a row does not set.
        """
        bundled_path = Path(__file__).with_name("studies") / f"{Path(name).name}.yaml"
        path = Path(name) if Path(name).is_file() else bundled_path
        content = yaml.safe_load(read_text(path, 2**20))
        if "{data}" in content["train"] and not data:
            raise UserError(f"The study {name} needs the directory of its data: --data, or DATA=.")
        splits = {
            key: [source.replace("{data}", data), images]
            for key, (source, images) in content["splits"].items()
        }
        train = content["train"].replace("{data}", data)
        return cls(
            output, overrides, train, splits, content["seeds"], content["rows"], content["tables"]
        )

    def list_runs(self, titles: list[str] | None = None) -> list[Run]:
        """Return the runs of the tables `titles`, or of all. They are ordered by seed, so that an
        unfinished study has complete tables."""
        rows = dict.fromkeys(row for title in titles or self.tables for row in self.tables[title])
        return [Run(row, seed) for seed in self.seeds for row in rows]

    def get_start_run(self, run: Run) -> Run | None:
        """Return the run whose final weights initialise `run`, or None."""
        row = self.rows[run.row].get("from")
        return Run(row, self.seeds[0]) if row else None

    def get_directory(self, run: Run) -> Path:
        return self.output / re.sub(r"[^\w.]+", "_", run.row.lower()) / f"seed{run.seed}"

    def build_config(self, run: Run) -> CfgNode:
        row = self.rows[run.row]
        settings = {key: value for key, value in row.items() if key not in ("config", "from")}
        settings |= {
            "DATASETS.TRAIN": (self.train,),
            "DATASETS.TEST": (),
            "SEED": run.seed,
            "OUTPUT_DIR": self.get_directory(run),
        }
        if start := self.get_start_run(run):
            settings["MODEL.WEIGHTS"] = self.get_directory(start) / "model_final.pth"
        pairs = [token for pair in settings.items() for token in pair]
        return load_config(row["config"], [*self.overrides, *pairs])
