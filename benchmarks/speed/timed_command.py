"""Run `accurate-rcnn` with this process's arguments, and print the time that its model took."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from accurate_rcnn.cli import main
from accurate_rcnn.modeling import PaddedDetector


@contextmanager
def record_model_calls() -> Iterator[list[tuple[float, float]]]:
    """Yield a list that receives the start and the end, by `time.time`, of each model call."""
    intervals, run_stages = [], PaddedDetector.run_stages

    def run_timed_stages(*args: Any, **kwargs: Any) -> Any:
        start, results = time.time(), run_stages(*args, **kwargs)
        intervals.append((start, time.time()))
        return results

    with mock.patch.object(PaddedDetector, "run_stages", run_timed_stages):
        yield intervals


if __name__ == "__main__":
    with record_model_calls() as calls:
        main(sys.argv[1:])
    print(json.dumps(calls))
