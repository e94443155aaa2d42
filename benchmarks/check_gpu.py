"""Run the CUDA tests, the speed benchmark and a short training, and write one report.

It needs no network. Without a GPU it runs the same stages on a tiny model, to show that they work.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from accurate_rcnn.data.shapes import draw_shapes

ROOT = Path(__file__).parent.parent
_MIN_AP50 = 50


def run_stage(title: str, words: list[str]) -> tuple[bool, str]:
    """Return whether the command succeeded, and its section of the report."""
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *words],
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    status = "failed" if process.returncode else "finished"
    heading = f"## {title}: {status} in {time.perf_counter() - start:.0f} s"
    section = f"{heading}\n\n```\n{process.stdout[-20_000:].strip()}\n```\n"
    print(section, flush=True)
    return process.returncode == 0, section


def check_training(run_directory: Path, has_gpu: bool) -> tuple[bool, str]:
    """A GPU's run must have kept its graphs, and must have learned the shapes from nothing."""
    if not (run_directory / "evaluation.json").exists():
        return False, "The training left no scores.\n"
    scores = json.loads((run_directory / "evaluation.json").read_bytes())
    log = (run_directory / "log.txt").read_text(encoding="utf-8")
    has_left_graphs = "with MODEL.BACKEND torch" in log or "without CUDA graphs" in log
    box_ap50, mask_ap50 = (scores[task]["AP50"] for task in ("bbox", "segm"))
    summary = f"Box AP50 {box_ap50:.1f}, mask AP50 {mask_ap50:.1f}."
    if not has_gpu:
        return True, f"{summary} There is no GPU, so this short run is not judged.\n"
    graphs = "did not use" if has_left_graphs else "used"
    is_ok = min(box_ap50, mask_ap50) >= _MIN_AP50 and not has_left_graphs
    return is_ok, f"{summary} At least {_MIN_AP50} is expected. The run {graphs} CUDA graphs.\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output/gpu_report.md"))
    parser.add_argument("--data", help="DIRECTORY:SPLIT for the benchmark (default: drawn images)")
    args, has_gpu = parser.parse_args(), torch.cuda.is_available()

    tests = ["tests/backends", "tests/graphs", "tests/layers", "tests/modeling"]
    pytest = ["-m", "pytest", "-q", "-m", "cuda", "--disable-warnings", "--tb=short", *tests]
    speed = ["-m", "benchmarks.speed", "--random-weights"]
    speed += ["--data", args.data] if args.data else []
    if has_gpu:
        config, step_count = "finetune/accurate_rcnn_R_18_FPN", 1500
    else:
        config, step_count = str(ROOT / "tests" / "tiny.yaml"), 20
        speed += ["--config", config, "--images", "8", "--command-images", "8"]
        speed += ["--batch-sizes", "2", "--tasks", "inference", "training", "loader", "commands"]

    with tempfile.TemporaryDirectory() as directory:
        data, run = Path(directory, "data"), Path(directory, "run")
        draw_shapes(data, {"train": 240, "val": 40})
        train = ["-m", "accurate_rcnn", "train", "--data", str(data), "--output", str(run)]
        train += ["--config", config, "SOLVER.MAX_ITER", str(step_count), "MODEL.WEIGHTS", ""]
        stages = [
            run_stage("Tests", [*pytest, "--numprocesses", "auto", "--maxprocesses", "6"]),
            run_stage("Speed", speed),
            run_stage("Training", [*train, "MODEL.BACKBONE.FREEZE_AT", "0"]),
            check_training(run, has_gpu),
        ]
    is_ok = all(has_passed for has_passed, _ in stages)
    device = torch.cuda.get_device_name() if has_gpu else "no GPU"
    title = f"# GPU check {'passed' if is_ok else 'FAILED'} with {device}\n"
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text("\n".join([title, *(text for _, text in stages)]), encoding="utf-8")
    print(f"{stages[-1][1]}\n{title}The report is {args.output}")
    sys.exit(0 if is_ok else 1)


if __name__ == "__main__":
    main()
