"""Images as fixed cameras, scanners and photographers take them, with YOLO labels."""

import numpy as np
from PIL import Image, ImageDraw
from samples import write

WIDTH, HEIGHT = 320, 240
PART_BOX = 130, 90, 190, 150
FIELD_BOXES = [(100, 30 + 40 * row, 240, 52 + 40 * row) for row in range(4)]


def draw_texture(seed):
    """Return multi-scale noise, whose spectrum resembles that of a natural image."""
    generator = np.random.default_rng(seed)
    grids = (generator.integers(0, 200, (side, side, 3), np.uint8) for side in (4, 12, 40))
    layers = [Image.fromarray(grid).resize((200, 150), Image.Resampling.BICUBIC) for grid in grids]
    return Image.fromarray(np.mean(layers, 0).astype(np.uint8))


def draw_board(seed):
    """Return a circuit board of 120 random rectangles."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", (WIDTH, HEIGHT), (20, 90, 40))
    for _ in range(120):
        x, y, width, height = rng.integers((0, 0, 3, 3), (WIDTH, HEIGHT, 40, 40)).tolist()
        color = tuple(rng.integers(30, 220, 3).tolist())
        ImageDraw.Draw(image).rectangle((x, y, x + width, y + height), color)
    return image


def add_sensor_noise(image, seed, gain=1.0):
    noise = np.random.default_rng(seed).normal(0, 2, np.shape(image))
    return Image.fromarray((np.asarray(image) * gain + noise).clip(0, 255).astype(np.uint8))


def draw_defective_board(board_seed, seed):
    """Return an exposure of a board with a defect at a random position, and its objects."""
    image = draw_board(board_seed)
    x, y, side = np.random.default_rng(seed).integers((5, 5, 12), (290, 210, 24)).tolist()
    ImageDraw.Draw(image).ellipse(box := (x, y, x + side, y + side), "black")
    return add_sensor_noise(image, seed), [(0, box)]


def draw_fixture(seed, color="lime", label=0, gain=1.0):
    """Return an exposure of one fixture with a part of `color`, and its objects."""
    image = draw_board(0)
    ImageDraw.Draw(image).ellipse(PART_BOX, color)
    return add_sensor_noise(image, seed, gain), [(label, PART_BOX)]


def draw_form(template_seed, values):
    """Return a noise-free form with one of `values` in each field, and its objects."""
    image = Image.blend(draw_board(template_seed), Image.new("RGB", (WIDTH, HEIGHT), "white"), 0.7)
    for box, value in zip(FIELD_BOXES, values, strict=True):
        ImageDraw.Draw(image).rectangle(box, "white")
        ImageDraw.Draw(image).text((box[0] + 4, box[1] + 3), str(value), "black", font_size=14)
    return image, [(0, box) for box in FIELD_BOXES]


def transpose_example(image, objects, method):
    """Apply a Pillow transposition to `image` and to the boxes of `objects`."""

    def transpose_box(box):
        mask = Image.new("L", image.size)
        mask.paste(255, box)
        return mask.transpose(method).getbbox()

    return image.transpose(method), [(label, transpose_box(box)) for label, box in objects]


def write_example(path, image, objects, scale=1, **options):
    """Save `image`, resized by `scale`, and a YOLO file for `objects`: (class index, XYXY box)."""
    width, height = image.size
    rows = [
        f"{label} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
        f"{(x2 - x1) / width} {(y2 - y1) / height}\n"
        for label, (x1, y1, x2, y2) in objects
    ]
    write(path.with_suffix(".txt"), "".join(rows))
    image.resize((round(width * scale), round(height * scale))).save(path, **options)
