"""Messages and progress on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from pipelines.errors import hide_passwords

_LINE_SECONDS = 10

Item = TypeVar("Item")
Update = Callable[[int, str], None]
"""Takes how much is done, and a few words on how it is going."""


def printable(text: str) -> str:
    """Spells out control characters, so that users' text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def time_left(seconds: float) -> str:
    return f"{timedelta(seconds=round(seconds))} left"


def quiet_libraries() -> None:
    """transformers draws bars and tables as it loads and saves. What matters there, we say."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


class Terminal:
    def __init__(self) -> None:
        # Bound now: while Ray runs, sys.stderr leads to its log file.
        self._console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False)
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        self._console.print(printable(hide_passwords(text)), soft_wrap=True)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Update]:
        if not self._console.is_interactive:
            yield self._lines(title, total)
            return
        with Progress(
            TextColumn(title, markup=False),
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar:
            task = bar.add_task("starting", total=total, completed=done)
            yield lambda done, detail: bar.update(task, completed=done, description=detail)

    def track(self, title: str, items: Iterable[Item], total: int) -> Iterator[Item]:
        started = time.monotonic()
        with self.progress(title, total) as update:
            for done, item in enumerate(items, start=1):
                yield item
                update(done, time_left((time.monotonic() - started) * (total / done - 1)))

    def _lines(self, title: str, total: int) -> Update:
        due = 0.0

        def update(done: int, detail: str) -> None:
            nonlocal due
            if time.monotonic() >= due or done == total:
                due = time.monotonic() + _LINE_SECONDS
                self.say(f"{title} {done}/{total}  {detail}".rstrip())

        return update
