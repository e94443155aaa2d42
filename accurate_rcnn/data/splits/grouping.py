"""Groups of related images, which a held-out split keeps on one side."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import batched

import numpy as np

from ..images.fingerprints import iterate_matches, stack_fingerprints
from ..paths import get_stem
from ..records import Record

# Images are compared for similarity in windows of this many, in the order of their names.
_WINDOW_SIZE, _WINDOW_OVERLAP = 1024, 64
_MIN_CORRELATION = 0.8
# In a clip, consecutive frames correlate by this much more than distant ones.
_MIN_CORRELATION_GAIN = 0.2
_FRAME_NAME = re.compile(r"(.*?(?:frame|([._](?:mp4|mov|avi|mkv|webm))))[-_ .]*\d", re.IGNORECASE)


def find_clips(records: list[Record]) -> dict[str, str]:
    """Return the clip's name for each file among `records` that is a frame of a video.

    A name such as `a_mp4-7.jpg` states its video. One such as `a_frame7.jpg` may name an object
    instead, so it counts only if consecutive images are similar.
    """
    frames_by_clip = defaultdict(list)
    for record in _sort_by_name(records):
        if match := _FRAME_NAME.match(get_stem(record["file_name"])):
            frames_by_clip[match[1], bool(match[2])].append(record)
    return {
        record["file_name"]: name
        for (name, has_video_suffix), frames in frames_by_clip.items()
        if has_video_suffix or _is_continuous(frames)
        for record in frames
    }


def _is_continuous(frames: list[Record]) -> bool:
    if len(frames) < 2 or not all("preview" in record for record in frames):
        return False
    vectors, half = _embed_previews(frames), len(frames) // 2
    consecutive, distant = (
        np.median((vectors[step:] * vectors[:-step]).sum(1)) for step in (1, half)
    )
    return consecutive > min(max(distant, 0) + _MIN_CORRELATION_GAIN, _MIN_CORRELATION)


def group_related_images(records: list[Record]) -> list[list[Record]]:
    """Return the connected components of copies, frames of one clip and similar images."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    records = _sort_by_name(records)
    clips, first_indices = find_clips(records), dict[str, int]()
    edges = [
        (index, first_indices.setdefault(name, index))
        for index, record in enumerate(records)
        for name in _list_origin_names(record, clips.get(record["file_name"]))
    ]
    for start in range(0, len(records), _WINDOW_SIZE - _WINDOW_OVERLAP):
        window = records[start : start + _WINDOW_SIZE]
        vectors, fingerprints = _embed_previews(window), stack_fingerprints(window)
        is_similar = vectors @ vectors.T > _MIN_CORRELATION
        for row, columns in iterate_matches(fingerprints, fingerprints):
            is_similar[row, columns] = True
        labels = connected_components(coo_array(is_similar), directed=False)[1]
        first_rows = np.unique(labels, return_index=True)[1][labels]
        edges += enumerate((first_rows + start).tolist(), start)
    graph = coo_array((np.ones(len(edges)), tuple(np.array(edges).T)), (len(records),) * 2)
    groups = defaultdict(list)
    for record, label in zip(records, connected_components(graph, directed=False)[1].tolist()):
        groups[label].append(record)
    return list(groups.values())


def split_into_segments(records: list[Record], size: int) -> Iterator[list[Record]]:
    """Yield segments of about `size` records. Copies of one source image stay in one segment."""
    origins, sources = dict[str, str](), defaultdict(list)
    for record in records:
        names = _list_origin_names(record)
        origin = next((origins[name] for name in names if name in origins), names[0])
        origins |= dict.fromkeys(names, origin)
        sources[origin].append(record)
    for segment in batched(sources.values(), max(size * len(sources) // len(records), 1)):
        yield [record for source in segment for record in source]


def _list_origin_names(record: Record, clip_name: str | None = None) -> list[str]:
    """Return keys for the record's file, source image and clip. Related images share a key."""
    names = [record["digest"]]
    # Roboflow calls the augmented copies of an image NAME.rf.HASH.
    if ".rf." in (name := get_stem(record["file_name"])):
        names.append(f"source {name.partition('.rf.')[0]}")
    if clip_name:
        names.append(f"clip {clip_name}")
    return names


def _sort_by_name(records: list[Record]) -> list[Record]:
    """Return `records` in natural order, in which `9.jpg` precedes `10.jpg`."""
    return sorted(records, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(12), x["file_name"]))


def _embed_previews(records: list[Record]) -> np.ndarray:
    """Return unit vectors [N, 256] of high-passed previews, which a small shift changes little."""
    from scipy.ndimage import uniform_filter

    values = np.frombuffer(b"".join(record["preview"] for record in records), np.uint8)
    previews = values.reshape(-1, 16, 16).astype(np.float32)
    vectors = (previews - uniform_filter(previews, (1, 7, 7))).reshape(len(records), -1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)
    return vectors
