"""Image decoding. Every image file is read here, as upright 8-bit RGB."""

import base64
import hashlib
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ...errors import UserError
from ...utils.files import read_bytes, read_json
from ..limits import MAX_ASPECT_RATIO, MAX_IMAGE_BYTES, MAX_LABELME_FILE_BYTES, MAX_PIXELS
from .fingerprints import THUMBNAIL_SIDE, compute_fingerprint
from .pixel_range import PixelRange, choose_range, convert_to_8_bits, measure_range

# Excludes formats such as EPS, which Pillow decodes by running external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageInfo(NamedTuple):
    width: int  # upright
    height: int
    orientation: int  # the EXIF value; 5 to 8 swap the stored width and height
    digest: str
    fingerprint: bytes
    preview: bytes
    encoding: int
    value_range: PixelRange | None  # of an image with more than 8 bits
    warning: str  # a message about ignored pages or an ignored alpha channel, or ""


def read_image(path: str | Path, shrink: int = 1, pixel_range: Sequence[float] = ()) -> np.ndarray:
    """Decode the first page of an image file and apply its EXIF orientation.

    Args:
        path: an image file, or a LabelMe file with `imageData`.
        shrink: 2, 4 or 8 downscales a JPEG by up to that factor while decoding.
        pixel_range: the values for black and white in an image with more than 8 bits.

    Returns:
        uint8 RGB [H, W, 3].
    """
    return read_first_page(path, shrink, pixel_range)[0]


def read_record_image(
    record: Any, pixel_range: Sequence[float] | None = None, shrink: int = 1
) -> np.ndarray:
    """Decode the image of `record`, and verify the record's `width` and `height`.

    Args:
        record: a dataset dict with `file_name`.
        pixel_range: as in `read_image`. None uses the record's `pixel_range`.
        shrink: as in `read_image`.

    Returns:
        uint8 RGB [H, W, 3].
    """
    pixel_range = record.get("pixel_range", ()) if pixel_range is None else pixel_range
    pixels = read_image(record["file_name"], shrink, pixel_range)
    size = pixels.shape[:2]
    height, width = record.get("height") or size[0], record.get("width") or size[1]
    if size not in ((height, width), (-(-height // shrink), -(-width // shrink))):
        raise UserError(f"{record['file_name']} is not {width}x{height}, as its labels state.")
    return pixels


def read_first_page(
    path: str | Path,
    shrink: int = 1,
    pixel_range: Sequence[float] = (),
    content: bytes | None = None,
) -> tuple[np.ndarray, int]:
    """Return the result of `read_image`, and the file's number of pages or frames.

    With `content`, the encoded image, `path` is only its name in error messages.
    """
    with _open_image(path, content) as (image, content):
        if shrink > 1:
            image.draft(None, (max(image.width // shrink, 1), max(image.height // shrink, 1)))
        page_count = _count_pages(image)
        return convert_to_rgb(image, pixel_range, content), page_count


def convert_to_rgb(
    image: Image.Image, pixel_range: Sequence[float] = (), content: bytes = b""
) -> np.ndarray:
    """Convert an open image to upright 8-bit RGB.

    Args:
        image: a Pillow image of any mode.
        pixel_range: as in `read_image`.
        content: the file's bytes. Without them, 16-bit colour keeps only its high byte.

    Returns:
        uint8 RGB [H, W, 3].
    """
    values = _load_high_depth_values(image, content)
    orientation = _get_orientation(image)
    if values is not None:
        image = Image.fromarray(convert_to_8_bits(values, pixel_range))
    elif image.has_transparency_data:
        image = _flatten_alpha(image.convert("RGBA"))[0]
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(
        image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation]) if orientation > 1 else image
    )


def probe_image(path: str | Path) -> ImageInfo:
    """Verify that `path` decodes, at reduced size if possible, and return its `ImageInfo`."""
    with _open_image(path) as (image, content):
        size, page_count, warning = image.size, _count_pages(image), ""
        encoding = zlib.crc32(f"{image.format}{getattr(image, 'quantization', '')}".encode())
        draft = image.draft("L", (2 * THUMBNAIL_SIDE,) * 2)
        values = _load_high_depth_values(image, content)
        orientation = _get_orientation(image)
        # Pillow applies a TIFF's orientation while loading it.
        width, height = (size if draft else image.size)[:: -1 if orientation >= 5 else 1]
        value_range = None if values is None else measure_range(values)
        if values is not None and value_range:
            image = Image.fromarray(convert_to_8_bits(values, choose_range([value_range])))
        elif image.has_transparency_data:
            image, is_alpha_dropped = _flatten_alpha(image.convert("RGBA"))
            warning = "Its alpha channel is not read." * is_alpha_dropped
        if page_count > 1:
            warning = describe_unread_pages(page_count)
        digest = hashlib.sha256(content).hexdigest()[:16]
        thumbnail = _compute_thumbnail(image, draft[1] if draft else None)
        fingerprint = compute_fingerprint(np.asarray(thumbnail), digest)
        preview = thumbnail.reduce(THUMBNAIL_SIDE // 16).convert("L").tobytes()
    return ImageInfo(
        width, height, orientation, digest, fingerprint, preview, encoding, value_range, warning
    )


def read_resaved_image(path: str | Path) -> np.ndarray:
    """As `read_image`, after a JPEG is encoded again with its own quantization tables."""
    with _open_image(path) as (image, content):
        if image.format == "JPEG":
            image.save(buffer := io.BytesIO(), "JPEG", quality="keep", exif=image.getexif())
            content = buffer.getvalue()
    return read_first_page(path, content=content)[0]


def has_float_pixels(path: str | Path) -> bool:
    with _open_image(path) as (image, _):
        return image.mode == "F"


def read_label_image(path: str | Path) -> np.ndarray:
    """Return int64 [H, W] with one value for each index or colour."""
    with _open_image(path) as (image, _):
        values = np.asarray(image if len(image.getbands()) == 1 else image.convert("RGB"))
    return values.astype(np.int64) if values.ndim == 2 else values @ np.array([1 << 16, 1 << 8, 1])


def is_label_image(path: str | Path) -> bool:
    """Return whether over 80% of the pixels equal their left neighbour, as in a mask image."""
    try:
        values = read_label_image(path)
    except UserError:
        return False
    return bool((values[:, 1:] == values[:, :-1]).sum() > 0.8 * values.size)


def describe_unread_pages(page_count: int) -> str:
    return (
        f"It has {page_count:,} pages or frames, and the {page_count - 1:,} after the first are "
        "not read. Save each as a separate image."
    )


def _compute_thumbnail(image: Image.Image, box: Any) -> Image.Image:
    image = image if image.mode == "L" else image.convert("L")
    if (factor := min(image.size) // (8 * THUMBNAIL_SIDE)) > 1:
        box = tuple(value / factor for value in box or (0, 0, *image.size))
        image = image.reduce(factor)
    return image.convert("F").resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR, box)


def _count_pages(image: Image.Image) -> int:
    """Return the page count, without the previews in MPO files and TIFF pyramids."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return 1
    size = image.size
    image.seek(1)
    is_pyramid = image.width < size[0] and image.height < size[1]
    image.seek(0)
    return 1 if is_pyramid else getattr(image, "n_frames", 1)


def _flatten_alpha(image: Image.Image) -> tuple[Image.Image, bool]:
    """Return an RGBA `image` as RGB, and whether its alpha channel was discarded.

    A drawing or a cut-out is composited on white, or on black if it is light itself. If the colours
    under the transparent pixels vary, alpha is a fourth band or a mask, and is discarded.
    """
    pixels = np.asarray(image)
    colours, alpha = pixels[:, :, :3], pixels[:, :, 3]
    if alpha.min() == 255:
        return image.convert("RGB"), False
    is_transparent = alpha == 0
    transparent_colours = colours[is_transparent]
    is_binary = (is_transparent | (alpha == 255)).mean() > 0.5
    if not (is_binary and alpha.any() and (transparent_colours == transparent_colours[:1]).all()):
        return image.convert("RGB"), True
    is_light = colours[~is_transparent].mean() > 127
    background = Image.new("RGB", image.size, "black" if is_light else "white")
    background.paste(image, mask=image)
    return background, False


def _load_high_depth_values(image: Image.Image, content: bytes) -> np.ndarray | None:
    """Load `image`, and return its values if they have more than 8 bits."""
    if content and _has_16_bit_colour(image):
        return _decode_16_bit_colour(content)
    image.load()
    return np.asarray(image) if image.mode.startswith(("I", "F")) else None


@contextmanager
def _open_image(
    path: str | Path, content: bytes | None = None
) -> Iterator[tuple[Image.Image, bytes]]:
    if content is None and str(path).lower().endswith(".json"):
        content = _read_embedded_image(Path(path))
    elif content is None:
        content = read_bytes(Path(path), MAX_IMAGE_BYTES)
    limit_message = f"{path} has more than the limit of {MAX_PIXELS:,} pixels."
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(limit_message)
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise UserError(f"{path} is more than {MAX_ASPECT_RATIO} times as long as wide.")
            yield image, content
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(limit_message) from None
    except UnidentifiedImageError:
        raise UserError(f"{path} is not an image." if content else f"{path} is empty.") from None
    except Exception as error:  # decoders raise many types on damaged files
        raise UserError(f"{path} cannot be decoded: {error}.") from None


def _read_embedded_image(path: Path) -> bytes:
    """Return the image within a LabelMe file."""
    content = read_json(path, MAX_LABELME_FILE_BYTES)
    try:
        return base64.b64decode(content["imageData"])
    except (ValueError, TypeError, KeyError):
        raise UserError(f"{path} is not an image, and has none in `imageData`.") from None


def _get_orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except SyntaxError:  # Pillow's error for a malformed block, which leaves the pixels intact
        return 1
    return value if value in _TRANSPOSE_BY_ORIENTATION else 1


def _has_16_bit_colour(image: Image.Image) -> bool:
    layout = str(image.tile[0].args) if getattr(image, "tile", None) else ""  # type: ignore[attr-defined]
    return image.format in ("PNG", "TIFF") and image.mode.startswith("RGB") and ";16" in layout


def _decode_16_bit_colour(content: bytes) -> np.ndarray:
    """Return uint16 [H, W, 3]. Pillow keeps only the high byte, so 12 bits look nearly black."""
    import av

    with av.open(io.BytesIO(content), "r") as container:
        return next(container.decode(video=0)).to_ndarray(format="rgb48le")
