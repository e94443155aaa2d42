"""Train the rows of a study, score them, and write its tables and plot.

Run it again to continue. Several processes on one --output share the work.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from accurate_rcnn.data.catalog import read_datasets
from accurate_rcnn.data.records import Dataset
from accurate_rcnn.engine.launch import Cluster
from accurate_rcnn.errors import exit_on_user_error
from accurate_rcnn.utils.output_directory import require_writable

from .scoring import score
from .study import Run, Study
from .tables import write_tables
from .training import train


def complete_run(
    study: Study, run: Run, split: str | None, datasets: Mapping[str, Dataset], cluster: Cluster
) -> None:
    """Train `run`, and score it on `split`. A run that another process has locked is skipped.

    With `split` None, `run` initialises another run: it is not scored, and its lock is awaited.
    """
    if start := study.get_start_run(run):
        complete_run(study, start, None, datasets, cluster)
    cfg, get_directory = study.build_config(run), study.get_directory(run)
    require_writable(get_directory)
    try:
        with FileLock(get_directory / ".lock", timeout=0 if split else -1):
            if split:
                print(f"{run.row}, seed {run.seed}", flush=True)
            train(cfg, datasets, cluster)
            if split:
                score(cfg, datasets, cluster, split, study.splits[split])
    except Timeout:
        print(f"{run.row}, seed {run.seed}: locked by another process", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", default="voc", help="voc, bccd, coco or a file like theirs")
    parser.add_argument("--data", default="", help="the directory of the study's data")
    parser.add_argument("--output", type=Path, help="default: runs/ablation/STUDY")
    parser.add_argument("--final", action="store_true", help="score the images kept for the end")
    parser.add_argument("--table", action="append", help="only the table with this title")
    parser.add_argument("--num-gpus", type=int, default=1)
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="unless a row sets it")
    args = parser.parse_args(argv)

    output = args.output or Path("runs", "ablation", Path(args.study).stem)
    study = Study.read(args.study, args.data, output, args.overrides)
    if unknown := set(args.table or ()) - study.tables.keys():
        parser.error(f"--table {unknown.pop()!r} is not one of: {', '.join(study.tables)}")
    runs = study.list_runs(args.table)
    split = "final" if args.final else "choice"
    for run in runs:
        study.build_config(run)  # report an invalid key before any training
    datasets = read_datasets([study.train], [study.splits[split][0]])
    for run in runs:
        complete_run(study, run, split, datasets, Cluster(args.num_gpus))
    with FileLock(output / ".lock"):
        print(write_tables(study, split))


if __name__ == "__main__":
    with exit_on_user_error():
        main()
