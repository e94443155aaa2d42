"""Conversion of the Python values that a `Detector` accepts to RGB pixels and to `Input`s."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import IO, Any

import numpy as np
from PIL import Image
from torch import Tensor

from ...data.images.decoding import convert_to_rgb, read_first_page, read_image
from ...data.images.pixel_range import convert_to_8_bits
from ...errors import UserError
from .inputs import MEMORY_NAME, Input, build_camera_input, find_inputs

ImageSource = str | os.PathLike | bytes | IO[bytes] | np.ndarray | Image.Image | Tensor
_BYTES_TYPES = bytes | bytearray | memoryview
# Interpolation may undershoot 0 slightly, and normalisation by far more.
_MIN_TENSOR_VALUE = -0.5


def is_collection(source: Any) -> bool:
    """Return whether `source` is an iterable of sources. A 4-dimensional tensor is one."""
    if isinstance(source, Tensor):
        return source.ndim == 4
    is_single = isinstance(source, str | _BYTES_TYPES | np.ndarray | Mapping | Input)
    return isinstance(source, Iterable) and not is_single and not hasattr(source, "read")


def expand_source(source: Any, pixel_range: Sequence[float]) -> Iterator[Input]:
    """Yield the inputs in `source`, the argument of `Detector.predict`, in order."""
    if isinstance(source, Integral) and not isinstance(source, bool):
        yield build_camera_input(int(source))
    else:
        yield from _expand_images(source, pixel_range)


def _expand_images(source: Any, pixel_range: Sequence[float]) -> Iterator[Input]:
    if isinstance(source, Input):
        yield source
    elif is_collection(source):
        for element in source:
            yield from _expand_images(element, pixel_range)
    elif isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        yield from find_inputs([path]) if os.path.isdir(path) else [Input(path, path)]
    elif (content := _read_content(source)) is not None:
        yield Input("", "", content)
    else:
        # A result keeps its pixels, and the caller may reuse the buffer for the next frame.
        source = source.copy() if isinstance(source, np.ndarray) else source
        yield Input("", "", load_rgb(source, pixel_range))


def load_rgb(source: ImageSource, pixel_range: Sequence[float]) -> np.ndarray:
    """Return one image as uint8 [H, W, 3], RGB. For an array, the result may be a view.

    Args:
        source: a path, an encoded image as bytes or a binary file object, a Pillow image,
            a BGR array [H, W, C] or an RGB Tensor[C, H, W]. C is 1, 3 or 4, or is absent.
        pixel_range: `INPUT.PIXEL_RANGE`, for images of more than 8 bits.
    """
    if isinstance(source, str | os.PathLike):
        return read_image(os.fspath(source), pixel_range=pixel_range)
    if isinstance(source, Image.Image):
        return convert_to_rgb(source, pixel_range)
    if (content := _read_content(source)) is not None:
        return read_first_page(MEMORY_NAME, pixel_range=pixel_range, content=content)[0]
    pixels = _convert_tensor(source) if isinstance(source, Tensor) else source
    if (
        not isinstance(pixels, np.ndarray)
        or pixels.dtype.kind not in "biuf"
        or not pixels.size
        or pixels.ndim < 2
        or pixels.shape[2:] not in ((), (1,), (3,), (4,))
    ):
        raise UserError(
            "An image is a path, bytes, a binary file object, a Pillow image, a BGR array of "
            "[height, width, 3] or an RGB tensor of [3, height, width]; "
            f"got {type(source).__name__} {list(getattr(source, 'shape', ()))}."
        )
    if isinstance(source, Tensor) and not pixel_range and pixels.min() < _MIN_TENSOR_VALUE:
        raise UserError(
            f"The tensor's minimum is {pixels.min():.2f}. Pass values from 0 to 1 or from 0 to "
            "255, since the detector normalises them itself."
        )
    pixels = np.atleast_3d(pixels)
    channels = slice(3) if isinstance(source, Tensor) else slice(2, None, -1)
    pixels = pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[:, :, channels]
    return convert_to_8_bits(pixels, pixel_range)


def _convert_tensor(tensor: Tensor) -> np.ndarray:
    """Return a copy on the host, with the channels last."""
    tensor = tensor.float() if tensor.is_floating_point() else tensor  # numpy has no bf16
    return (tensor.permute(1, 2, 0) if tensor.ndim == 3 else tensor).numpy(force=True).copy()


def _read_content(source: Any) -> bytes | None:
    """Return the bytes of `source` if it is an encoded image."""
    if not hasattr(source, "read"):
        return bytes(source) if isinstance(source, _BYTES_TYPES) else None
    if not isinstance(source.read(0), _BYTES_TYPES):
        raise UserError('The file object is in text mode. Open it with the mode "rb".')
    return bytes(source.read())
