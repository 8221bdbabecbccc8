"""Kills a job's processes at random moments, and checks that it ends as a calm run does.

    python -m benchmarks.fault_campaign --kills 24 --seed 1

Each run is `samestep run` on its own Ray, with two workers, dropout and an empty cache. A killed
driver is started again with the same command; the job must get over the other kills by itself.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from jobs.python_help import paragraphs
from orchestrator.run_folder import RunFolder
from orchestrator.tracking import local_uri

STEPS = 300
JOB = {
    "name": "campaign",
    "task": "masked_lm",
    "data": {"train": "train.txt", "valid": 0.1, "max_length": 32},
    "tokenizer": {"train": "wordpiece", "size": 400},
    "model": {
        "architecture": "bert",
        "config": {
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "intermediate_size": 64,
        },
    },
    "batch": {"tokens": 512},
    "train": {"steps": STEPS, "checkpoint_every": 25, "evaluate_every": 50},
    "cluster": {"workers": 2},
}
TITLES = {"worker": "ray::RayTrainWorker", "data task": "ray::Map"}
MOMENTS = ("preparing", "starting", "training", "saving", "exporting")
_KILLS_PER_RUN, _PATIENCE = 4, 900


class Kill(NamedTuple):
    moment: str
    step: int  # from which on, for training and saving
    victim: str  # A data task is killed when one next runs.
    delay: float = 0.0


def write_job(folder: Path) -> Path:
    """Its paths are relative to `folder`. An epoch has under 25 steps."""
    folder.mkdir(parents=True)
    (folder / "train.txt").write_text("\n".join(paragraphs()[:100]), "utf-8")
    (job := folder / "job.yaml").write_text(json.dumps(JOB))
    return job


def draw_kills(draw: random.Random, count: int) -> list[Kill]:
    kills = []
    for moment in draw.choices(MOMENTS, weights=[2, 1, 2, 2, 1], k=count):
        absent = {"preparing": "worker", "exporting": "data task"}.get(moment)
        victim = draw.choice([victim for victim in ("driver", *TITLES) if victim != absent])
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
                command, cwd=self._job.parent, stdout=subprocess.DEVNULL, stderr=log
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
            victims[kill.step % len(victims)].kill()
            if kill.victim == "driver":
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
        if victim == "driver":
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


def outcome(folder: Path) -> dict[str, Any]:
    """All that must not depend on the kills."""
    from mlflow import MlflowClient

    run, client = RunFolder(folder / "runs" / "campaign"), MlflowClient(local_uri(folder / "runs"))
    tracked = client.search_runs([one.experiment_id for one in client.search_experiments()])
    steps = (row for row in run.journal.new_rows() if "train" in row)
    return {
        "weights": (run.model / "model.safetensors").read_bytes(),
        "steps": [(row["step"], row["train"]["checksum"], row["train"]["loss"]) for row in steps],
        "MLflow's runs": [
            (one.info.status, one.info.run_id == run.summary()["mlflow_run_id"]) for one in tracked
        ],
        "MLflow's history": sorted(
            (key, point.step, None if key.startswith("perf/") else point.value)
            for one in tracked
            for key in one.data.metrics
            if not key.startswith(("system/", "prepare/", "perf/restarts"))
            for point in client.get_metric_history(one.info.run_id, key)
        ),
        "leftovers": [path.name for path in run.path.glob("**/*.partial")],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=24)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()

    draw, landed, failures = random.Random(options.seed), list[Kill](), 0
    storms = []
    with tempfile.TemporaryDirectory() as scratch:
        Storm(calm := Path(scratch, "calm")).weather([])
        expected = outcome(calm)
        while len(landed) < options.kills:
            folder = Path(tempfile.mkdtemp(dir=scratch), "run")
            storms.append(Storm(folder))
            landed += (kills := storms[-1].weather(draw_kills(draw, _KILLS_PER_RUN)))
            differing = [name for name, found in outcome(folder).items() if found != expected[name]]
            failures += bool(differing)
            told = ", ".join(f"{kill.victim} while {kill.moment}" for kill in kills)
            print(
                f"{told}: {' and '.join(differing) + ' differ' if differing else 'same'}",
                flush=True,
            )
    survivors = [process for storm in storms for process in storm.survivors()]
    print(
        f"{len(landed)} kills in {len(storms)} runs, of which {failures} differ from the calm one"
    )
    print(f"{len(survivors)} processes outlived their driver")
    for field in ("victim", "moment"):
        print(dict(Counter(getattr(kill, field) for kill in landed)))
    sys.exit(bool(failures or survivors))


if __name__ == "__main__":
    main()
