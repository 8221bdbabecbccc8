"""Strikes a job with faults at random moments, and checks that it ends as a calm run does.

    python -m benchmarks.fault_campaign --faults 100 --with-ray 12 --seed 1

Most faults hit runs without Ray, which start quickly. The others hit `samestep run` on its own Ray,
with two workers, dropout and an empty cache. A driver that has ended is started again with the same
command; the job must get over the other kills by itself.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.fault_job import STEPS, Verdict, differences, outcome, write_job
from benchmarks.faults_without_ray import without_ray
from orchestrator.run_folder import RunFolder

TITLES = {"worker": "ray::RayTrainWorker", "data task": "ray::Map"}
_WHAT_HITS = {
    "driver": "SIGKILL of the driver",
    "terminal": "SIGHUP to all processes",
    "worker": "SIGKILL of a worker",
    "data task": "SIGKILL of a data task",
}
MOMENTS = ("preparing", "starting", "training", "saving", "exporting")
_KILLS_PER_RUN, _PATIENCE = 4, 900


class Kill(NamedTuple):
    moment: str
    step: int  # from which on, for training and saving
    victim: str  # A data task is killed when one next runs.
    delay: float = 0.0


def draw_kills(draw: random.Random, count: int) -> list[Kill]:
    kills = []
    for moment in draw.choices(MOMENTS, weights=[2, 1, 2, 2, 1], k=count):
        absent = {"preparing": "worker", "exporting": "data task"}.get(moment)
        victim = draw.choice([victim for victim in _WHAT_HITS if victim != absent])
        step = {"preparing": -1, "starting": 0, "exporting": STEPS}.get(moment)
        delay = draw.uniform(0, {"preparing": 0.5, "starting": 5}.get(moment, 0.01))
        kills.append(
            Kill(moment, draw.randint(1, STEPS - 60) if step is None else step, victim, delay)
        )
    return sorted(kills, key=lambda kill: kill.step)


class Storm:
    """One run in `folder`, whose log is `log`."""

    def __init__(self, folder: Path) -> None:
        self._job, self._run = write_job(folder), RunFolder(folder / "runs" / "campaign")
        self.log = folder / "log"
        self._orphans: list[psutil.Process] = []
        self._start()

    def weather(self, kills: Sequence[Kill]) -> list[Kill]:
        """Returns those that found their victim, once the run has finished."""
        try:
            landed = [kill for kill in kills if self._strike(kill)]
            if self._driver.wait(_PATIENCE):
                raise RuntimeError(f"The run failed:\n{self.log.read_text()}")
        finally:
            if self._driver.poll() is None:
                self._driver.kill()
        return landed

    def survivors(self) -> list[psutil.Process]:
        """Of the killed drivers' processes. Ray's agents take a minute to give their head up."""
        alive = psutil.wait_procs(self._orphans, 120)[1]
        return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]

    def _start(self) -> None:
        command = [sys.executable, "-m", "orchestrator", "run", self._job.name]
        with self.log.open("a") as log:
            self._driver = psutil.Popen(
                command,
                cwd=self._job.parent,
                stdout=subprocess.DEVNULL,
                stderr=log,
                process_group=0,
            )
        self._dead: list[psutil.Process] = []

    def _strike(self, kill: Kill) -> bool:
        if not self._wait(lambda: self._is_time(kill)):
            return False
        time.sleep(kill.delay)
        if not (victims := self._wait(lambda: self._find(kill.victim))):
            return False
        with suppress(psutil.NoSuchProcess):
            family = self._driver.children(recursive=True)
            if kill.victim == "terminal":
                os.killpg(self._driver.pid, signal.SIGHUP)
            else:
                victims[kill.step % len(victims)].kill()
            if kill.victim not in TITLES:
                self._driver.wait()
                self._orphans += family
                self._start()
            else:  # The other workers are about to be ended, and are no victims worth counting.
                self._dead += victims
            return True
        return False

    def _wait(self, found: Any) -> Any:
        deadline = time.monotonic() + _PATIENCE
        while self._driver.poll() is None and time.monotonic() < deadline:
            if result := found():
                return result
            time.sleep(0.02)
        return None

    def _find(self, victim: str) -> list[psutil.Process]:
        if victim not in TITLES:
            return [self._driver]
        found = []
        with suppress(psutil.NoSuchProcess):
            for process in self._driver.children(recursive=True):
                if " ".join(process.cmdline()).startswith(TITLES[victim]):
                    found.append(process)
        return [process for process in found if process not in self._dead]

    def _is_time(self, kill: Kill) -> bool:
        checkpoints = self._run.checkpoints
        match kill.moment:
            case "preparing":
                return bool(self._find("data task"))
            case "starting":
                return bool(self._find("worker"))
            case "exporting":
                return checkpoints.has(STEPS)
        if self._step() < kill.step:
            return False
        begun = checkpoints.folder.glob("step-*")
        return kill.moment == "training" or not all((f / "commit.json").exists() for f in begun)

    def _step(self) -> int:
        with suppress(FileNotFoundError):
            return self._run.journal.path.read_bytes().count(b'"train"')
        return 0


def with_ray(draw: random.Random, count: int, scratch: Path) -> Iterator[Verdict]:
    Storm(calm := scratch / "calm-with-ray").weather([])
    expected = outcome(calm)
    storms = []
    while count > 0:
        folder = Path(tempfile.mkdtemp(dir=scratch), "run")
        storms.append(Storm(folder))
        kills = storms[-1].weather(draw_kills(draw, min(count, _KILLS_PER_RUN)))
        count -= len(kills)
        faults = [f"{_WHAT_HITS[kill.victim]} on Ray" for kill in kills]
        yield Verdict(faults, differences(outcome(folder), expected))
    if survivors := [process for storm in storms for process in storm.survivors()]:
        yield Verdict([], [f"{len(survivors)} processes that outlived their driver"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--with-ray", type=int, default=12, help="How many of those.")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()

    draw = random.Random(options.seed)
    verdicts = []
    with tempfile.TemporaryDirectory() as scratch:
        for campaign, count in (
            (without_ray, options.faults - options.with_ray),
            (with_ray, options.with_ray),
        ):
            for verdict in campaign(draw, count, Path(scratch)) if count else ():
                verdicts.append(verdict)
                told = " and ".join(verdict.differences) or "nothing"
                print(f"{', '.join(verdict.faults)}: {told} differs", flush=True)
    faults = Counter(fault for verdict in verdicts for fault in verdict.faults)
    failures = sum(bool(verdict.differences) for verdict in verdicts)
    print(f"{faults.total()} faults in {len(verdicts)} runs, of which {failures} lost something")
    print(dict(faults.most_common()))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
