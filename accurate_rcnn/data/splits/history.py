"""What a checkpoint records about its data, and recognition of its training images from that."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...errors import UserError
from ..images.decoding import read_record_image
from ..images.fingerprints import compute_layout, iterate_matches, orient_array, stack_fingerprints
from ..prefetch import CPU_COUNT, map_prefetched
from ..records import Record, Split, get_training_annotations

# The fields of an image's key. Keys of version 0.4.0 end after the layout.
_DIGEST, _FINGERPRINT, _LAYOUT = slice(0, 8), slice(8, 58), slice(58, 66)
_CLASSES, _OBJECT_PIXELS = slice(66, 70), slice(70, 134)
KEY_SIZE = _OBJECT_PIXELS.stop
_LAYOUT_SCALE, _LAYOUT_TOLERANCE = 2**15, 0.002
_CROP_SIDE = 8
_MIN_DECODED_OBJECT_SIDE = 64
_CROP_TOLERANCE = 10  # in grey levels; covers a JPEG of quality 40 for one object of 20 pixels


class History(NamedTuple):
    """The images that a checkpoint was validated and trained on, and its `--classes`."""

    held_out: Collection[str] = ()  # the digests of its held-out images
    trained_on: np.ndarray = np.zeros((0, KEY_SIZE), np.uint8)  # see `compute_image_keys`
    classes: Sequence[str] = ()  # the value of DATASETS.CLASSES

    def get_trained_digests(self) -> set[str]:
        return {key[_DIGEST].tobytes().hex() for key in self.trained_on}

    def find_trained(self, records: list[Record], classes: list[str]) -> np.ndarray:
        """Find the images that the model was trained on.

        An image counts if the file is identical. Otherwise its fingerprint, boxes, classes and
        objects' pixels must match one training image, and neither may match any other image:
        several matches are exposures from a fixed camera.

        Args:
            records: the images to look up.
            classes: the class names of `records`.

        Returns:
            bool [N]
        """
        digests = self.get_trained_digests()
        is_trained = np.array([_get_digest(record) in digests for record in records], bool)
        pairs = [
            (row, indices[0])
            for row, indices in self._iterate_similar(records)
            if len(indices) == 1 and not is_trained[row]
        ]
        counts = Counter(index for _, index in pairs)
        for row, index in pairs:
            is_trained[row] = counts[index] == 1 and _have_same_objects(
                records[row], classes, self.trained_on[index]
            )
        return is_trained

    def count_trained(self, split: Split) -> int | None:
        """Return how many images of `split` the model was trained on, or None if unknown."""
        if not len(self.trained_on):
            return None
        return int(self.find_trained(split.records, split.classes).sum())

    def find_similar(self, records: list[Record]) -> np.ndarray:
        """Return bool [N]: whether an image has the fingerprint and boxes of a training image."""
        rows = [row for row, _ in self._iterate_similar(records)]
        return np.isin(np.arange(len(records)), rows)

    def _iterate_similar(self, records: list[Record]) -> Iterator[tuple[int, np.ndarray]]:
        if not all("fingerprint" in record for record in records):
            return
        layouts = self.trained_on[:, _LAYOUT].copy().view("<u2") / _LAYOUT_SCALE
        fingerprints = stack_fingerprints(records), self.trained_on[:, _FINGERPRINT]
        for row, indices in iterate_matches(*fingerprints):
            distances = np.abs(layouts[indices] - compute_layout(records[row])).max(1)
            if len(indices := indices[distances <= _LAYOUT_TOLERANCE]):
                yield row, indices


NO_HISTORY = History()


def compute_image_keys(splits: Iterable[Split]) -> np.ndarray:
    """Return uint8 [N, KEY_SIZE] for the images of `splits`, which are decoded for it.

    A key has the file's digest, the fingerprint, the box layout, a hash of the classes, and the
    mean of the objects' 8x8 crops. The key of an image that was not opened matches only its path.
    """
    pairs = [(record, split.classes) for split in splits for record in split.records]
    keys = [_compute_key(*pair) for pair in pairs if "fingerprint" not in pair[0]]
    opened_pairs = (pair for pair in pairs if "fingerprint" in pair[0])
    keys += map_prefetched(lambda pair: _compute_key(*pair), opened_pairs, CPU_COUNT)
    return np.frombuffer(b"".join(keys), np.uint8).reshape(-1, KEY_SIZE)


def merge_image_keys(*key_arrays: np.ndarray) -> np.ndarray:
    """Concatenate uint8 [N, <= KEY_SIZE] keys, padded with zeros. Each digest's first key stays."""
    keys = np.concatenate([np.pad(x, [(0, 0), (0, KEY_SIZE - x.shape[1])]) for x in key_arrays])
    return keys[np.unique(keys[:, _DIGEST].copy().view("<u8")[:, 0], return_index=True)[1]]


def _get_digest(record: Record) -> str:
    return record.get("digest") or _hash_text(record["file_name"], _DIGEST.stop).hex()


def _hash_text(text: str, size: int) -> bytes:
    return hashlib.shake_128(text.encode(errors="replace")).digest(size)


def _compute_key(record: Record, classes: list[str]) -> bytes:
    if "fingerprint" not in record:
        return _hash_text(record["file_name"], KEY_SIZE)
    layout = (np.array(compute_layout(record)) * _LAYOUT_SCALE).round().astype("<u2")
    key = bytes.fromhex(record["digest"]) + record["fingerprint"] + layout.tobytes()
    with suppress(UserError):  # the data loader reports an image that has become unreadable
        key += _hash_classes(record, classes) + _average_crops(record).tobytes()
    return key.ljust(KEY_SIZE, b"\0")


def _have_same_objects(record: Record, classes: list[str], key: np.ndarray) -> bool:
    object_count = len(get_training_annotations(record))
    if not object_count or key[_CLASSES].tobytes() != _hash_classes(record, classes):
        return False
    crop, expected = _average_crops(record).astype(int), key[_OBJECT_PIXELS].reshape(_CROP_SIDE, -1)
    difference = min(np.abs(orient_array(crop, x) - expected).max() for x in range(8))
    return difference <= max(_CROP_TOLERANCE / object_count**0.5, 2)


def _hash_classes(record: Record, classes: list[str]) -> bytes:
    names = sorted(classes[x["category_id"]].casefold() for x in get_training_annotations(record))
    return _hash_text("\n".join(names), _CLASSES.stop - _CLASSES.start)


def _average_crops(record: Record) -> np.ndarray:
    """Return uint8 [8, 8]: the mean luma of the objects, each resized to that size."""
    size = np.array([record["width"], record["height"]] * 2)
    boxes = np.array([x["bbox"] for x in get_training_annotations(record)]).reshape(-1, 4)
    if not len(boxes := boxes.clip(0, size)):
        return np.zeros((_CROP_SIDE,) * 2, np.uint8)
    max_shrink = (boxes[:, 2:] - boxes[:, :2]).min() / _MIN_DECODED_OBJECT_SIDE
    shrink = next(factor for factor in (8, 4, 2, 1) if factor <= max(max_shrink, 1))
    image = Image.fromarray(read_record_image(record, shrink=shrink)).convert("L")
    boxes = boxes / (shrink if image.width < record["width"] else 1)
    crops = [
        image.resize((_CROP_SIDE,) * 2, Image.Resampling.BILINEAR, tuple(box)) for box in boxes
    ]
    return np.array(crops).mean(0).round().astype(np.uint8)
