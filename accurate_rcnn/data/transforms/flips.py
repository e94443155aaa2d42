"""Detection of classes that a horizontal flip would turn into other classes."""

import re
from collections import Counter, defaultdict
from contextlib import suppress

import numpy as np
from PIL import Image

from ...errors import UserError
from ..images.decoding import read_record_image
from ..records import Record, get_training_annotations

_SIDE_WORDS = {"left", "right", "lh", "rh", "cw", "ccw", "clockwise", "east", "west"}
_MIRRORED_NAMES = [("b", "d"), ("p", "q"), ("(", ")"), ("<", ">")]
_MAX_IMAGE_COUNT, _MAX_CROP_COUNT, _MIN_CROP_COUNT = 300, 30, 5
_CROP_SIDE = 12
# The fraction of a class's crops whose nearest neighbour a flip must move to one other class.
_MIN_SWAPPED_FRACTION = 0.6


def find_mirrored_classes(records: list[Record], class_names: list[str]) -> tuple[str, ...]:
    """Find classes that a horizontal flip changes, by name or else by comparing crops.

    Args:
        records: the training records, of which a sample is decoded.
        class_names: indexed by `category_id`.

    Returns:
        The names of the first such class or group of classes, or () if there is none.
    """
    for name in class_names:
        words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
        if not words.isdisjoint(_SIDE_WORDS):
            return (name,)
    names_by_base = defaultdict(list)
    for name in class_names:
        names_by_base[re.sub(r"(?<![a-z])[lr](?![a-z])", "", name.lower())].append(name)
    mirrored_pairs = [pair for pair in _MIRRORED_NAMES if set(pair) <= set(class_names)]
    pairs = [*names_by_base.values(), *mirrored_pairs]
    if pair := next((names for names in pairs if len(set(map(str.lower, names))) > 1), None):
        return tuple(pair)
    if len(class_names) < 2:
        return ()
    return tuple(class_names[label] for label in _compare_crops(*_sample_crops(records)))


def _sample_crops(records: list[Record]) -> tuple[np.ndarray, np.ndarray]:
    crops, labels, counts = [], [], Counter[int]()
    for index in np.random.default_rng(0).permutation(len(records))[:_MAX_IMAGE_COUNT]:
        record = records[index]
        annotations = get_training_annotations(record)
        annotations = [x for x in annotations if counts[x["category_id"]] < _MAX_CROP_COUNT]
        if not annotations:
            continue
        with suppress(UserError):  # training reports an image that has become unreadable
            shrink = 4 if min(record["width"], record["height"]) > 1600 else 1
            pixels = read_record_image(record, shrink=shrink)
            image, scale = Image.fromarray(pixels), pixels.shape[1] / record["width"]
            for annotation in annotations[:_MIN_CROP_COUNT]:
                box = np.clip(np.multiply(annotation["bbox"], scale), 0, image.size * 2)
                crop = image.resize((_CROP_SIDE,) * 2, Image.Resampling.BOX, tuple(box.tolist()))
                crops.append(np.asarray(crop.convert("L")))
                labels.append(annotation["category_id"])
                counts[labels[-1]] += 1
    return np.array(crops, np.float32).reshape(-1, _CROP_SIDE, _CROP_SIDE), np.array(labels)


def _compare_crops(crops: np.ndarray, labels: np.ndarray) -> tuple[int, ...]:
    """Return (a, b) if flipped crops of label a are nearest to crops of label b, else ()."""
    if not len(crops):
        return ()
    crops = crops - crops.mean((1, 2), keepdims=True)
    crops /= np.linalg.norm(crops, axis=(1, 2), keepdims=True).clip(min=1)
    vectors = crops.reshape(len(crops), -1)
    # The absolute value, so that an object may be lighter or darker than its background.
    similarities = np.abs([vectors, crops[:, :, ::-1].reshape(len(crops), -1)] @ vectors.T)
    similarities[:, np.eye(len(crops), dtype=bool)] = -1
    neighbours, flipped_neighbours = labels[similarities.argmax(2)]
    distances, flipped_distances = 1 - similarities.max(2)
    # A flipped crop that resembles nothing has a nearest neighbour too.
    is_close = flipped_distances <= 2 * distances + 0.02
    is_swapped = (neighbours == labels) & (flipped_neighbours != labels) & is_close
    counts = Counter(labels.tolist())
    swaps = Counter(zip(labels[is_swapped].tolist(), flipped_neighbours[is_swapped].tolist()))
    for pair, count in swaps.most_common():
        if count >= max(_MIN_SWAPPED_FRACTION * counts[pair[0]], _MIN_CROP_COUNT):
            return pair
    return ()
