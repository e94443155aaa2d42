"""Proposal of image pairs that may be copies after re-encoding, resizing, mirroring or brightening.

A fingerprint is the signs of 20x20 DCT coefficients of a thumbnail's clipped detail. A flip negates
the odd frequencies and a transposition exchanges the axes, so one fingerprint serves all eight
orientations. The lowest frequencies are omitted, so the image cannot be reconstructed from it.
"""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from ..records import Record, get_training_annotations

THUMBNAIL_SIDE = 48
_FREQUENCIES = np.arange(4, 24)
_BIT_COUNT = len(_FREQUENCIES) ** 2
FINGERPRINT_SIZE = _BIT_COUNT // 8
_MAX_DISTANCE = 112  # unrelated images differ in at least 140 bits
_MIN_PREFILTER_AGREEMENT = 36  # of the 100 bits that no flip changes
# In grey levels. Clipping gives faint texture as much weight as a strong edge.
_MAX_DETAIL = 0.5
_CHUNK_SIZE = 64

_INDICES = np.arange(THUMBNAIL_SIDE)
_IS_NEIGHBOUR = np.abs(_INDICES[:, None] - _INDICES) <= 1
_BLUR = _IS_NEIGHBOUR / _IS_NEIGHBOUR.sum(1, keepdims=True)
_DCT = np.cos(np.pi * _FREQUENCIES[:, None] * (_INDICES + 0.5) / THUMBNAIL_SIDE)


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


def stack_fingerprints(records: Sequence[Record]) -> np.ndarray:
    """Return uint8 [N, FINGERPRINT_SIZE] for `records`, whose images were opened."""
    content = b"".join(record["fingerprint"] for record in records)
    return np.frombuffer(content, np.uint8).reshape(-1, FINGERPRINT_SIZE)


def compute_layout(record: Record) -> list[float]:
    """Return four statistics of the boxes, from 0 to 1, that no flip or resizing changes.

    They are the means of each box's smaller and larger offset from the image's centre and of its
    size, and the box count modulo 100, divided by 100.
    """
    width, height, annotations = record["width"], record["height"], get_training_annotations(record)
    min_offset_sum = max_offset_sum = size_sum = 0.0
    for x1, y1, x2, y2 in (annotation["bbox"] for annotation in annotations):
        x, y = abs((x1 + x2) / width - 1) / 2, abs((y1 + y2) / height - 1) / 2
        min_offset_sum, max_offset_sum = min_offset_sum + min(x, y), max_offset_sum + max(x, y)
        size_sum += abs((x2 - x1) * (y2 - y1) / (width * height)) ** 0.5
    count = len(annotations)
    means = (min(total / max(count, 1), 1) for total in (min_offset_sum, max_offset_sum, size_sum))
    return [*means, count % 100 / 100]


def orient_array(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of [H, W, ...] `values` in one of eight orientations.

    Bit 2 of `orientation` transposes. After that, bit 1 flips vertically and bit 0 horizontally.
    """
    values = values.swapaxes(0, 1) if orientation & 4 else values
    return values[:: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]


def iterate_matches(
    fingerprints: np.ndarray, other_fingerprints: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Compare two sets of fingerprints in all eight orientations.

    Args:
        fingerprints: uint8 [N, FINGERPRINT_SIZE].
        other_fingerprints: uint8 [M, FINGERPRINT_SIZE].

    Returns:
        For each of `fingerprints` that has matches: its index, and the matches' indices [K].
    """
    signs = _unpack_signs(fingerprints)
    other_signs = _group_by_parity(_unpack_signs(other_fingerprints))
    for start in range(0, len(signs), _CHUNK_SIZE):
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
            yield start + row, columns[is_match[row]]


def _unpack_signs(fingerprints: np.ndarray) -> np.ndarray:
    side = len(_FREQUENCIES)
    return np.unpackbits(fingerprints, 1).view(np.int8).reshape(-1, side, side) * 2 - 1


def _group_by_parity(signs: np.ndarray) -> np.ndarray:
    """[N, 20, 20] -> float32 [4, N, 100]: even, odd in x, odd in y, and odd in both."""
    groups = [signs[:, y::2, x::2].reshape(-1, _BIT_COUNT // 4) for y in (0, 1) for x in (0, 1)]
    return np.array(groups, np.float32)
