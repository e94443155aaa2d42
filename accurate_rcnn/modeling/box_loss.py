from functools import partial
from typing import Any

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from fvcore.nn import smooth_l1_loss
from torch import Tensor

from ..errors import UserError
from ..ops import losses
from ..ops.geometry import get_geometry


class BoxLoss:
    """The summed regression loss that a `BBOX_REG_LOSS_TYPE` names, for the RPN or a box head."""

    def __init__(self, name: str, transform: Box2BoxTransform, beta: float, alpha: float) -> None:
        box_functions: dict[str, Any] = {
            "smooth_l1": None,
            "iou": losses.iou_loss,
            "giou": losses.giou_loss,
            "diou": losses.diou_loss,
            "ciou": losses.ciou_loss,
            "aiou": partial(losses.aiou_loss, alpha=alpha),
        }
        if name not in box_functions:
            raise UserError(
                f"BBOX_REG_LOSS_TYPE is {name!r}; use one of {', '.join(box_functions)}."
            )
        self.box_function, self.transform, self.beta = box_functions[name], transform, beta

    def __call__(
        self, deltas: Tensor, sources: Tensor, targets: Tensor, is_positive: Tensor
    ) -> Tensor:
        """Return the scalar sum of the loss over the positive rows.

        Args:
            deltas, sources, targets: Tensor[B, 4]. `deltas` should move `sources` onto `targets`.
            is_positive: Tensor[B]. The other rows may have any values.
        """
        geometry, mask = get_geometry(sources), is_positive[:, None]
        # A box without area would make the gradient NaN, even under a weight of 0.
        unit_box = torch.arange(4, device=deltas.device) // 2
        sources, targets = (torch.where(mask, boxes, unit_box) for boxes in (sources, targets))
        deltas = torch.where(mask, deltas.float(), 0.0)
        if self.box_function is None:
            expected = geometry.encode(sources, targets, self.transform)
            return smooth_l1_loss(deltas, expected, self.beta, reduction="sum")
        boxes = geometry.decode(deltas, sources, self.transform)
        return self.box_function(boxes, targets, reduction="sum")
