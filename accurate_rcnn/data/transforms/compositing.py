"""The augmentations that combine several images: mosaic and copy-paste."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances, PolygonMasks
from detectron2.structures.masks import polygons_to_bitmask

from ...errors import UserError
from .augmentation import FILL_VALUE, UnclippedCrop
from .crops import sample_window
from .visibility import convert_to_geometry, keep_visible_parts, transform_instances

Example = dict[str, Any]

_MOSAIC_CENTRE_RANGE = 0.3, 0.7


class Compositor:
    """Wraps a mapper with `INPUT.MOSAIC` and `INPUT.COPY_PASTE`. Objects keep their scale.

    Args:
        records: the source of the further images.
    """

    def __init__(self, cfg: CfgNode, records: Sequence[Any], mapper: Callable[[Any], Example]):
        self.records, self.mapper = records, mapper
        self.mosaic_probability, self.paste_probability = cfg.INPUT.MOSAIC, cfg.INPUT.COPY_PASTE

    def __call__(self, record: Any) -> Example:
        example = self._map_record(record)
        if np.random.random() < self.mosaic_probability:
            example = build_mosaic([example, *(self._sample_example() for _ in range(3))])
        if np.random.random() < self.paste_probability:
            example = paste_objects(example, self._sample_example())
        return example

    def _sample_example(self) -> Example:
        return self._map_record(self.records[np.random.randint(len(self.records))])

    def _map_record(self, record: Any) -> Example:
        example = self.mapper(record)
        masks = example["instances"].get_fields().get("gt_masks")
        if masks is not None and not isinstance(masks, PolygonMasks):
            raise UserError(
                "INPUT.MOSAIC and INPUT.COPY_PASTE need a mapper that returns PolygonMasks, such "
                f"as accurate_rcnn.Mapper; this one returns {type(masks).__name__}."
            )
        return example


def build_mosaic(examples: Sequence[Example]) -> Example:
    """Return the first of four `examples`, with a crop of each of them in one quadrant."""
    image = torch.full_like(examples[0]["image"], FILL_VALUE)
    height, width = image.shape[1:]
    x, y = (int(side * np.random.uniform(*_MOSAIC_CENTRE_RANGE)) for side in (width, height))
    quadrants = product([(0, y), (y, height - y)], [(0, x), (x, width - x)])
    parts = [
        _copy_random_crop(example, image, left, top, quadrant_width, quadrant_height)
        for example, ((top, quadrant_height), (left, quadrant_width)) in zip(examples, quadrants)
    ]
    return examples[0] | {"image": image, "instances": Instances.cat(parts)}


def paste_objects(example: Example, source: Example) -> Example:
    """Return `example` with a random subset of the objects of `source` that have masks on top."""
    layer = torch.zeros_like(example["image"])
    height, width = layer.shape[1:]
    x, y = (
        np.random.randint(max(side - source_side, 0) + 1)
        for side, source_side in zip((width, height), source["image"].shape[:0:-1])
    )
    objects = _copy_random_crop(source, layer, x, y, width - x, height - y)
    candidates = np.flatnonzero(objects.gt_masks.nonempty())
    if not len(candidates):
        return example
    count = np.random.randint(len(candidates)) + 1
    objects = objects[torch.from_numpy(np.random.choice(candidates, count, replace=False))]
    polygons = [part for parts in objects.gt_masks for part in parts]
    is_pasted = torch.from_numpy(polygons_to_bitmask(polygons, height, width))
    remaining = keep_visible_parts(example["instances"], convert_to_geometry(polygons))
    return example | {
        "image": torch.where(is_pasted, layer, example["image"]),
        "instances": Instances.cat([remaining, objects]),
    }


def _copy_random_crop(
    source: Example, canvas: torch.Tensor, x: int, y: int, max_width: int, max_height: int
) -> Instances:
    """Copy a crop of `source` to (`x`, `y`) in `canvas`, and return its objects there."""
    image, instances = source["image"], source["instances"]
    source_height, source_width = image.shape[1:]
    width, height = min(source_width, max_width), min(source_height, max_height)
    boxes = instances.gt_boxes.tensor.numpy()
    window = sample_window(boxes, (source_width, source_height), (width, height))
    crop = image[:, window.y : window.y + height, window.x : window.x + width]
    canvas[:, y : y + height, x : x + width] = crop
    instances = transform_instances(instances, UnclippedCrop(*window), (height, width))
    size = canvas.shape[1], canvas.shape[2]
    translation = UnclippedCrop(-x, -y, *size[::-1])
    return transform_instances(keep_visible_parts(instances), translation, size)
