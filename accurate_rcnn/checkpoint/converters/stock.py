"""Detectors that Detectron2 saved, in its zoo or in a user's output directory."""

import re
from typing import Any

from detectron2.data import MetadataCatalog

from ...config import flatten_config, load_config, read_config_files
from ...errors import UserError
from ...utils.log import logger
from .base import ZOO_AUTHOR, Conversion, Weights, WeightsFile
from .resnet import get_zoo_preprocessing, infer_resnet_config

# Other libraries also have the modules `backbone` and `roi_heads`, but none of these.
_DETECTRON2_LAYERS = re.compile(
    r"proposal_generator\.|head\.cls_score\.|backbone\.(bottom_up\.|res2\.0\.conv1\.norm\.)"
)
_WIDTH_WEIGHTS = {
    "MODEL.FPN.OUT_CHANNELS": "backbone.fpn_output3.weight",
    "MODEL.ROI_BOX_HEAD.FC_DIM": "roi_heads.box_head.fc1.weight",
    "MODEL.ROI_MASK_HEAD.CONV_DIM": "roi_heads.mask_head.mask_fcn1.weight",
}
# The zoo's weights do not depend on these keys, and a recipe's values for them are faster.
_RECIPE_KEY = re.compile(r"INPUT\.M(IN|AX)_SIZE_.*|MODEL\.FRM\..*|.*\.POOLER_SAMPLING_RATIO")


def convert_stock_detector(file: WeightsFile) -> Conversion | None:
    """Convert a detector with Detectron2's names, whose weights need no change."""
    weights, is_from_zoo = file.weights, file.author == ZOO_AUTHOR
    has_backbone = any(name.startswith("backbone.") for name in weights)
    if not (has_backbone and (is_from_zoo or any(map(_DETECTRON2_LAYERS.match, weights)))):
        return None
    resnet = {re.sub(r"^backbone\.(bottom_up\.)?", "", name): x for name, x in weights.items()}
    config = infer_resnet_config(resnet)
    config |= {key: len(weights[name]) for key, name in _WIDTH_WEIGHTS.items() if name in weights}
    if file.zoo_config:
        config = flatten_config(load_config(file.zoo_config)) | config
        config = {key: value for key, value in config.items() if not _RECIPE_KEY.fullmatch(key)}
    elif is_from_zoo:
        config |= get_zoo_preprocessing(resnet) | {"DATASETS.TRAIN": ("coco_2017_train",)}
    elif not file.author:
        config |= _read_adjacent_config(file)
    return Conversion(weights, config, _find_class_names(weights, config), is_detector=True)


def count_classes(weights: Weights) -> int | None:
    """Return the number of foreground classes of a detector, or None without a classifier."""
    if "head.cls_score.bias" in weights:  # one stage: a row for each anchor and class
        return 4 * len(weights["head.cls_score.bias"]) // len(weights["head.bbox_pred.bias"])
    counts = (len(x) - 1 for name, x in weights.items() if name.endswith("cls_score.bias"))
    return next(counts, None)


def _read_adjacent_config(file: WeightsFile) -> dict[str, Any]:
    """Return the values in the `config.yaml` that Detectron2 writes beside its checkpoints."""
    if not (path := file.path.with_name("config.yaml")).is_file():
        return {}
    try:
        return {k: value for _, values in read_config_files(path) for k, value in values.items()}
    except UserError as error:
        logger.info(str(error))
        return {}


def _find_class_names(weights: Weights, config: dict[str, Any]) -> list[str] | None:
    datasets = map(MetadataCatalog.get, config.get("DATASETS.TRAIN", ()))
    candidates = [config.get("MODEL.ROI_HEADS.CLASS_NAMES")]
    candidates += [metadata.get("thing_classes") for metadata in datasets]
    return next((list(x) for x in candidates if x and len(x) == count_classes(weights)), None)
