"""Where a job's work runs: on a Ray that is started or joined at first need, or in this process."""

import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from orchestrator.local_ray import environment, local_ray
from orchestrator.spec import Job
from orchestrator.terminal import Terminal
from orchestrator.training.loop import Assignment, train
from orchestrator.training.ranks import Ranks
from orchestrator.user_task import uninstalled_modules
from pipelines.errors import InputError, one_line
from pipelines.feed import Feed


class Cluster(ExitStack):
    """A context manager. On exit it ends whatever it started."""

    def __init__(self, job: Job, log: Path, terminal: Terminal) -> None:
        super().__init__()
        self._workers, self._log, self._terminal = job.cluster.workers, log, terminal
        self._connected = False

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        """A `Mapper`."""
        if self._workers == 0:
            return map(function, items)
        self._connect()
        from pipelines.ray_data import map_in_order

        return map_in_order(function, items)

    def trainer(self, assignment: Assignment, feeds: dict[str, Feed]) -> Callable[[], None]:
        """Gets ready, and returns what runs the loop to its end on every worker."""
        if self._workers == 0:
            valid = {split: feed.local for split, feed in feeds.items() if split != "train"}
            alone = replace(Ranks.current(), rank=0, size=1)
            return lambda: train(assignment, feeds["train"].local(), valid, alone)
        self._connect()
        from orchestrator.ray_train import ray_trainer

        return ray_trainer(assignment, feeds, self._workers, self._log)

    def _connect(self) -> None:
        if self._connected:
            return
        self.enter_context(_output_to(self._log))
        self.enter_context(environment(RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0"))
        with _keeping_sigterm():
            self.enter_context(_ray(self._terminal, self._log))
        from ray import cloudpickle

        for module in uninstalled_modules():
            cloudpickle.register_pickle_by_value(module)
        self._connected = True


def refuse_temporary_folders(job: Job) -> None:
    """A submitted job runs in a copy of its working folder, which Ray later deletes."""
    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    if not submitted.get("runtime_env", {}).get("working_dir"):
        return
    if job.output.resolve().is_relative_to(Path.cwd()):
        raise InputError(
            "output: it lies in the Ray job's temporary folder, and would be lost with it. "
            "Give an absolute path that every node can reach."
        )


@contextmanager
def _ray(terminal: Terminal, log: Path) -> Iterator[None]:
    import ray

    address = os.environ.get("RAY_ADDRESS", "")  # `ray job submit` sets it
    if ray.is_initialized():
        yield
    elif address in ("", "local"):
        terminal.say(f"Starting Ray. Its log is {log}.")
        with local_ray():
            yield
    elif "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}, where Ray takes jobs. Use `ray job submit -- samestep run "
            "...`, or unset it to run on this machine."
        )
    else:
        terminal.say(f"Joining Ray at {address}. Its log is {log}.")
        try:
            ray.init(address=address)
        except ConnectionError as error:
            raise InputError(f"RAY_ADDRESS: {one_line(error)}. Unset it to run here.") from None
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Ray prints its workers' output, and its loggers hold the stream they saw at import."""

    def move_loggers(old: TextIO, new: TextIO) -> None:
        for name in ("ray", "ray.data", "ray.train"):
            for handler in logging.getLogger(name).handlers:
                if isinstance(handler, logging.StreamHandler) and handler.stream is old:
                    handler.setStream(new)

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", buffering=1, encoding="utf-8") as log:
        move_loggers(sys.stderr, log)
        try:
            with redirect_stdout(log), redirect_stderr(log):
                yield
        finally:
            move_loggers(log, sys.stderr)


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` replaces the handler with its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
