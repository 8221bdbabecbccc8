"""Seconds from the command to the end of the first step, against a bare TorchTrainer.

    python -m benchmarks.start_up data/wikitext2/train.txt

Samestep runs jobs/wikitext2.yaml on one worker, with its cache filled. The bare trainer, on the
same private Ray, takes one batch of numbers from Ray Data through one linear layer.
"""

import argparse
import subprocess
import sys
import tempfile
import time

from benchmarks.turns import existing, positive, print_header, print_row, ratios, spread
from orchestrator.local_ray import local_ray

_FIRST_STEP = "Step 1/"


def bare(folder: str) -> None:
    with local_ray():
        import ray.data
        import ray.train
        import torch
        from ray.train.torch import TorchTrainer

        from orchestrator.ray_backend import FileStoreConfig

        def step() -> None:
            batch = next(
                iter(ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=8))
            )
            layer = torch.nn.Linear(8, 1)
            layer(batch["id"].float()).backward()
            torch.optim.AdamW(layer.parameters()).step()
            print(_FIRST_STEP, flush=True)

        TorchTrainer(
            step,
            torch_config=FileStoreConfig(backend="gloo"),
            datasets={"train": ray.data.range(8)},
            run_config=ray.train.RunConfig(storage_path=folder),
        ).fit()


def seconds_to_first_step(*arguments: str) -> float:
    started, command = time.perf_counter(), [sys.executable, *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        lines = [(time.perf_counter() - started, line) for line in run.stdout or ()]
    if run.returncode:
        raise SystemExit("".join(line for _, line in lines))
    return next(seconds for seconds, line in lines if _FIRST_STEP in line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=existing, help="WikiText-2's train.txt")
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        job = ["-m", "orchestrator", "run", "jobs/wikitext2.yaml", f"output={folder}"]
        job += [
            f"data.train={options.text}",
            "data.valid=null",
            "train.steps=2",
            "cluster.workers=1",
        ]
        program = f"from benchmarks.start_up import bare; bare({folder!r})"
        seconds_to_first_step(*job, "name=warm")
        ours, theirs = [], []
        for number in range(options.rounds):
            ours.append(seconds_to_first_step(*job, f"name=round-{number}"))
            theirs.append(seconds_to_first_step("-c", program))
    print_header("", "Samestep", "bare TorchTrainer", "ratio")
    figures = spread(ours, ".1f"), spread(theirs, ".1f"), spread(ratios(ours, theirs), ".2f")
    print_row("Seconds to the first step", *figures)


if __name__ == "__main__":
    main()
