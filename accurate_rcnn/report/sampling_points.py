"""Figures of how FRM moves the pooler's sampling points, for a few detections."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes

from ..data.images.decoding import read_record_image
from ..data.mapper import Mapper
from ..evaluation.scoring import Evaluation
from ..ops.geometry import get_geometry
from .images import crop_around_box

_EXAMPLE_COUNT = 4


@torch.no_grad()
def build_sampling_examples(
    cfg: CfgNode, model: Any, evaluation: Evaluation
) -> list[dict[str, Any]]:
    pooler = getattr(getattr(model, "roi_heads", None), "box_pooler", None)
    if pooler is None or getattr(pooler, "frm", None) is None:
        return []
    mapper, was_training, examples = Mapper(cfg, is_train=False), model.training, []
    model.eval()
    for index in _select_images(evaluation):
        detections = evaluation.detections[index]
        pixels = read_record_image(evaluation.split.records[index], cfg.INPUT.PIXEL_RANGE)
        pixels, tile_box = _crop_tile(pixels, detections.boxes[0], cfg.INPUT.TILE_SIZE)
        image = mapper.prepare(pixels)[0]
        scale = torch.tensor([image.shape[2] / pixels.shape[1], image.shape[1] / pixels.shape[0]])
        box = torch.tensor(tile_box[None]).float()
        features = model.backbone(model.preprocess_image([{"image": image}]).tensor)
        levels = [features[name] for name in model.roi_heads.box_in_features]
        rois = Boxes(box * scale.repeat(2)).to(model.device)
        moved = pooler.compute_sampling_points(levels, [rois]).cpu() / scale
        y, x = get_geometry(box).compute_grid_points(box, pooler.grid)
        regular = torch.stack(torch.broadcast_tensors(x, y), -1)
        text = f"{evaluation.split.classes[detections.labels[0]]} {detections.scores[0]:.2f}"
        figure = _build_figure(pixels, tile_box, regular.numpy(), moved.numpy())
        examples.append(figure | {"text": text})
    model.train(was_training)
    return examples


def _select_images(evaluation: Evaluation) -> list[int]:
    """Return the indices of the images with the highest top score, preferring distinct classes."""
    detections, seen = evaluation.detections, Counter[int]()
    ranked: list[tuple[int, int, int]] = []
    indices = [index for index, image in enumerate(detections) if len(image)]
    for index in sorted(indices, key=lambda index: -detections[index].scores[0]):
        label = detections[index].labels[0]
        ranked.append((seen[label], len(ranked), index))
        seen[label] += 1
    return [index for *_, index in sorted(ranked)[:_EXAMPLE_COUNT]]


def _crop_tile(
    pixels: np.ndarray, box: np.ndarray, tile_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tile around `box`, and the box in it. Without a tile that fits it, both stay."""
    if (box[2:] - box[:2]).max() >= tile_size:
        return pixels, box
    max_corner = np.maximum(np.array(pixels.shape[1::-1]) - tile_size, 0)
    x, y = ((box[:2] + box[2:] - tile_size) / 2).clip(0, max_corner).astype(int)
    return pixels[y : y + tile_size, x : x + tile_size], box - (x, y, x, y)


def _build_figure(
    pixels: np.ndarray, box: np.ndarray, regular: np.ndarray, moved: np.ndarray
) -> dict[str, Any]:
    uri, convert_to_percent = crop_around_box(pixels, box, 1.4)
    cell = (box[2:] - box[:2]) / regular.shape[2:0:-1]
    return {
        "uri": uri,
        "box": convert_to_percent(box),
        "moves": convert_to_percent(np.concatenate([regular, moved], -1).reshape(-1, 4)),
        "mean_shift": float(np.linalg.norm((moved - regular) / cell, axis=-1).mean()),
    }
