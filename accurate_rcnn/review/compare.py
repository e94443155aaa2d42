"""The `compare` command: from several runs to `compare.json` and `compare.html`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoint import Checkpoint, read_checkpoint
from ..data.records import Split, compute_detection_limit
from ..errors import UserError
from ..evaluation.comparison import Verdict, compare_evaluations
from ..evaluation.scoring import Evaluation
from ..inference.configuration import build_inference_config
from ..inference.detector import Detector
from ..report.rendering import write_page
from ..utils.files import write_json
from ..utils.log import configure_logging, logger
from ..utils.output_directory import claim_paths, lock_directory
from .detection import BOXES_ONLY, detect_split
from .unseen import select_unseen_images

_JSON_NAME, _PAGE_NAME = "compare.json", "compare.html"
_SENTENCES = {
    Verdict.BETTER: "{name} is better than {baseline}: {figures}.",
    Verdict.WORSE: "{name} is worse than {baseline}: {figures}.",
    Verdict.NOISE: "The difference of {name} from {baseline} is within noise: {figures}.",
    Verdict.TOO_FEW_IMAGES: "There are too few images to tell {name} from {baseline}: {figures}.",
}


def compare_runs(
    runs: Sequence[str],
    output_directory: Path,
    data_paths: Sequence[Path] = (),
    split_name: str | None = None,
    device: str | None = None,
) -> None:
    """Score `runs` on the same unseen images, and write `compare.json` and `compare.html`.

    Args:
        runs: two or more run directories or checkpoints. The first is the baseline.
        data_paths, split_name: as in `select_unseen_images`.
    """
    names = _name_runs(runs)
    checkpoints = [replace(read_checkpoint(run), trainer=None) for run in runs]
    if stock := next((x for x in checkpoints if x.config is None), None):
        raise UserError(f"{stock.path} was not written by Accurate R-CNN, so it is not a run.")
    split, excluded_count, warnings = select_unseen_images(
        dict(zip(names, checkpoints)), data_paths, split_name
    )
    with lock_directory(output_directory), configure_logging(None):
        claim_paths(output_directory, [_JSON_NAME, _PAGE_NAME])
        evaluations = [_evaluate_checkpoint(x, split, device) for x in checkpoints]
        differences = [{}, *compare_evaluations(evaluations)]
        results: list[dict[str, Any]] = [
            {"name": name, "model": str(checkpoint.path), "AP": x.scores["bbox"]["AP"]} | difference
            for name, checkpoint, x, difference in zip(names, checkpoints, evaluations, differences)
        ]
        comparison = {
            "data": split.name,
            "images": len(split.records),
            "images_excluded": excluded_count,
            "warnings": warnings,
            "runs": results,
            "settings": _find_different_settings(checkpoints),
        }
        summary = [_describe_result(result, names[0]) for result in results[1:]]
        write_json(output_directory / _JSON_NAME, comparison)
        write_page(output_directory / _PAGE_NAME, comparison=comparison, summary=summary)
        heading = f"{split.name}, {len(split.records):,} images:"
        logger.info("\n  ".join([heading, *warnings, *summary]))
        logger.info(f"The comparison is {output_directory / _PAGE_NAME}")


def _name_runs(runs: Sequence[str]) -> list[str]:
    """Return distinct names: the paths below their common directory, numbered if one repeats."""
    paths = [Path(os.path.abspath(run)) for run in runs]
    root = os.path.commonpath([path.parent for path in paths])
    names = [path.relative_to(root).as_posix() for path in paths]
    return [f"{x} ({number})" if names.count(x) > 1 else x for number, x in enumerate(names, 1)]


def _evaluate_checkpoint(checkpoint: Checkpoint, split: Split, device: str | None) -> Evaluation:
    # One limit for all, and fp32, since int8 would cost only some of the models accuracy.
    limit = compute_detection_limit(split.records)
    overrides = [*BOXES_ONLY, "TEST.DETECTIONS_PER_IMAGE", limit, "MODEL.PRECISION", "fp32"]
    logger.info(f"Scoring {checkpoint.path}")
    detector = Detector(build_inference_config(checkpoint, None, overrides, device), checkpoint)
    return Evaluation(split, [detections for _, detections in detect_split(detector, split)])


def _find_different_settings(checkpoints: list[Checkpoint]) -> dict[str, list[str]]:
    """Return each run's value, as text, for the config keys on which the runs disagree."""
    configs = [
        x.training_config | {"MODEL.ROI_HEADS.CLASS_NAMES": x.class_names} for x in checkpoints
    ]
    values_by_key = {
        key: [str(config.get(key, "not set")) for config in configs]
        for key in sorted(set().union(*configs))
    }
    return {key: values for key, values in values_by_key.items() if len(set(values)) > 1}


def _describe_result(result: dict[str, Any], baseline_name: str) -> str:
    overall = result["overall"]
    figures = (
        "box AP {AP:.1f} against {baseline_AP:.1f}, {difference:+.1f} "
        "(95% interval {interval[0]:+.1f} to {interval[1]:+.1f})"
    ).format(**overall)
    template = _SENTENCES[overall["verdict"]]
    return template.format(name=result["name"], baseline=baseline_name, figures=figures)
