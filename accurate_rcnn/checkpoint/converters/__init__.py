"""Converters for other programs' weights files. To support a format, add one to `_CONVERTERS`."""

from .base import Conversion, Converter, WeightsFile
from .imagenet import convert_imagenet_weights
from .stock import convert_stock_detector

_CONVERTERS: list[Converter] = [convert_stock_detector, convert_imagenet_weights]


def convert_weights(file: WeightsFile) -> Conversion | None:
    """Return the result of the first converter that recognises `file`, or None."""
    return next(filter(None, (convert(file) for convert in _CONVERTERS)), None)
