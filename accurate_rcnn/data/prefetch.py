"""Prefetching in threads, which run in parallel because the decoders release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

CPU_COUNT = min(os.cpu_count() or 1, 16)


def map_prefetched[Input, Result](
    function: Callable[[Input], Result], inputs: Iterable[Input], thread_count: int
) -> Iterator[Result]:
    """Yield `function(value)` for `inputs` in order, with up to `thread_count` prefetched."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for value in inputs:
            pending.append(executor.submit(function, value))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
