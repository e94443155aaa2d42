"""Drawing of boxes, masks, keypoints and class names on an image."""

import colorsys
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import ft2font
from PIL import Image, ImageDraw, ImageFont

from ..errors import escape_control_characters
from .objects import Detection

_DEFAULT_FONT = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


def get_class_colour(label: int) -> tuple[int, int, int]:
    """Return a bright RGB colour for `label`. Consecutive hues differ by the golden angle."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + label * 0.381966) % 1, 0.65, 1)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_detections(
    pixels: np.ndarray, detections: list[Detection], class_names: list[str]
) -> Image.Image:
    """Draw `detections` on a copy of an image.

    Args:
        pixels: uint8 [H, W, 3], RGB.
        detections: in the image's coordinates, by descending score.
        class_names: by label. A name that no installed font covers is drawn as its label.

    Returns:
        An RGB image of the same size.
    """
    image = Image.fromarray(pixels)
    for detection in detections:
        if detection.mask and detection.mask.pixels.size:
            tint = Image.fromarray(detection.mask.pixels.astype(np.uint8) * 100)
            image.paste(
                get_class_colour(detection.label), (detection.mask.x, detection.mask.y), tint
            )
    image_draw = ImageDraw.Draw(image)
    size = min(max(round(max(image.size) / 60), 10), 32)
    for detection in reversed(detections):  # the highest score last, so that it is on top
        colour = get_class_colour(detection.label)
        image_draw.rectangle(detection.box, outline=colour, width=max(size // 6, 1))
        for x, y, _ in detection.keypoints or ():
            image_draw.circle((x, y), size / 5, colour)
        name = escape_control_characters(class_names[detection.label])[:40]
        if (font_file := _find_font(name)) is None:
            name, font_file = f"class {detection.label}", _DEFAULT_FONT
        text = name if detection.score is None else f"{name} {detection.score:.2f}"
        font = _load_font(font_file, size)
        width = font.getlength(text) + 4
        x, y = (
            max(min(detection.box[0], image.width - width), 0),
            max(detection.box[1] - size - 3, 0),
        )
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
