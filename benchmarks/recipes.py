"""Train several configs on several data sets, as `accurate-rcnn train` does, and print the table.

Run it again to continue. Arguments that it does not know go to `accurate-rcnn train`.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from accurate_rcnn.utils.files import read_json, write_json

# The first of each is the baseline.
_CONFIGS = {
    "cpu": ["accurate_rcnn_R_18_FPN", "accurate_rcnn_R_18_trunk_FPN"],
    "cuda": ["accurate_rcnn_R_50_FPN", "accurate_rcnn_DINOv2_S_FPN"],
}


def run_command(*arguments: Any) -> None:
    subprocess.run([sys.executable, "-m", "accurate_rcnn", *map(str, arguments)], check=True)


def complete_run(data: Path, config: str, directory: Path, arguments: list[str]) -> float:
    """Train into `directory` unless that is done, and return the minutes that it took."""
    path = directory.with_name(f"{directory.name}.json")
    if not path.exists():
        if directory.exists():
            sys.exit(f"{directory} is unfinished, so its time is unknown. Delete it.")
        start = time.monotonic()
        run_command("train", "--data", data, "--output", directory, "--config", config, *arguments)
        write_json(path, {"minutes": (time.monotonic() - start) / 60})
    return read_json(path)["minutes"]


def get_box_ap(data: Path, directory: Path, is_final: bool) -> float:
    """Return the run's AP on its validation data, or with `is_final` on the test split."""
    if is_final and not (directory / "test" / "evaluation.json").exists():
        options = "--data", data, "--split", "test", "--output", directory / "test"
        run_command("evaluate", directory, *options)
    return read_json(directory / ("test" * is_final) / "evaluation.json")["bbox"]["AP"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--data", type=Path, action="append", required=True, help="one for each set"
    )
    parser.add_argument("--config", action="append", help="one for each (default: by device)")
    parser.add_argument("--output", type=Path, default=Path("runs", "recipes"))
    parser.add_argument("--final", action="store_true", help="score each set's test split")
    args, train_arguments = parser.parse_known_args(argv)
    if len({data.resolve().name for data in args.data}) < len(args.data):
        parser.error("The directories of --data need different names.")

    configs = args.config or _CONFIGS["cuda" if torch.cuda.is_available() else "cpu"]
    rows = []
    for data in args.data:
        scores: list[float] = []
        for config in configs:
            directory = args.output / data.resolve().name / Path(config).stem
            minutes = complete_run(data, config, directory, train_arguments)
            scores.append(get_box_ap(data, directory, args.final))
            rows.append([data.resolve().name, config, scores[-1], scores[-1] - scores[0], minutes])
    print(tabulate(rows, ["Data", "Config", "Box AP", "Gain", "Minutes"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
