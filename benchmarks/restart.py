"""What a restart costs after many steps, against one after few.

    python -m benchmarks.restart --steps 1000 1000000

A tiny run is made to look as if it had taken that many steps: its journal repeats a real step, and
its checkpoint gets that number. One restart brings MLflow up to date, and the next is measured.
"""

import argparse
import tempfile
import time
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path

import orchestrator
from benchmarks.fault_job import write_job
from orchestrator.ledger import Ledger
from orchestrator.run_folder import RunFolder
from orchestrator.terminal import Terminal
from orchestrator.training.best import Best
from orchestrator.training.ranks import Ranks


def run_to(steps: int) -> float:
    """Return the CPU seconds that it takes, in all threads."""
    started = time.process_time()
    orchestrator.run("job.yaml", {"cluster.workers": 0, "train.steps": steps})
    return time.process_time() - started


def pretend(run: RunFolder, steps: int) -> None:
    """Make a run of one step into one of `steps`."""
    (step,) = (row["train"] for row in run.journal.new_rows() if "train" in row)
    ledger = Ledger(run.job(), Path(str(run.journal.path)), Terminal(), lambda: None, lambda: None)
    ledger.rewind(1)
    for number in range(2, steps + 1):
        ledger.post({"step": number, "train": step})
    tensors = list(run.checkpoints.read(1, Ranks.current(on_gpu=False)))
    run.checkpoints.commit(steps, run.checkpoints.write(steps, 0, tensors), asdict(Best()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 1_000_000])
    seconds = {}
    for steps in parser.parse_args().steps:
        with tempfile.TemporaryDirectory() as scratch, chdir(write_job(Path(scratch, "a")).parent):
            run_to(1)
            pretend(RunFolder(Path("runs/campaign").absolute()), steps + 500)
            run_to(steps + 501)
            seconds[steps] = run_to(steps + 502)
    for steps, taken in seconds.items():
        ratio = taken / next(iter(seconds.values()))
        print(f"After {steps:>10,} steps: {taken:.1f} CPU seconds, {ratio:.2f} times the first")


if __name__ == "__main__":
    main()
