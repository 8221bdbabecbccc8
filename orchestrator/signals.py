"""Ctrl-C and SIGTERM as a request, which training meets at the end of its step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class Stop:
    signal: int | None = None
    at_once: bool = False  # for a run in another thread, which no signal interrupts

    def __bool__(self) -> bool:
        return self.signal is not None

    def raise_if_asked(self) -> None:
        if self.signal is not None:
            raise (
                KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)
            )


@contextmanager
def stop_request() -> Iterator[Stop]:
    """A second Ctrl-C stops at once. A second SIGTERM does not, since `timeout` sends two."""
    stop = Stop()

    def note(number: int, _: object) -> None:
        if stop and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.signal = number

    with handled(signal.SIGINT, note), handled(signal.SIGTERM, note):
        yield stop


@contextmanager
def handled(number: int, handler: Callable[[int, Any], Any] | None = None) -> Iterator[None]:
    """On exit the signal has its earlier handler, whoever has replaced that meanwhile."""
    earlier = signal.getsignal(number)
    if threading.current_thread() is not threading.main_thread() or earlier == signal.SIG_IGN:
        yield
        return
    try:
        signal.signal(number, handler or earlier)
        yield
    finally:
        signal.signal(number, earlier)
