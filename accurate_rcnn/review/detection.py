"""Running any model on a split's images, for its boxes only."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from tqdm import tqdm

from ..data.images.decoding import read_record_image
from ..data.prefetch import map_prefetched
from ..data.records import Split, match_spellings
from ..evaluation.detections import Detections
from ..inference.detector import Detector

BOXES_ONLY = "MODEL.MASK_ON", False, "MODEL.KEYPOINT_ON", False
_READER_COUNT = 4


def map_model_labels(detector: Detector, split: Split) -> np.ndarray:
    """Return the label in `split` of each of the model's classes, or -1 if it has none."""
    split.require_shared_classes(detector.class_names)
    spellings = match_spellings(split.classes, detector.class_names)
    label_by_name = {spellings[name]: label for label, name in enumerate(split.classes)}
    return np.array([label_by_name.get(name, -1) for name in detector.class_names])


def detect_split(detector: Detector, split: Split) -> Iterator[tuple[np.ndarray, Detections]]:
    """Yield each record's RGB pixels and its detections, with the labels of `split`'s classes."""
    labels = map_model_labels(detector, split)
    read_pixels = partial(read_record_image, pixel_range=detector.cfg.INPUT.PIXEL_RANGE)
    images = map_prefetched(read_pixels, split.records, _READER_COUNT)
    for pixels in tqdm(images, total=len(split.records), disable=None, leave=False):
        detections = Detections.from_instances(detector([pixels[:, :, ::-1]])[0])
        detections.labels = labels[detections.labels]
        yield pixels, detections[detections.labels >= 0]
