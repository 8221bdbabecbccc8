"""Keeping a second driver out of a run's folder. The lock ends with the process that holds it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pipelines.errors import InputError, JobError
from pipelines.places import Place
from pipelines.remote import S3Path

BEAT_SECONDS = 4.0
_MISSED_BEATS = 4
_NAME = ".driver.lock"

Confirm = Callable[[], None]
"""Raises if the lock has been lost."""


def locked(folder: Place) -> AbstractContextManager[Confirm]:
    return _lease(folder) if isinstance(folder, S3Path) else _file_lock(Path(str(folder)))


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
def _lease(folder: S3Path) -> Iterator[Confirm]:
    from orchestrator.lease import Lease  # boto3 takes a while to import.

    lease = Lease(folder / _NAME)
    released = threading.Event()

    def confirm() -> None:
        if not lease.is_ours(lease.read()):
            raise JobError(f"Another run has taken {folder} over, so this one ends.")

    def beat() -> None:
        while not released.wait(BEAT_SECONDS):
            with suppress(OSError):
                current = lease.read()
                if lease.is_ours(current):
                    lease.replace(current)

    seen = lease.read()
    lapses = time.monotonic() + _MISSED_BEATS * BEAT_SECONDS
    while seen and time.monotonic() < lapses:
        time.sleep(BEAT_SECONDS / 4)
        current = lease.read()
        if current and current != seen:
            raise _in_use(folder)
        seen = current
    if not lease.replace(seen):
        raise _in_use(folder)
    beating = threading.Thread(target=beat, daemon=True)
    beating.start()
    try:
        yield confirm
    finally:
        released.set()
        beating.join()
        with suppress(OSError):
            lease.release()


def _in_use(folder: Place) -> InputError:
    return InputError(f"{folder} is in use by another run. Wait for it, or choose another name.")
