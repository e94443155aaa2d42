"""The detections in one image or frame, and their conversions."""

import io
import json
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from detectron2.structures import Instances
from PIL import Image

from ..errors import UserError
from ..evaluation.detections import Detections
from .drawing import draw_detections
from .media.inputs import Frame

if TYPE_CHECKING:
    import supervision

_MAX_NOTEBOOK_SIDE = 1280


def round_coordinates(values: Iterable[float]) -> list[float]:
    return [round(value, 2) for value in values]


class Result:
    """One image or frame of `Detector.predict`, with its detections.

    Attributes:
        path: the file as it was specified, "camera:N", or None for an image in memory.
        frame_index: counts from 0 in a video or a camera's stream. None for an image.
        status: "ok", or why the file could not be read whole.
        class_names: by class index.
    """

    def __init__(self, frame: Frame, detections: Detections, class_names: list[str]) -> None:
        self.frame, self.detections, self.class_names = frame, detections, class_names
        self.path = frame.source.path or None
        self.frame_index, self.status = frame.frame_index, frame.status
        self._size = () if frame.pixels is None else frame.pixels.shape[:2]

    @cached_property
    def instances(self) -> Instances:
        """On the CPU and in the image's pixels, best first. `pred_masks` is built when read."""
        return self.detections.to_instances(self._size or (0, 0))

    @property
    def image(self) -> Image.Image:
        """The upright RGB image that the model received."""
        return Image.fromarray(self._get_pixels())

    def get_detected_names(self) -> list[str]:
        """Return the class name of each detection."""
        return [self.class_names[label] for label in self.detections.labels]

    def plot(self) -> Image.Image:
        """Return a copy of `image` with the detections drawn."""
        return draw_detections(self._get_pixels(), self.detections, self.class_names)

    def to_dict(self) -> dict[str, Any]:
        """Return the record that `predictions.json` has for this image."""
        record: dict[str, Any] = {"file": self.path, "status": self.status}
        if self.frame_index is not None:
            record["frame"] = self.frame_index
        record |= dict(zip(("height", "width"), self._size))
        return record | {"detections": self._serialize_detections()}

    def to_json(self) -> str:
        """Return `to_dict()` as one line of JSON."""
        return json.dumps(self.to_dict(), ensure_ascii=False)

    def to_supervision(self) -> "supervision.Detections":
        """Return the boxes, scores, classes and masks, with the names in `data["class_name"]`."""
        try:
            import supervision
        except ModuleNotFoundError as error:
            error.add_note("`to_supervision` needs it: pip install supervision")
            raise
        instances = self.instances
        return supervision.Detections(
            xyxy=instances.pred_boxes.tensor.numpy(),
            mask=instances.pred_masks.numpy() if instances.has("pred_masks") else None,
            confidence=instances.scores.numpy(),
            class_id=instances.pred_classes.numpy(),
            data={"class_name": np.array(self.get_detected_names(), str)},
        )

    def __repr__(self) -> str:
        counts = Counter(self.get_detected_names())
        frame = "" if self.frame_index is None else f", frame_index={self.frame_index}"
        status = "" if self.status == "ok" else f", status={self.status!r}"
        return f"Result(path={self.path!r}{frame}{status}, counts={dict(counts.most_common())})"

    def _repr_png_(self) -> bytes | None:
        """IPython's display hook."""
        if self.frame.pixels is None:
            return None
        image, file = self.plot(), io.BytesIO()
        image.thumbnail((_MAX_NOTEBOOK_SIDE, _MAX_NOTEBOOK_SIDE))
        image.save(file, "PNG")
        return file.getvalue()

    def _get_pixels(self) -> np.ndarray:
        if self.frame.pixels is None:
            raise UserError(f"The result has no image, since its status is {self.status}")
        return self.frame.pixels

    def _serialize_detections(self) -> list[dict[str, Any]]:
        detections, entries = self.detections.encode_masks(self._size), []
        rows = zip(self.get_detected_names(), detections.scores.tolist(), detections.boxes.tolist())
        for index, (name, score, box) in enumerate(rows):
            entry = {"class": name, "score": round(score, 6), "box": round_coordinates(box)}
            if (keypoints := detections.keypoints) is not None:
                entry["keypoints"] = list(map(round_coordinates, keypoints[index].tolist()))
            entries.append(entry | ({"mask": detections.masks[index]} if detections.masks else {}))
        return entries
