"""`DefaultTrainer.test` with any evaluators, on the fastest path that they allow."""

import copy
import re
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.data.datasets.coco import convert_to_coco_json
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import DatasetEvaluators
from detectron2.modeling import GeneralizedRCNN, GeneralizedRCNNWithTTA
from detectron2.utils import comm

from ...checkpoint import read_checkpoint
from ...data.catalog import load_ground_truth, parse_name
from ...errors import UserError
from ...evaluation.evaluator import Evaluator
from ...evaluation.scoring import Evaluation
from ...modeling import AccurateRCNN
from ...runtime.deployment import can_deploy, deploy_model
from .graphed_evaluation import run_graphed_test
from .tiled_model import TiledModel

_COCO_OKS_SIGMAS = (26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89)
_DEFAULT_OKS_SIGMA = 0.05


class _SilentEvaluator(Evaluator):
    """Returns no results, so that it does not collide with the keys of the user's evaluators."""

    def evaluate(self) -> dict[str, dict[str, float]]:
        super().evaluate()
        return {}


def build_evaluator(cfg: CfgNode, name: str, evaluator_class: type = Evaluator) -> Evaluator:
    """Return an evaluator for the data set `name`, which writes into `OUTPUT_DIR/inference`."""
    split = load_ground_truth(name).with_classes(cfg.MODEL.ROI_HEADS.CLASS_NAMES)
    count = cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS * cfg.MODEL.KEYPOINT_ON
    is_coco = count == len(_COCO_OKS_SIGMAS)
    sigmas = [x / 1000 for x in _COCO_OKS_SIGMAS] if is_coco else [_DEFAULT_OKS_SIGMA] * count
    sigmas = (sigmas and cfg.TEST.KEYPOINT_OKS_SIGMAS) or sigmas
    directory = None if evaluator_class is _SilentEvaluator else _get_results_directory(cfg, name)
    return evaluator_class(split, max(cfg.TEST.DETECTIONS_PER_IMAGE, 100), directory, sigmas)


def _get_results_directory(cfg: CfgNode, name: str) -> Path:
    subdirectory = re.sub(r"\W+", "_", name).strip("_")[-100:] * (len(cfg.DATASETS.TEST) > 1)
    return Path(cfg.OUTPUT_DIR, "inference", subdirectory)


def export_ground_truth(cfg: CfgNode) -> None:
    """Give each test directory the `json_file` that `COCOEvaluator` would cache beside the data."""
    for name in filter(parse_name, cfg.DATASETS.TEST):
        if not (metadata := MetadataCatalog.get(name)).get("json_file"):
            path = str(_get_results_directory(cfg, name) / "ground_truth.json")
            if comm.get_local_rank() == 0:
                convert_to_coco_json(name, path, allow_cached=False)
            metadata.json_file = path
            comm.synchronize()


def require_augmentable(cfg: CfgNode, model: Any) -> None:
    """Raise a UserError if `TEST.AUG.ENABLED` is set and cannot apply to `model`."""
    if cfg.TEST.AUG.ENABLED and (cfg.MODEL.KEYPOINT_ON or not isinstance(model, GeneralizedRCNN)):
        raise UserError("TEST.AUG.ENABLED needs a Faster or Mask R-CNN without keypoints.")
    if cfg.TEST.AUG.ENABLED and cfg.INPUT.TILE_SIZE:
        raise UserError("TEST.AUG.ENABLED does not apply to tiles. Set INPUT.TILE_SIZE 0.")


def run_test(
    trainer_class: Any, cfg: CfgNode, model: Any, is_customized: bool, with_augmentation: bool
) -> tuple[dict[str, Any], list[Evaluation]]:
    """Return the results of `trainer_class.test`, and on the main process our evaluations.

    Args:
        is_customized: whether `trainer_class` has its own `test` or `build_test_loader`.
        with_augmentation: whether to apply `TEST.AUG`.
    """
    evaluators, own_evaluators = [], []
    for name in cfg.DATASETS.TEST:
        evaluator = trainer_class.build_evaluator(cfg, name)
        members = getattr(evaluator, "_evaluators", evaluator)
        members = list(members) if isinstance(members, list | tuple) else [members]
        # The best model, early stopping and the report require an `Evaluator`.
        if not any(isinstance(member, Evaluator) for member in members):
            members.append(build_evaluator(cfg, name, _SilentEvaluator))
        own_evaluators.append(next(x for x in members if isinstance(x, Evaluator)))
        evaluators.append(DatasetEvaluators(members) if members[1:] else members[0])
    if evaluators and can_deploy(model):
        model, uses_int8 = copy.deepcopy(model), cfg.MODEL.PRECISION == "int8"
        deploy_model(
            model, uses_int8, read_checkpoint(cfg.MODEL.WEIGHTS).int8_ranges if uses_int8 else None
        )

    results, has_only_own = None, all(type(evaluator) is Evaluator for evaluator in evaluators)
    if with_augmentation:
        model = GeneralizedRCNNWithTTA(cfg, model).train(model.training)
    elif cfg.INPUT.TILE_SIZE:
        model = TiledModel(cfg, model)
    elif isinstance(model, AccurateRCNN) and has_only_own and not is_customized:
        # Only `Evaluator` is known to need nothing from the data loader's examples.
        results = run_graphed_test(cfg, model, own_evaluators)
    if results is None:
        results = trainer_class.test(cfg, model, evaluators)
    if not all(evaluator.has_run for evaluator in own_evaluators):  # `test` ignored its argument
        DefaultTrainer.test.__func__(trainer_class, cfg, model, own_evaluators)
    return results, [x.evaluation for x in own_evaluators if x.evaluation]
