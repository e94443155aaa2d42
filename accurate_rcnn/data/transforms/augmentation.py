"""The augmentations of one resized image. All draw from numpy's global generator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.structures import Instances, Keypoints
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as F

from .visibility import fit_boxes_to_masks, keep_visible_parts, transform_instances

FILL_VALUE = 128  # of the pixels that no image covers


class UnclippedCrop(T.CropTransform):
    """Leaves polygons whole for `keep_visible_parts`, which needs their area and keeps holes."""

    apply_polygons = T.Transform.apply_polygons


class Rotation(T.Transform):
    """Counter-clockwise about the image's centre. Detectron2's needs OpenCV, and inflates boxes."""

    def __init__(self, height: int, width: int, angle: float) -> None:
        self.height, self.width, self.angle = height, width, angle
        cosine, sine = np.cos(np.radians(angle)), np.sin(np.radians(angle))
        self.matrix = np.array([[cosine, -sine], [sine, cosine]])

    def apply_image(self, pixels: np.ndarray) -> np.ndarray:
        image, mode = Image.fromarray(pixels), InterpolationMode.BILINEAR
        return np.asarray(F.rotate(image, self.angle, mode, fill=FILL_VALUE))

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        centre = np.array([self.width, self.height]) / 2
        return (coords - centre) @ self.matrix + centre

    def apply_box(self, boxes: np.ndarray) -> np.ndarray:
        """Enclose each box's rotated inscribed ellipse, since few objects fill their corners."""
        centres = self.apply_coords((boxes[:, :2] + boxes[:, 2:]) / 2)
        radii = np.sqrt(np.square((boxes[:, 2:] - boxes[:, :2]) / 2) @ np.square(self.matrix))
        return np.concatenate([centres - radii, centres + radii], 1)


@dataclass(frozen=True)
class Jitter:
    """The `INPUT` keys of these names. One that is off draws no random number."""

    scale_jitter: Sequence[float] = ()
    color_jitter: float = 0.0
    rotation: float = 0.0
    vertical_flip: float = 0.0

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Jitter":
        keys = cfg.INPUT
        return cls(keys.SCALE_JITTER, keys.COLOR_JITTER, keys.ROTATION, keys.VERTICAL_FLIP)

    def sample_scale(self) -> float:
        """Log-uniform, so that (0.5, 2) enlarges as often as it shrinks."""
        if not self.scale_jitter:
            return 1.0
        return float(np.exp(np.random.uniform(*np.log(self.scale_jitter))))

    def apply(
        self, pixels: np.ndarray, instances: Instances, scale: float, flip_indices: Any
    ) -> tuple[np.ndarray, Instances]:
        """Return the augmented image and its ground truth.

        Args:
            pixels: uint8 RGB [H, W, 3]
            scale: from `sample_scale`. Above 1 the caller has applied it, by cropping the source.
            flip_indices: each keypoint's counterpart in a mirror image.
        """

        def apply_transform(transform: T.Transform) -> tuple[np.ndarray, Instances]:
            image = transform.apply_image(pixels)
            return image, transform_instances(instances, transform, image.shape[:2])

        if scale < 1:
            size = [max(round(side * scale), 1) for side in pixels.shape[:2]]
            pixels, instances = apply_transform(T.ResizeTransform(*pixels.shape[:2], *size))
        if self.color_jitter:
            image = Image.fromarray(pixels)
            for adjust in (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation):
                image = adjust(image, 1 + np.random.uniform(-1, 1) * self.color_jitter)
            pixels = np.array(image)
        if self.vertical_flip and np.random.random() < self.vertical_flip:
            pixels = np.array(pixels)  # Detectron2 makes a tensor of it, which must be writable
            pixels, instances = apply_transform(T.VFlipTransform(len(pixels)))
            if instances.has("gt_keypoints"):  # any mirror exchanges left and right
                instances.gt_keypoints = Keypoints(instances.gt_keypoints.tensor[:, flip_indices])
        if self.rotation:
            angle = np.random.uniform(-self.rotation, self.rotation)
            pixels, instances = apply_transform(Rotation(pixels.shape[0], pixels.shape[1], angle))
            fit_boxes_to_masks(instances)
            instances = keep_visible_parts(instances)
        return pixels, instances
