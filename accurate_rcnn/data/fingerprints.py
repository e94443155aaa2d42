"""Recognition of an image by its pixels, after re-encoding, resizing, mirroring or brightening.

A fingerprint is the signs of 20x20 DCT coefficients of a thumbnail's clipped detail. A flip negates
the odd frequencies and a transposition exchanges the axes, so one fingerprint serves all eight
orientations. The lowest frequencies are omitted, so the image cannot be reconstructed from it.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .records import Record, get_training_annotations

THUMBNAIL_SIDE = 48
_FREQUENCIES = np.arange(4, 24)
_BIT_COUNT = len(_FREQUENCIES) ** 2
# Unrelated images differ in at least 140 bits. Up to the first distance, which covers a JPEG
# of quality 40, images are copies regardless of labels. Up to the second, the boxes must match.
_MAX_CERTAIN_DISTANCE, _MAX_DISTANCE = 48, 112
_MIN_PREFILTER_AGREEMENT = 36  # of the 100 bits that no flip changes
# In grey levels. Clipping gives faint texture as much weight as a strong edge.
_MAX_DETAIL = 0.5
_CHUNK_SIZE = 64
# More matches than this suggest a fixed camera, so the objects must match too.
_MAX_UNCONFIRMED_MATCHES = 3
_LAYOUT_SCALE, _LAYOUT_TOLERANCE = 2**15, 0.002

_INDICES = np.arange(THUMBNAIL_SIDE)
_IS_NEIGHBOUR = np.abs(_INDICES[:, None] - _INDICES) <= 1
_BLUR = _IS_NEIGHBOUR / _IS_NEIGHBOUR.sum(1, keepdims=True)
_DCT = np.cos(np.pi * _FREQUENCIES[:, None] * (_INDICES + 0.5) / THUMBNAIL_SIDE)

# A row of `compute_image_keys`: the file's digest, the fingerprint, and the objects' layout.
_DIGEST, _FINGERPRINT, _LAYOUT = slice(0, 8), slice(8, 58), slice(58, 66)
KEY_SIZE = _LAYOUT.stop


class Copies(NamedTuple):
    """For each image of either set, the index of a copy in the other set, or -1."""

    trained_indices: np.ndarray
    scored_indices: np.ndarray


def compute_fingerprint(thumbnail: np.ndarray, digest: str) -> bytes:
    """Compute the perceptual hash of an image.

    Args:
        thumbnail: greyscale [48, 48], with values from 0 to 255.
        digest: the file's digest, which seeds the bits of a blank image.

    Returns:
        50 bytes: the packed signs of the 20x20 coefficients.
    """
    detail = thumbnail - _BLUR @ thumbnail @ _BLUR.T
    coefficients = (_DCT @ detail.clip(-_MAX_DETAIL, _MAX_DETAIL) @ _DCT.T).ravel()
    bits, is_zero = coefficients > 0, np.abs(coefficients) < 1e-2
    if is_zero.any():
        # Blank or symmetric images must not match each other by their zeros.
        seed = digest.encode() if is_zero.all() else thumbnail.tobytes()
        noise = np.frombuffer(hashlib.shake_128(seed).digest(_BIT_COUNT), np.uint8)
        bits = np.where(is_zero, noise > 127, bits)
    return np.packbits(bits).tobytes()


def compute_image_keys(records: Sequence[Record]) -> np.ndarray:
    """Return uint8 [N, KEY_SIZE]. A record whose image was not opened matches only its own path."""
    return np.frombuffer(b"".join(map(_compute_key, records)), np.uint8).reshape(-1, KEY_SIZE)


def _compute_key(record: Record) -> bytes:
    if "fingerprint" not in record:
        return hashlib.shake_128(record["file_name"].encode(errors="replace")).digest(KEY_SIZE)
    width, height, annotations = record["width"], record["height"], get_training_annotations(record)
    min_offset_sum = max_offset_sum = size_sum = 0.0
    for x1, y1, x2, y2 in (annotation["bbox"] for annotation in annotations):
        x, y = abs((x1 + x2) / width - 1) / 2, abs((y1 + y2) / height - 1) / 2
        min_offset_sum, max_offset_sum = min_offset_sum + min(x, y), max_offset_sum + max(x, y)
        size_sum += abs((x2 - x1) * (y2 - y1) / (width * height)) ** 0.5
    count = len(annotations)
    layout = [
        min(total / max(count, 1), 1) for total in (min_offset_sum, max_offset_sum, size_sum)
    ] + [count % 100 / 100]
    packed = b"".join(round(value * _LAYOUT_SCALE).to_bytes(2, "little") for value in layout)
    return bytes.fromhex(record["digest"]) + record["fingerprint"] + packed


def find_copies(scored_keys: np.ndarray, trained_keys: np.ndarray) -> Copies:
    """Find the images that occur in both sets, also when re-encoded, resized or flipped.

    Args:
        scored_keys: uint8 [N, KEY_SIZE] from `compute_image_keys`, of the evaluation images.
        trained_keys: uint8 [M, KEY_SIZE], of the training images.

    Returns:
        `trained_indices` [N] and `scored_indices` [M]: the index of a copy in the other set, or -1.
    """
    copies = Copies(np.full(len(scored_keys), -1), np.full(len(trained_keys), -1))
    (digests, layouts), (trained_digests, trained_layouts) = (
        (keys[:, _DIGEST].copy().view("<u8")[:, 0], keys[:, _LAYOUT].copy().view("<u2").T / 1.0)
        for keys in (scored_keys, trained_keys)
    )
    for row, columns, distances in iterate_matches(scored_keys, trained_keys):
        is_certain = trained_digests[columns] == digests[row]
        if len(columns) <= _MAX_UNCONFIRMED_MATCHES:
            is_certain |= distances <= _MAX_CERTAIN_DISTANCE
        candidates = columns
        for value, values in zip(layouts[:, row], trained_layouts):
            differences = np.abs(values[candidates] - value)
            candidates = candidates[differences <= _LAYOUT_TOLERANCE * _LAYOUT_SCALE]
        if len(columns := np.union1d(candidates, columns[is_certain])):
            copies.trained_indices[row], copies.scored_indices[columns] = columns[0], row
    return copies


def iterate_matches(
    keys: np.ndarray, other_keys: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Compare the fingerprints of two sets of images in all eight orientations.

    Args:
        keys: uint8 [N, KEY_SIZE] from `compute_image_keys`.
        other_keys: uint8 [M, KEY_SIZE].

    Returns:
        For each row of `keys` that has matches: its index, the indices [K] of the matches in
        `other_keys`, and their Hamming distances [K].
    """
    signs, other_signs = _unpack_signs(keys), _group_by_parity(_unpack_signs(other_keys))
    for start in range(0, len(keys), _CHUNK_SIZE):
        chunk = signs[start : start + _CHUNK_SIZE]
        queries = _group_by_parity(np.concatenate([chunk, chunk.transpose(0, 2, 1)]))
        even = queries[0] @ other_signs[0].T
        columns = np.flatnonzero(even.max(0) >= _MIN_PREFILTER_AGREEMENT)
        even = even[:, columns]
        odd_x, odd_y, odd = queries[1:] @ other_signs[1:, columns].transpose(0, 2, 1)
        # The maximum over the four flips
        agreement = even + np.maximum(odd + np.abs(odd_x + odd_y), np.abs(odd_x - odd_y) - odd)
        distances = (_BIT_COUNT - np.maximum(*np.split(agreement, 2))) / 2
        is_match = distances <= _MAX_DISTANCE
        for row in np.flatnonzero(is_match.any(1)).tolist():
            yield start + row, columns[is_match[row]], distances[row, is_match[row]]


def _unpack_signs(keys: np.ndarray) -> np.ndarray:
    side = len(_FREQUENCIES)
    return np.unpackbits(keys[:, _FINGERPRINT], 1).view(np.int8).reshape(-1, side, side) * 2 - 1


def _group_by_parity(signs: np.ndarray) -> np.ndarray:
    """[N, 20, 20] -> float32 [4, N, 100]: even, odd in x, odd in y, and odd in both."""
    groups = [signs[:, y::2, x::2].reshape(-1, _BIT_COUNT // 4) for y in (0, 1) for x in (0, 1)]
    return np.array(groups, np.float32)
