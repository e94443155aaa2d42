"""Defers Ctrl-C and SIGTERM to the end of a step, where the training state can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from detectron2.utils import comm


class Interrupted(SystemExit):
    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


def raise_interrupted(number: int, _frame: Any) -> None:
    """A signal handler that lets `finally` blocks run, which SIGTERM's default does not."""
    raise Interrupted(number)


@contextmanager
def handle_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


class Interrupts:
    def __init__(self) -> None:
        self.received = 0
        self._raises_immediately = False

    def handle(self, number: int, _frame: Any) -> None:
        self.received = number
        if self._raises_immediately:
            self._raises_immediately = False
            raise Interrupted(number)

    def check(self) -> None:
        """Raise on every rank if any has had a signal."""
        if number := max(comm.all_gather(self.received)):
            self.received = number
            raise Interrupted(number)

    @contextmanager
    def raise_immediately(self) -> Iterator[None]:
        """For long work that changes no state, such as validation."""
        self._raises_immediately = True
        try:
            yield
        finally:
            self._raises_immediately = False
