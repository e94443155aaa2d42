"""The score threshold and the number of detections, as arguments of one call."""

import copy
from typing import Any, NamedTuple

from torch import Tensor, nn

PROPOSALS_PER_DETECTION = 8
# For each level. The memory of NMS on a GPU grows with the square of this.
_MAX_CANDIDATE_COUNT = 6000


class DetectionLimits(NamedTuple):
    """Overrides of a model's own limits. None keeps the model's value."""

    score_threshold: float | Tensor | None = None  # a scalar tensor in an export
    detection_count: int | None = None

    def get_score_threshold(self, default: float) -> float | Tensor:
        return default if self.score_threshold is None else self.score_threshold

    def get_proposal_count(self, default: int) -> int:
        """Return the RPN's top-k count: `default`, or more if `detection_count` requires it."""
        return max(default, PROPOSALS_PER_DETECTION * (self.detection_count or 0))

    def get_candidate_count(self, default: int) -> int:
        """The same as `get_proposal_count`, for each level of a one-stage model."""
        return max(default, compute_candidate_count(self.detection_count or 0))


MODEL_LIMITS = DetectionLimits()


def compute_candidate_count(detection_count: int) -> int:
    """Return the `TOPK_CANDIDATES_TEST` for `detection_count`, in stock's ratio of 1000 to 100."""
    return min(10 * detection_count, _MAX_CANDIDATE_COUNT)


def get_score_threshold(model: nn.Module) -> float:
    """Return the score at or below which `model` drops a detection."""
    return max(getattr(module, "test_score_thresh", 0.0) for module in model.modules())


def copy_with_limits(module: Any, limits: DetectionLimits) -> Any:
    """Return `module` configured with `limits`, for Detectron2's methods, which take none.

    `module` is not modified. The result shares its tensors, hooks and unaffected submodules.
    """
    if module is None or limits == MODEL_LIMITS:
        return module
    values: dict[str, Any] = {}
    for name, value in vars(module).items():
        if name == "test_score_thresh":
            values[name] = limits.get_score_threshold(value)
        elif name in ("test_topk_per_image", "max_detections_per_image"):
            values[name] = limits.detection_count or value
        elif name in ("pre_nms_topk", "post_nms_topk"):  # keyed by `module.training`
            values[name] = value | {False: limits.get_proposal_count(value[False])}
        elif name == "test_topk_candidates":
            values[name] = limits.get_candidate_count(value)
    children = {name: copy_with_limits(child, limits) for name, child in module._modules.items()}
    if not values and children == module._modules:
        return module
    result = copy.copy(module)
    for name, value in (values | {"_modules": children}).items():
        setattr(result, name, value)
    return result
