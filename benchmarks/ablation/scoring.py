"""Scoring one run on one split, and keeping what the tables need."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from detectron2.utils import comm

from accurate_rcnn.checkpoint import load_weights, read_checkpoint
from accurate_rcnn.data.catalog import load_ground_truth, register_datasets, register_split
from accurate_rcnn.data.records import Dataset, Record, Split
from accurate_rcnn.engine.configuration import resolve_evaluation_config
from accurate_rcnn.engine.launch import Cluster, launch
from accurate_rcnn.engine.run import set_up_rank
from accurate_rcnn.engine.run_directory import RunDirectory
from accurate_rcnn.engine.trainer import Trainer
from accurate_rcnn.errors import UserError
from accurate_rcnn.evaluation.bootstrap import Matches
from accurate_rcnn.evaluation.detections import GroundTruthArrays
from accurate_rcnn.layers import pairwise_eiou
from accurate_rcnn.utils.files import atomic_write, write_json

_PROPOSAL_COUNT = 100


def score(
    cfg: CfgNode, datasets: Mapping[str, Dataset], cluster: Cluster, name: str, split: list[str]
) -> None:
    """Write `NAME.npz` and then `NAME.json` into the run's directory, unless they are there."""
    path = Path(cfg.OUTPUT_DIR, f"{name}.json")
    if not path.exists():
        launch(partial(_score_rank, cfg, datasets, path, *split), cluster, cfg.MODEL.DEVICE)


def select(split: Split, images: str) -> Split:
    """Those images whose file name ends in an "even" or an "odd" number, or "all"."""
    if images == "all":
        return split
    pattern = {"even": "[02468]$", "odd": "[13579]$"}[images]
    records = [r for r in split.records if re.search(pattern, Path(r["file_name"]).stem)]
    if not records:
        raise UserError(f"No image's name in {split.name} ends in an {images} number.")
    return replace(split, name=f"{split.name} ({images})", records=records)


def _score_rank(
    cfg: CfgNode, datasets: Mapping[str, Dataset], path: Path, source: str, images: str
) -> None:
    cfg, directory = cfg.clone(), RunDirectory(cfg.OUTPUT_DIR)
    with set_up_rank(cfg):
        register_datasets((), [source], datasets)
        register_split(f"ablation {path.stem}", select(load_ground_truth(source), images))
        cfg.DATASETS.TEST = (f"ablation {path.stem}",)
        checkpoint = read_checkpoint(directory.final)
        cfg = resolve_evaluation_config(cfg, checkpoint)
        model: Any = Trainer.build_model(cfg)
        load_weights(model, checkpoint)

        proposals: list[torch.Tensor] = []
        if rpn := getattr(model, "proposal_generator", None):
            rpn.register_forward_hook(
                lambda _, _inputs, outputs: proposals.extend(map(_get_top_proposals, outputs[0]))
            )
        _, evaluations = Trainer.evaluate(cfg, model)
        rank_proposals = comm.gather(proposals)
    if not comm.is_main_process():
        return
    (evaluation,) = evaluations
    recall = _compute_recall(evaluation.split.records, rank_proposals) if rpn else None
    with atomic_write(path.with_suffix(".npz"), "wb") as file:
        np.savez_compressed(file, **Matches.from_evaluation(evaluation)._asdict())
    seconds = _get_step_seconds(directory) * cfg.SOLVER.MAX_ITER
    write_json(path, evaluation.to_json() | {"proposal_recall": recall, "seconds": seconds})


def _compute_recall(records: list[Record], rank_proposals: list[list[torch.Tensor]]) -> float:
    overlaps = []
    for rank, boxes_by_image in enumerate(rank_proposals):
        rank_records = records[rank :: len(rank_proposals)]
        # On a GPU the backend's verification runs first, and the hook records its proposals too.
        del boxes_by_image[: len(boxes_by_image) - len(rank_records)]
        pairs = zip(rank_records, boxes_by_image, strict=True)
        overlaps += [_compute_max_overlaps(record, boxes) for record, boxes in pairs]
    return float((np.concatenate(overlaps)[:, None] >= np.linspace(0.5, 0.95, 10)).mean() * 100)


def _get_top_proposals(proposals: Instances) -> torch.Tensor:
    """As fractions of the image's sides."""
    height, width = proposals.image_size
    return proposals.proposal_boxes.tensor[:_PROPOSAL_COUNT].cpu() / torch.tensor(
        [width, height] * 2
    )


def _compute_max_overlaps(record: Record, proposals: torch.Tensor) -> np.ndarray:
    ground_truth = GroundTruthArrays.from_record(record)
    objects = ground_truth.boxes[~ground_truth.ignored] / ([record["width"], record["height"]] * 2)
    overlaps = pairwise_eiou(torch.from_numpy(objects).float(), proposals, power=0)
    return overlaps.numpy().max(1, initial=0)


def _get_step_seconds(directory: RunDirectory) -> float:
    """The median, so that an interruption or a busy minute does not count."""
    lines: list[Any] = [json.loads(line) for line in directory.metrics.read_text().splitlines()]
    return float(np.median([line["time"] for line in lines if "time" in line]))
