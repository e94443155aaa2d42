"""Ground truth after a transform that moves objects, or hides parts of them."""

from typing import Any

import numpy as np
import shapely
import torch
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances, Keypoints, PolygonMasks

from ..masks import join_holes

# An object is dropped if less than this fraction of what could fit into the image is visible.
_MIN_VISIBLE_FRACTION = 0.3


def transform_instances(
    instances: Instances, transform: T.Transform, size: tuple[int, int]
) -> Instances:
    """Return `instances` after `transform`, in an image of `size` (height, width), not clipped."""
    result = Instances(size, **instances.get_fields())
    result.gt_boxes = Boxes(transform.apply_box(instances.gt_boxes.tensor.numpy()))
    if instances.has("gt_masks"):
        polygons = [
            [transform.apply_coords(part.reshape(-1, 2).copy()).ravel() for part in parts]
            for parts in instances.gt_masks
        ]
        result.gt_masks = PolygonMasks(polygons)
    if instances.has("gt_keypoints"):
        keypoints = instances.gt_keypoints.tensor.numpy().copy()
        points = keypoints.reshape(-1, 3)
        points[:, :2] = transform.apply_coords(points[:, :2])
        result.gt_keypoints = Keypoints(keypoints * (keypoints[:, :, 2:] > 0))
    return result


def fit_boxes_to_masks(instances: Instances) -> None:
    """Set the box of each object that has a mask to the mask's bounds, in place."""
    if instances.has("gt_masks"):
        # Not `get_bounding_boxes`, which never returns a negative maximum.
        for box, polygons in zip(instances.gt_boxes.tensor, instances.gt_masks):
            if polygons:
                points = torch.from_numpy(np.concatenate(polygons)).view(-1, 2)
                box[:2], box[2:] = points.aminmax(dim=0)


def keep_visible_parts(instances: Instances, occluder: Any = None) -> Instances:
    """Cut boxes, masks and keypoints to the image, and drop the objects that are mostly hidden.

    Args:
        instances: ground truth whose `gt_masks`, if any, are polygons. It is not changed.
        occluder: a shapely geometry that hides a further part of the image.

    Returns:
        The remaining objects. The box of one that is cut encloses the visible part of its mask.
    """
    height, width = instances.image_size
    region = shapely.box(0, 0, width, height)
    region = region if occluder is None else region.difference(occluder)
    boxes = instances.gt_boxes.tensor.numpy().astype(float)
    has_masks = instances.has("gt_masks")
    masks = list(instances.gt_masks) if has_masks else [[] for _ in boxes]
    rectangles, is_kept = shapely.box(*boxes.T), np.ones(len(boxes), bool)
    for index in np.flatnonzero(~shapely.covers(region, rectangles)):
        shape = convert_to_geometry(masks[index]) if masks[index] else rectangles[index]
        parts = _list_polygons(shape.intersection(region))
        sides = (boxes[index, 2:] - boxes[index, :2]).clip(min=1)
        fitting_area = shape.area * np.minimum((width, height) / sides, 1).prod()
        is_kept[index] = shapely.area(parts).sum() > _MIN_VISIBLE_FRACTION * fitting_area
        if is_kept[index]:
            boxes[index] = shapely.total_bounds(parts)
            masks[index] = list(map(_convert_to_outline, parts)) if masks[index] else []
    result = Instances((height, width), **instances.get_fields() | {"gt_boxes": Boxes(boxes)})
    if has_masks:
        result.gt_masks = PolygonMasks(masks)
    if instances.has("gt_keypoints"):
        keypoints = instances.gt_keypoints.tensor.numpy()
        is_visible = shapely.intersects_xy(region, keypoints[:, :, 0], keypoints[:, :, 1])
        result.gt_keypoints = Keypoints(keypoints * is_visible[:, :, None])
    return result[torch.from_numpy(is_kept)]


def convert_to_geometry(polygons: list[np.ndarray]) -> Any:
    """Return the union of flat `polygons`, which may intersect themselves, as a shapely area."""
    shapes = [shapely.make_valid(shapely.Polygon(part.reshape(-1, 2))) for part in polygons]
    return shapely.union_all(_list_polygons(shapes))


def _list_polygons(geometry: Any) -> np.ndarray:
    """A collection may hold multi-polygons, and also lines and points."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return parts[shapely.area(parts) > 0]


def _convert_to_outline(polygon: Any) -> np.ndarray:
    outline, *holes = (shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(polygon))
    return join_holes(outline, holes).ravel()
