"""The score threshold and the limits on proposals and detections, changed for one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from torch import Tensor, nn

from ..log import logger
from ..modeling.dense import compute_candidate_count

_GROWTH, _MAX_DETECTIONS = 4, 6400
_MIN_SCORE = 0.05
# A model has too few proposals when its confident detections exceed this fraction of them.
_MAX_OBJECTS_PER_PROPOSAL = 1 / 8


class Limits(NamedTuple):
    """None keeps the model's own value."""

    threshold: float | None = None
    detection_count: int | None = None

    @property
    def proposal_count(self) -> int:
        """The minimum number of proposals for `detection_count`."""
        return round((self.detection_count or 0) / _MAX_OBJECTS_PER_PROPOSAL)


MODEL_LIMITS = Limits()


def get_score_threshold(model: nn.Module) -> float:
    """Return the score at or below which `model` drops a detection."""
    return max(vars(module).get("test_score_thresh", 0.0) for module in model.modules())


@contextmanager
def apply_limits(model: nn.Module, limits: Limits) -> Iterator[None]:
    """Set `limits` on the modules of `model`, under Detectron2's attribute names, for the block."""
    values = {
        "test_score_thresh": limits.threshold,
        "test_topk_per_image": limits.detection_count,
        "max_detections_per_image": limits.detection_count,  # of one-stage models
    }
    changes: list[tuple[dict[Any, Any], Any, Any]] = []
    for state in map(vars, model.modules()):
        changes += [(state, k, x) for k, x in values.items() if x is not None and k in state]
        for name in state.keys() & {"pre_nms_topk", "post_nms_topk"}:
            counts = state[name]  # by `module.training`
            changes.append((counts, False, max(counts[False], limits.proposal_count)))
        if (key := "test_topk_candidates") in state:
            count = compute_candidate_count(limits.detection_count or 0)
            changes.append((state, key, max(state[key], count)))
    originals = [(mapping, key, mapping[key]) for mapping, key, _ in changes]
    try:
        for mapping, key, value in changes:
            mapping[key] = value
        yield
    finally:
        for mapping, key, value in originals:
            mapping[key] = value


def find_higher_limits(
    cfg: CfgNode, limits: Limits, scores: Tensor, confident_score: float
) -> Limits | None:
    """Return the limits for a repeated detection in a crowded image, or None if it needs none.

    Args:
        cfg: has the model's own limits.
        limits: those under which the model returned `scores`, Tensor[D].
        confident_score: the score from which a detection counts as an object.
    """
    limit = limits.detection_count or cfg.TEST.DETECTIONS_PER_IMAGE
    proposal_count = max(cfg.MODEL.RPN.POST_NMS_TOPK_TEST, limits.proposal_count)
    object_count = int((scores >= confident_score).sum())
    is_full = int((scores >= _MIN_SCORE).sum()) >= limit
    # A limit below Detectron2's default is the user's choice.
    if limit < 100 or not (is_full or object_count > _MAX_OBJECTS_PER_PROPOSAL * proposal_count):
        return None
    if limit >= _MAX_DETECTIONS:
        logger.info(f"An image may have more than {len(scores):,} objects. Add --tile.")
        return None
    return limits._replace(detection_count=_GROWTH * limit)
