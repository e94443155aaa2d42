"""Mask images: one per input image with a pixel value per object, or one per object."""

from collections.abc import Iterator

import numpy as np

from ...images.decoding import read_label_image
from ...masks import Patch
from ...paths import get_directory, get_stem, infer_split, normalize_name
from ..file_index import MASK_DIRECTORY, MASK_NAME_SUFFIX, FileIndex
from .geometry import build_mask
from .labels import DEFAULT_CLASS, Entry, Labels

_VOC_BOUNDARY = 255


def read_mask_images(file_index: FileIndex) -> Labels:
    """Return an entry for each image that `file_index.masks` labels."""
    labels, entries = Labels("Mask image"), dict[str, Entry]()
    image_directories = {x for path in file_index.images for x in get_directory(path).split("/")}
    contains_stem = file_index.name_index.contains_stem
    for path in file_index.masks:
        # The values in VOC's SegmentationClass are classes, not objects.
        if "segmentationclass" in normalize_name(get_directory(path)):
            continue
        components, name = get_directory(path).split("/"), get_stem(path)
        name = name if contains_stem(path) else MASK_NAME_SUFFIX.sub("", name)
        # As in ID/masks/*.png and masks/ID/*.png
        if is_single_object := not contains_stem(f"{name}.png"):
            name = next((x for x in reversed(components) if contains_stem(f"{x}.png")), name)
        # As in masks/CLASS/NAME.png
        has_class = not (
            MASK_DIRECTORY.fullmatch(normalize_name(components[-1]))
            or infer_split(components[-1])
            or components[-1] in (name, *image_directories)
        )
        key = "/".join([*components[: -1 if has_class else None], name])
        entry = entries.setdefault(key, Entry(path, [name]))
        with entry.catch_parse_errors():
            values = read_label_image(file_index.root / path)
            if entry.size not in (None, values.shape[::-1]):
                raise ValueError(f"{path} differs in size from {entry.source}")
            entry.set_stated_size(*values.shape[::-1])
            for patch in _find_objects(values, is_single_object):
                label = labels.register_class(components[-1] if has_class else DEFAULT_CLASS)
                entry.add_annotation(label, *build_mask(patch, entry.size))
    labels.entries = list(entries.values())
    return labels


def _find_objects(values: np.ndarray, is_single_object: bool) -> Iterator[Patch]:
    """Yield the objects in `values` [H, W]. 0 is background; binary masks split by region."""
    from scipy import ndimage

    ids = np.unique(values[values != 0])
    if is_single_object:
        indices = (values != 0).astype(np.int32)
    elif len(ids) == 1 and ids[0] in (0xFF, 0xFFFF, 0xFFFFFF):
        indices = ndimage.label(values, np.ones((3, 3)))[0]
    else:
        has_boundary = len(ids) < 200 and ids.tolist() == [*range(1, len(ids)), _VOC_BOUNDARY]
        is_object = (values != 0) & ~(has_boundary & (values == _VOC_BOUNDARY))
        indices = (np.searchsorted(ids, values) + 1) * is_object
    for index, (rows, columns) in enumerate(ndimage.find_objects(indices), 1):
        yield Patch(columns.start, rows.start, indices[rows, columns] == index)
