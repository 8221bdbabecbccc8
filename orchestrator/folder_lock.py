"""Keeping a second driver out of a run's folder. The lock ends with the process that holds it."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pipelines.errors import InputError, JobError
from pipelines.places import Place
from pipelines.remote import RemotePath
from pipelines.storage import remove, write_text

BEAT_SECONDS = 4.0
_MISSED_BEATS = 4
_NAME = ".driver.lock"

Confirm = Callable[[], None]
"""Raises if the lock has been lost."""


def locked(folder: Place) -> AbstractContextManager[Confirm]:
    return _file_lock(folder) if isinstance(folder, Path) else _lease(folder)


@contextmanager
def _file_lock(folder: Path) -> Iterator[Confirm]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _NAME, thread_local=False).acquire(blocking=False)
    except Timeout:
        raise _in_use(folder) from None
    with lock:
        yield lambda: None


@contextmanager
def _lease(folder: RemotePath) -> Iterator[Confirm]:
    """S3 has no locks. The holder keeps changing an object, so no two clocks need agree."""
    file, holder, released = folder / _NAME, uuid.uuid4().hex, threading.Event()

    def read() -> str:
        with suppress(FileNotFoundError):
            return file.read_text("utf-8")
        return ""

    def confirm() -> None:
        if not read().startswith(holder):
            raise JobError(f"Another run has taken {folder} over, so this one ends.")

    def beat() -> None:
        while not released.wait(BEAT_SECONDS):
            with suppress(OSError, JobError):
                confirm()
                write_text(file, f"{holder} {time.time()}")

    seen, lapses = read(), time.monotonic() + _MISSED_BEATS * BEAT_SECONDS
    while seen and time.monotonic() < lapses:
        time.sleep(BEAT_SECONDS / 4)
        if seen != (seen := read()) != "":
            raise _in_use(folder)
    write_text(file, holder)
    time.sleep(BEAT_SECONDS / 4)  # Of two that started together, the later writer stays.
    if not read().startswith(holder):
        raise _in_use(folder)
    (beating := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield confirm
    finally:
        released.set()
        beating.join()
        with suppress(OSError, JobError):
            confirm()
            remove(file)


def _in_use(folder: Place) -> InputError:
    return InputError(f"{folder} is in use by another run. Wait for it, or choose another name.")
