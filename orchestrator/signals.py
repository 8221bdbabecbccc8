"""Ctrl-C, SIGTERM and SIGHUP as a request, which training meets at the end of its step."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

ENDING = (signal.SIGTERM, signal.SIGHUP)
WARNING = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""Batch systems send these ahead of a kill. Unless handled, they end a process on the spot."""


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
    """A second Ctrl-C stops at once. Other signals do not: `timeout` and shells send two."""
    stop = Stop()

    def note(number: int, _: object) -> None:
        if stop and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.signal = number

    with ExitStack() as stack:
        for number in (signal.SIGINT, *ENDING):
            stack.enter_context(handled(number, note))
        for number in WARNING:
            # A caller may have its own use for the signal.
            if signal.getsignal(number) in (signal.SIG_DFL, _exit):
                stack.enter_context(handled(number, note))
        yield stop


@contextmanager
def orderly_exit() -> Iterator[None]:
    """Make each signal that would end the process raise SystemExit, so that it cleans up first."""
    with ExitStack() as stack:
        for number in (*ENDING, *WARNING):
            stack.enter_context(handled(number, _exit))
        yield


def _exit(number: int, _: object) -> None:
    sys.exit(128 + number)


@contextmanager
def handled(number: int, handler: Callable[[int, Any], Any] | None = None) -> Iterator[None]:
    """On exit the signal has its earlier handler, whoever has replaced that meanwhile.

    A signal that is ignored, as SIGHUP is under `nohup`, stays ignored.
    """
    earlier = signal.getsignal(number)
    if threading.current_thread() is not threading.main_thread() or earlier == signal.SIG_IGN:
        yield
        return
    try:
        signal.signal(number, handler or earlier)
        yield
    finally:
        signal.signal(number, earlier)
