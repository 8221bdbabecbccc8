"""The way to Ray, which is started or joined at first need. The runs of a study share one."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO

from orchestrator.local_ray import environment, local_ray
from orchestrator.signals import handled
from orchestrator.stderr import bare
from orchestrator.terminal import Terminal
from pipelines.errors import InputError, one_line
from pipelines.local_copies import Growing, growing
from pipelines.places import Place

_RAY_TRAIN = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": str(10**8),  # cluster.timeout finds a hung worker.
}


class Connection(ExitStack):
    """A context manager. On exit it ends whatever it started."""

    def __init__(self, folder: Place, terminal: Terminal) -> None:
        super().__init__()
        self.log = folder / "ray.log"
        self.is_private = False
        """Whether this process started Ray, whose workers then have its environment."""
        self._terminal = terminal
        self._is_open = False

    def open(self) -> None:
        """First from a thread that stays, since Ray's processes die with the one that made them."""
        if self._is_open:
            return
        file = self.enter_context(growing(self.log))
        self.callback(_store_if_possible, file)
        self.enter_context(_output_to(file.path))
        self.enter_context(environment(**_RAY_TRAIN))
        with handled(signal.SIGTERM):  # which `ray.init` takes over
            self.is_private = self.enter_context(_ray(self._terminal, self.log))
        self._is_open = True


def _store_if_possible(log: Growing) -> None:
    with suppress(OSError):  # which would hide why the job ended
        log.store()


@contextmanager
def _ray(terminal: Terminal, log: Place) -> Iterator[bool]:
    """Yield whether Ray was started here."""
    import ray

    address = os.environ.get("RAY_ADDRESS", "")  # `ray job submit` sets it
    if ray.is_initialized():
        yield False
    elif address in ("", "local"):
        terminal.say(f"Starting Ray. Its log is {log}.")
        with local_ray():
            yield True
    elif "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}, where Ray takes jobs. Use `ray job submit -- samestep run "
            "...`, or unset it to run on this machine."
        )
    else:
        from orchestrator.ray_path import DriversPathOnly

        terminal.say(f"Joining Ray at {address}. Its log is {log}.")
        try:
            ray.init(address=address, job_config=DriversPathOnly())
        except ConnectionError as error:
            raise InputError(f"RAY_ADDRESS: {one_line(error)}. Unset it to run here.") from None
        try:
            yield False
        finally:
            ray.shutdown()


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Ray prints its workers' output, and its loggers hold the stream they saw at import."""

    def move_loggers(old: TextIO, new: TextIO) -> None:
        for name in ("ray", "ray.data", "ray.train"):
            for handler in logging.getLogger(name).handlers:
                if isinstance(handler, logging.StreamHandler) and bare(handler.stream) is bare(old):
                    handler.setStream(new)

    with path.open("a", buffering=1, encoding="utf-8") as log:
        move_loggers(sys.stderr, log)
        try:
            with redirect_stdout(log), redirect_stderr(log):
                yield
        finally:
            move_loggers(log, bare(sys.stderr))
