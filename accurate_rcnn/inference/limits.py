"""Higher limits on proposals and detections for a crowded image."""

from detectron2.config import CfgNode
from torch import Tensor

from ..structures.limits import PROPOSALS_PER_DETECTION, DetectionLimits
from ..utils.log import logger

_GROWTH_FACTOR, _MAX_DETECTIONS = 4, 6400
_MIN_SCORE = 0.05


def find_higher_limits(
    cfg: CfgNode, limits: DetectionLimits, scores: Tensor, confident_score: float
) -> DetectionLimits | None:
    """Return the limits for a repeated detection in a crowded image, or None if it needs none.

    Args:
        cfg: has the model's own limits.
        limits: those under which the model returned `scores`, Tensor[D].
        confident_score: the score from which a detection counts as an object.
    """
    limit = limits.detection_count or cfg.TEST.DETECTIONS_PER_IMAGE
    proposal_count = limits.get_proposal_count(cfg.MODEL.RPN.POST_NMS_TOPK_TEST)
    object_count = int((scores >= confident_score).sum())
    is_full = int((scores >= _MIN_SCORE).sum()) >= limit
    # A limit below Detectron2's default is the user's choice.
    if limit < 100 or not (is_full or object_count * PROPOSALS_PER_DETECTION > proposal_count):
        return None
    if limit >= _MAX_DETECTIONS:
        logger.info(f"An image may have more than {len(scores):,} objects. Add --tile.")
        return None
    return limits._replace(detection_count=_GROWTH_FACTOR * limit)
