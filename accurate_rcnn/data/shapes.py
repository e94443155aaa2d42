"""A synthetic data set of coloured shapes, for the demo."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ..utils.files import write_json

# The distance of each vertex from the centre, relative to the shape's radius.
_VERTEX_RADII_BY_CLASS = {
    "circle": [0.85] * 24,
    "square": [1.0] * 4,
    "triangle": [1.1] * 3,
    "star": [1.1, 0.5] * 5,
}
_SUPERSAMPLING = 3


def draw_shapes(
    directory: Path, counts: dict[str, int], size: tuple[int, int] = (256, 192)
) -> None:
    """Write a deterministic data set with one subdirectory of images and a COCO file per split.

    Args:
        directory: the output directory.
        counts: the number of images by split name.
        size: the images' (width, height).
    """
    generator = np.random.default_rng(0)
    for split, image_count in counts.items():
        (directory / split).mkdir(parents=True, exist_ok=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for index in range(image_count):
            image, scene_annotations = _draw_scene(generator, size)
            image.save(directory / split / f"{index}.jpg", quality=92)
            file_name, (width, height) = f"{index}.jpg", size
            images.append({"id": index, "file_name": file_name, "width": width, "height": height})
            for annotation in scene_annotations:
                annotations.append({"id": len(annotations) + 1, "image_id": index, **annotation})
        categories = [{"id": key, "name": x} for key, x in enumerate(_VERTEX_RADII_BY_CLASS, 1)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        write_json(directory / split / "annotations.json", content, indent=None)


def _draw_scene(
    generator: np.random.Generator, size: tuple[int, int]
) -> tuple[Image.Image, list[dict[str, Any]]]:
    background = Image.fromarray(generator.integers(20, 110, (6, 8, 3), np.uint8))
    canvas_size = size[0] * _SUPERSAMPLING, size[1] * _SUPERSAMPLING
    image = background.resize(canvas_size, Image.Resampling.BICUBIC)
    canvas, annotations = ImageDraw.Draw(image), []
    occupied_circles: list[tuple[np.ndarray, float]] = []
    for _ in range(generator.integers(3, 9)):
        radius = generator.uniform(0.07, 0.2) * min(size)
        centre = generator.uniform(1.1 * radius, np.array(size) - 1.1 * radius)
        if any(np.hypot(*(centre - c)) < 0.9 * (radius + r) for c, r in occupied_circles):
            continue
        occupied_circles.append((centre, radius))
        class_index = int(generator.integers(len(_VERTEX_RADII_BY_CLASS)))
        vertex_radii = radius * np.array(list(_VERTEX_RADII_BY_CLASS.values())[class_index])
        angles = np.linspace(0, 2 * np.pi, len(vertex_radii), endpoint=False)
        angles += generator.uniform(0, 2 * np.pi)
        vertices = centre + vertex_radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
        colour = tuple(generator.integers(110, 256, 3).tolist())
        canvas.polygon((vertices * _SUPERSAMPLING).ravel().tolist(), fill=colour)
        box = np.concatenate([vertices.min(0), np.ptp(vertices, axis=0)]).round(2).tolist()
        polygon = vertices.ravel().round(2).tolist()
        annotations.append({"category_id": class_index + 1, "bbox": box, "segmentation": [polygon]})
    return image.reduce(_SUPERSAMPLING), annotations
