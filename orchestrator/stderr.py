"""Standard error that may go away, with a terminal or a pipe's reader, and never ends a run."""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO, cast


@contextmanager
def lasting_stderr() -> Iterator[None]:
    """Drop the messages that cannot be written, and show the data pipelines' warnings there."""
    if isinstance(sys.stderr, _Lasting):
        yield
        return
    stream = cast(TextIO, _Lasting(sys.stderr))
    # Bound now: while Ray runs, sys.stderr leads to its log file.
    warnings = logging.StreamHandler(stream)
    logging.getLogger("pipelines").addHandler(warnings)
    try:
        with redirect_stderr(stream):
            yield
    finally:
        logging.getLogger("pipelines").removeHandler(warnings)


def bare(stream: TextIO) -> TextIO:
    """Return the stream without the wrapper of `lasting_stderr`."""
    return stream.inner if isinstance(stream, _Lasting) else stream


class _Lasting:
    def __init__(self, inner: TextIO) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def write(self, text: str) -> int:
        with self._forgiving():
            self.inner.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self.inner.flush()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.EIO, errno.EPIPE):
                # It is gone for good, and Python's last flush would change the exit code.
                nowhere = os.open(os.devnull, os.O_WRONLY)
                os.dup2(nowhere, self.inner.fileno())
                os.close(nowhere)
