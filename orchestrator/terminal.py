"""Messages and progress on standard error: a bar on a terminal, plain lines in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from datetime import timedelta
from typing import Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from pipelines.errors import hide_passwords

MASK, TARGET = "bold magenta", "bold green"
_LINE_SECONDS = 10

Item = TypeVar("Item")
Update = Callable[[int, str], None]
"""Takes how much is done, and a few words on how it is going."""


def printable(text: str) -> str:
    """Spells out control characters, so that users' text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def marked(*parts: str | tuple[str, str] | Text) -> Text:
    """Users' text, some of it in the style MASK or TARGET."""
    pairs = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*(p if isinstance(p, Text) else (printable(p[0]), p[1]) for p in pairs))


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """A table, whose first `left` columns hold words and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (enumerate(zip(row, widths, strict=True)) for row in rows)
    padded = ([c.ljust(w) if n < left else c.rjust(w) for n, (c, w) in row] for row in cells)
    return "\n".join("   ".join(row).rstrip() for row in padded)


def time_left(seconds: float) -> str:
    return f"{timedelta(seconds=round(seconds))} left"


def quiet_libraries() -> None:
    """transformers draws bars and tables as it loads and saves. What matters there, we say."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


class _Bars:
    """A terminal can show only one live display, which the runs of a study therefore share."""

    def __init__(self, console: Console) -> None:
        self._lock = threading.Lock()
        self._display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    @contextmanager
    def bar(self, title: str, total: int, done: int) -> Iterator[Update]:
        with self._lock:
            task = self._display.add_task(title, total=total, completed=done, detail="starting")
            self._display.start()
        try:
            yield lambda done, detail: self._display.update(task, completed=done, detail=detail)
        finally:
            with self._lock:
                self._display.remove_task(task)
                if not self._display.tasks:
                    self._display.stop()


class Terminal:
    def __init__(self) -> None:
        # Bound now: while Ray runs, sys.stderr leads to its log file.
        self._console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False)
        self._bars, self._said, self._prefix = _Bars(self._console), set[str](), ""

    def of(self, name: str) -> Self:
        """For one run among several."""
        own = copy(self)
        own._said, own._prefix = set(), f"[{name}] "
        return own

    def say(self, text: str) -> None:
        self._console.print(printable(hide_passwords(self._prefix + text)), soft_wrap=True)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Update]:
        if not self._console.is_interactive:
            yield self._lines(title, total)
            return
        with self._bars.bar(printable(self._prefix + title), total, done) as update:
            yield update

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
