"""The part of the fault campaign whose runs need no Ray: signals, lost files, moves and S3 errors.

Each start of `samestep run` is a fork of a process that has imported the libraries already.
"""

import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.fault_job import STEPS, Verdict, differences, outcome, write_job
from benchmarks.flaky_store import FlakyStore
from orchestrator import cli
from orchestrator.local_ray import environment
from orchestrator.run_folder import RunFolder
from pipelines.errors import InputError
from pipelines.places import Place, place

_ON_A_DISK = ("SIGKILL", "SIGHUP", "newest checkpoint away", "all checkpoints away", "moved")
_ON_S3 = ("S3 errors", "S3 errors", "SIGHUP")
_AWAY = ("*.safetensors", "commit.json")
_FAULTS_PER_RUN = 8
_RUNS_PER_RUN_ON_S3 = 4
_PATIENCE = 900
_PRELOADED = [
    "orchestrator.job",
    "orchestrator.mlflow_entry",
    "orchestrator.pictures",
    "orchestrator.tasks.masked_lm",
    "transformers.models.bert.modeling_bert",
    __name__,
]


class Fault(NamedTuple):
    kind: str
    step: int  # from which on


class Trial:
    """One run, which is started again for as long as a fault has ended it."""

    def __init__(self, folder: Path, draw: random.Random, store: FlakyStore | None = None) -> None:
        self.folder = write_job(folder).parent
        self._draw = draw
        self._store = store
        self._output: Place = _new_bucket() if store else folder / "runs"
        self.run = RunFolder(self._output / "campaign")
        self._arguments = ["job.yaml", f"output={self._output}"]
        self.losses: list[str] = []

    def weather(self, faults: list[Fault]) -> list[str]:
        """Return those that hit, once the run has finished."""
        self._start()
        try:
            landed = [fault.kind for fault in faults if self._strike(fault)]
            self._process.join(_PATIENCE)
            if self._process.exitcode:
                raise RuntimeError(f"The run failed:\n{(self.folder / 'log').read_text()}")
        finally:
            self._process.kill()
        return landed

    def _strike(self, fault: Fault) -> bool:
        if not self._await_step(fault.step):
            return False
        if self._store and fault.kind == "S3 errors":
            return self._burst(self._store)
        self._end(signal.SIGHUP if fault.kind == "SIGHUP" else signal.SIGKILL)
        if fault.kind == "moved":
            self._move()
        elif fault.kind.endswith("away"):
            self._start_with_files_away(everywhere=fault.kind.startswith("all"))
        self._start()
        return True

    def _burst(self, store: FlakyStore) -> bool:
        count = self._draw.randint(1, 12)
        before = store.failed
        store.fail(count, self._draw.choice([500, 503]))
        while self._process.is_alive() and store.failed < before + count:
            time.sleep(0.02)
        return store.failed > before

    def _end(self, number: int) -> None:
        reached = self._step()
        os.kill(self._process.pid or 0, number)
        self._process.join(_PATIENCE)
        if number == signal.SIGHUP and self.run.checkpoints.latest() < reached:
            self.losses.append(f"the steps up to {reached} at SIGHUP")

    def _move(self) -> None:
        """Rename the run, or the folder that holds it with its data and MLflow's database."""
        name = uuid.uuid4().hex
        assert isinstance(self.run.path, Path)
        if self._draw.random() < 0.5:
            self.run = RunFolder(self.run.path.rename(self.run.path.with_name(name)))
        else:
            self.folder = self.folder.rename(self.folder.with_name(name))
            self.run = RunFolder(self.folder / "runs" / self.run.path.name)
        self._arguments = [str(self.run.path / "job.yaml")]

    def _start_with_files_away(self, *, everywhere: bool) -> None:
        """Start the run while files are missing, stop it if it goes on, and put them back."""
        checkpoints = self.run.checkpoints
        newest = checkpoints.latest()
        folder = "*" if everywhere else f"step-{newest:08d}"
        files = list(Path(str(checkpoints.folder)).glob(f"{folder}/{self._draw.choice(_AWAY)}"))
        contents = {file: file.read_bytes() for file in files}
        for file in files:
            file.unlink()
        self._start()
        self._await_step(1)
        if self._process.is_alive():
            self._end(signal.SIGKILL)
        for file, content in contents.items():
            # The run may have come as far as that step again, and saved it anew.
            if file.parent.exists() and not file.exists():
                file.write_bytes(content)
        readable = [step for step in checkpoints.steps() if not checkpoints.flaw(step)]
        if max(readable, default=0) < newest:
            self.losses.append(f"the checkpoint of step {newest}")

    def _start(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        variables = {"AWS_ENDPOINT_URL": self._store.url} if self._store else {}
        (self.folder / "log").write_text("")
        self._process = context.Process(
            target=_run, args=(self.folder, self._arguments, {**os.environ, **variables})
        )
        self._process.start()

    def _await_step(self, step: int) -> bool:
        """Wait until this start has taken a step of its own, and the run has reached `step`."""
        deadline = time.monotonic() + _PATIENCE
        while self._process.is_alive() and time.monotonic() < deadline:
            if "tokens/s" in (self.folder / "log").read_text() and self._step() >= step:
                return self._step() < STEPS
            time.sleep(0.01)
        return False

    def _step(self) -> int:
        with suppress(FileNotFoundError, InputError):
            return self.run.journal.path.read_bytes().count(b'"train"')
        return 0


def without_ray(draw: random.Random, count: int, scratch: Path) -> Iterator[Verdict]:
    calm = Trial(scratch / "calm", draw)
    calm.weather([])
    expected = outcome(calm.folder)
    with _flaky_s3() as store:
        runs = 0
        while count > 0:
            runs += 1
            is_on_s3 = runs % _RUNS_PER_RUN_ON_S3 == 2
            kinds = draw.choices(_ON_S3 if is_on_s3 else _ON_A_DISK, k=min(count, _FAULTS_PER_RUN))
            steps = sorted(draw.sample(range(30, STEPS - 40), len(kinds)))
            folder = Path(tempfile.mkdtemp(dir=scratch), "run")
            trial = Trial(folder, draw, store if is_on_s3 else None)
            landed = trial.weather(list(map(Fault, kinds, steps)))
            store.fail(0)
            count -= len(landed)
            found = outcome(trial.folder, trial.run.path)
            left_behind = (
                ["a folder at its old place"] if len(list(folder.parent.iterdir())) > 1 else []
            )
            yield Verdict(landed, [*trial.losses, *left_behind, *differences(found, expected)])


def _run(folder: Path, arguments: list[str], variables: Mapping[str, str]) -> None:
    os.environ.update(variables)
    os.chdir(folder)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The campaign itself may run under nohup.
    with (folder / "log").open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    sys.argv = ["samestep", "run", *arguments, "cluster.workers=0"]
    cli.main()


@contextmanager
def _flaky_s3() -> Iterator[FlakyStore]:
    """Serve moto's S3 on loopback: directly to this process, and through a proxy to the runs."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    variables = environment(
        AWS_ENDPOINT_URL=url,
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL_S3=None,
        AWS_SESSION_TOKEN=None,
        AWS_PROFILE=None,
    )
    try:
        with variables, FlakyStore(url) as store:
            yield store
    finally:
        server.stop()


def _new_bucket() -> Place:
    import boto3

    name = uuid.uuid4().hex
    boto3.client("s3").create_bucket(Bucket=name)
    return place(f"s3://{name}/runs")
