import threading

from ...structures.padded import PaddedBatch, PaddedDetections
from ..comparison import compare_detections
from .runner import GraphRunner


class GraphedDetections(GraphRunner):
    """`model.detect` as a graph. Threads may share one, on one stream."""

    training = False
    _lock = threading.Lock()  # for all instances, because only one capture may be under way

    def __call__(self, batch: PaddedBatch) -> PaddedDetections | None:
        """Return the detections, or None if this batch or the model gets no graph."""
        with self._lock:
            if (outputs := self._replay(PaddedBatch(*batch[:3]))) is None:
                return None
            count = len(batch.images)
            return outputs._make(None if x is None else x[:count].clone() for x in outputs)

    def _compute(self, batch: PaddedBatch) -> PaddedDetections:
        return self.model.run_stages(self.model.backend, batch, training=False)[0]

    def _compare(self, actual: PaddedDetections, expected: PaddedDetections) -> dict[str, float]:
        return compare_detections(actual, expected)
