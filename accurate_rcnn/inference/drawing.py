"""Drawing of boxes, masks, keypoints and class names on an image."""

import colorsys
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import ft2font
from PIL import Image, ImageDraw, ImageFont

from ..errors import escape_control_characters
from ..evaluation.detections import Detections
from ..ops.geometry import get_geometry

_DEFAULT_FONT = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


def get_class_colour(label: int) -> tuple[int, int, int]:
    """Return a bright RGB colour for `label`. Consecutive hues differ by the golden angle."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + label * 0.381966) % 1, 0.65, 1)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_detections(
    pixels: np.ndarray, detections: Detections, class_names: list[str]
) -> Image.Image:
    """Draw `detections` on a copy of an image.

    Args:
        pixels: uint8 [H, W, 3], RGB.
        detections: in the image's coordinates, with box-local masks.
        class_names: by label. A name that no installed font covers is drawn as its label.

    Returns:
        An RGB image of the same size.
    """
    image, geometry = Image.fromarray(pixels), get_geometry(detections.boxes)
    labels, bounds = detections.labels.tolist(), geometry.get_bounds(detections.boxes).tolist()
    for label, mask in zip(labels, detections.masks or ()):
        if mask and mask.pixels.size:
            tint = Image.fromarray(mask.pixels.astype(np.uint8) * 100)
            image.paste(get_class_colour(label), (mask.x, mask.y), tint)
    image_draw = ImageDraw.Draw(image)
    size = min(max(round(max(image.size) / 60), 10), 32)
    for index in reversed(range(len(labels))):  # the highest score last, so that it is on top
        label, score, box = labels[index], detections.scores[index], detections.boxes[index]
        colour = get_class_colour(label)
        geometry.draw_outline(image_draw, box.tolist(), outline=colour, width=max(size // 6, 1))
        for x, y, _ in () if detections.keypoints is None else detections.keypoints[index].tolist():
            image_draw.circle((x, y), size / 5, colour)
        name = escape_control_characters(class_names[label])[:40]
        if (font_file := _find_font(name)) is None:
            name, font_file = f"class {label}", _DEFAULT_FONT
        text = name if np.isnan(score) else f"{name} {score:.2f}"
        font = _load_font(font_file, size)
        width = font.getlength(text) + 4
        left, top = bounds[index][:2]
        x, y = max(min(left, image.width - width), 0), max(top - size - 3, 0)
        image_draw.rectangle((x, y, x + width, y + size + 3), fill=colour)
        image_draw.text((x + 2, y + size / 2 + 2), text, fill="black", font=font, anchor="lm")
    return image


@lru_cache(maxsize=16)
def _load_font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@cache
def _find_font(text: str) -> str | None:
    """Return the path of an installed font with a glyph for every character of `text`, or None."""

    def has_all_glyphs(file: str) -> bool:
        try:
            font = ft2font.FT2Font(file)
        except (OSError, RuntimeError):
            return False
        return font.scalable and all(font.get_char_index(ord(character)) for character in text)

    if has_all_glyphs(_DEFAULT_FONT):
        return _DEFAULT_FONT
    from matplotlib import font_manager  # slow on its first use

    return next(filter(has_all_glyphs, sorted(font_manager.findSystemFonts())), None)
