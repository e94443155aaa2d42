from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.data.detection_utils import filter_empty_instances, transform_keypoint_annotations
from detectron2.structures import Boxes, BoxMode, Instances, Keypoints, PolygonMasks

from . import masks
from .images.decoding import read_record_image
from .transforms.augmentation import Jitter, UnclippedCrop
from .transforms.crops import Window, sample_view_size, sample_window
from .transforms.visibility import fit_boxes_to_masks, keep_visible_parts

_MAX_TRACED_SIDE = 256
# In a tiled model's view of a whole image, smaller objects are left to the tiles.
_MIN_OVERVIEW_OBJECT_SIDE = 4


class Mapper(DatasetMapper):
    """The stock mapper, with our image reader, and with any mix of polygons, RLE and bare boxes."""

    @configurable
    def __init__(
        self,
        is_train: bool,
        *,
        max_short_side: int = 0,
        pixel_range: Sequence[float] = (),
        tile_size: int = 0,
        jitter: Jitter | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            max_short_side: the longest short side that the augmentations produce, if known.
            pixel_range: `INPUT.PIXEL_RANGE`.
            tile_size: in training, the side of the crop that precedes the augmentations.
            jitter: in training, follows the augmentations.
        """
        super().__init__(is_train, **kwargs)
        self.max_short_side, self.pixel_range = max_short_side, pixel_range
        self.tile_size, self.jitter = tile_size, jitter or Jitter()

    @classmethod
    def from_config(cls, cfg: CfgNode, is_train: bool = True) -> dict[str, Any]:
        is_known = is_train and not cfg.INPUT.CROP.ENABLED
        max_side = max(*cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MIN_SIZE_TEST) if is_known else 0
        options = {"max_short_side": max_side, "pixel_range": cfg.INPUT.PIXEL_RANGE}
        if is_train:
            options |= {"tile_size": cfg.INPUT.TILE_SIZE, "jitter": Jitter.from_config(cfg)}
        if cfg.MODEL.KEYPOINT_ON and not is_train:  # stock looks up the training set's keypoints
            cfg = cfg.clone()
            cfg.merge_from_list(["MODEL.KEYPOINT_ON", False])
        return super().from_config(cfg, is_train) | options

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        width, height = record.get("width") or 0, record.get("height") or 0
        scale = self.jitter.sample_scale()
        view_side = min(width, height, self.tile_size or width) / max(scale, 1)
        # Decoding a large JPEG at full size takes as long as a small model's training step.
        shrink = next((k for k in (8, 4, 2) if 0 < 2 * k * self.max_short_side <= view_side), 1)
        pixels = read_record_image(record, self.pixel_range, shrink)
        height, width = height or pixels.shape[0], width or pixels.shape[1]
        example = {key: value for key, value in record.items() if key != "annotations"}
        example |= {"width": width, "height": height}
        if not self.is_train:
            return example | {"image": self.prepare(pixels)[0]}
        pixels, instances = self._augment(pixels, record["annotations"], (height, width), scale)
        pixels, instances = self.jitter.apply(pixels, instances, scale, self.keypoint_hflip_indices)
        return example | {"image": self._convert_to_tensor(pixels), "instances": instances}

    def prepare(self, pixels: np.ndarray) -> tuple[torch.Tensor, T.TransformList]:
        """From RGB pixels to the model's uint8 input, [3, H, W]."""
        sample = T.AugInput(pixels)
        transforms = self.augmentations(sample)
        return self._convert_to_tensor(sample.image), transforms

    def _convert_to_tensor(self, pixels: np.ndarray) -> torch.Tensor:
        image = pixels[:, :, ::-1] if self.image_format == "BGR" else pixels
        return torch.from_numpy(image.transpose(2, 0, 1).copy())

    def _augment(
        self, pixels: np.ndarray, annotations: list[Any], original: tuple[int, int], scale: float
    ) -> tuple[np.ndarray, Instances]:
        """Crop `pixels` if tiles or `scale` require it, and apply the stock augmentations."""
        objects = [annotation for annotation in annotations if not annotation.get("iscrowd")]
        corners = [BoxMode.convert(x["bbox"], x["bbox_mode"], BoxMode.XYXY_ABS) for x in objects]
        boxes, size = np.array(corners, dtype=float).reshape(-1, 4), pixels.shape[:2]
        transforms = [T.ResizeTransform(*original, *size)] if size != original else []
        if window := self._sample_window(boxes, original, size, scale):
            transforms.append(UnclippedCrop(*window))
            pixels = transforms[-1].apply_image(pixels)
            moved = T.TransformList(transforms).apply_box(boxes)
            # Before the masks are traced, since a large image may have thousands of objects.
            is_inside = ((moved[:, 2:] > 0) & (moved[:, :2] < window[2:])).all(1)
            objects, boxes = list(compress(objects, is_inside)), boxes[is_inside]
        sample = T.AugInput(pixels)
        transforms = T.TransformList([*transforms, self.augmentations(sample)])
        size = sample.image.shape[:2]
        instances = self._build_instances(objects, boxes, transforms, original, size)
        instances = keep_visible_parts(instances) if window else instances
        if self.recompute_boxes:
            fit_boxes_to_masks(instances)
        instances.gt_boxes.clip(size)
        if 0 < self.tile_size < max(pixels.shape[:2]):
            sides = instances.gt_boxes.tensor[:, 2:] - instances.gt_boxes.tensor[:, :2]
            instances = instances[sides.amax(1) >= _MIN_OVERVIEW_OBJECT_SIDE]
        return sample.image, filter_empty_instances(instances, by_mask=False)

    def _sample_window(
        self, boxes: np.ndarray, original: tuple[int, int], decoded: tuple[int, ...], scale: float
    ) -> Window | None:
        """Return the part of the decoded image to train on, or None for all of it."""
        (height, width), image_size = original, (decoded[1], decoded[0])
        ratios = np.divide(image_size, (width, height))
        # Cropping the source, instead of the enlarged image, keeps its detail and costs less.
        view_size = ratios / max(scale, 1) * sample_view_size(boxes, width, height, self.tile_size)
        size = tuple(view_size.round().clip(min=1).astype(int).tolist())
        if size == image_size:
            return None
        return sample_window(boxes * np.tile(ratios, 2), image_size, size)

    def _build_instances(
        self,
        annotations: list[dict[str, Any]],
        boxes: np.ndarray,
        transforms: T.TransformList,
        original: tuple[int, int],
        size: tuple[int, int],
    ) -> Instances:
        classes = torch.tensor([x["category_id"] for x in annotations], dtype=torch.long)
        instances = Instances(size, gt_boxes=Boxes(transforms.apply_box(boxes)), gt_classes=classes)
        if self.use_instance_mask:
            segmentations = [o.get("segmentation") or [] for o in annotations]
            instances.gt_masks = _transform_masks(segmentations, transforms, original)
            instances.gt_has_mask = instances.gt_masks.nonempty()
        if self.use_keypoint:
            flip_indices = self.keypoint_hflip_indices
            absent = [0.0] * 3 * len(flip_indices)
            keypoints = [
                transform_keypoint_annotations(points, transforms, size, flip_indices)
                for points in (x.get("keypoints") or absent for x in annotations)
            ]
            instances.gt_keypoints = Keypoints(np.reshape(keypoints, (-1, len(flip_indices), 3)))
        return instances


def _transform_masks(
    segmentations: list[Any], transforms: T.TransformList, original: tuple[int, int]
) -> PolygonMasks:
    """RLE becomes polygons, whose cost does not depend on the image's size."""
    polygons = []
    for segmentation in segmentations:
        if isinstance(segmentation, dict):
            # A crop's `apply_polygons` would fill the holes.
            parts = map(transforms.apply_coords, _trace_rle(segmentation, *original))
        else:
            parts = transforms.apply_polygons([np.reshape(x, (-1, 2)) / 1 for x in segmentation])
        polygons.append([part.ravel() for part in parts])
    return PolygonMasks(polygons)


def _trace_rle(rle: dict[str, Any], height: int, width: int) -> list[np.ndarray]:
    """Return [N, 2] polygons. A large mask is sampled, since its targets have far fewer pixels."""
    x, y, pixels = masks.Patch.from_segmentation(rle, height, width)
    y_step, x_step = (side // _MAX_TRACED_SIDE + 1 for side in pixels.shape)
    sample = masks.Patch(0, 0, pixels[y_step // 2 :: y_step, x_step // 2 :: x_step])
    return [np.reshape(part, (-1, 2)) * (x_step, y_step) + (x, y) for part in sample.to_polygons()]
