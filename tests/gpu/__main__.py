"""`make gpu`: named checks, each in a process of its own and under a time limit.

Without a GPU the same checks run on the CPU, at toy sizes. docs/gpu-checks.md describes them.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.gpu.runner import Check, describe_machine, run_check

SPEED, JOBS, RANKS = (f"tests/gpu/check_{name}.py" for name in ("speed", "jobs", "ranks"))

# The most valuable first. Those of one stage run side by side, so a timed check has its own.
STAGES = [
    [Check("gpt2", 150, [f"{SPEED}::test_a_shipped_job[gpt2]"])],
    [
        Check("wikitext", 300, [f"{JOBS}::test_a_masked_model_learns_and_stock_agrees"]),
        Check("resume", 300, [f"{JOBS}::test_a_killed_run_resumes_with_the_same_batches"]),
        Check("encoders", 300, [JOBS, "-k", "prepare_to_predict and encoder"]),
        Check("decoders", 300, [JOBS, "-k", "prepare_to_predict and decoder"]),
        Check("curve", 300, [f"{JOBS}::test_a_bf16_loss_curve_follows_the_cpu_s_in_fp32"]),
        Check("ranks", 300, [RANKS]),
        Check("kernels", 300, ["-m", "gpu", "tests/orchestrator/models"]),
        Check("steps", 300, ["-m", "gpu", "-n", "3", "tests/orchestrator/training"]),
        Check("trainer-compile", 300, [f"{SPEED}::test_trainer_fills_its_compile_cache"]),
    ],
    [Check("modernbert", 300, [f"{SPEED}::test_a_shipped_job[modernbert-base]"])],
    [Check("llama", 300, [f"{SPEED}::test_a_shipped_job[llama-1b]"])],
    [Check("trainer", 300, [f"{SPEED}::test_beside_trainer"])],
]
NAMES = [check.name for stage in STAGES for check in stage]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"by default all: {' '.join(NAMES)}")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds wikitext2/")
    parser.add_argument("--results", type=Path, required=True, help="a JSON file to add to")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(NAMES):
        parser.error(f"there is no check {min(unknown)}. Choose from {', '.join(NAMES)}.")
    if not (options.data / "wikitext2" / "valid.txt").exists():
        parser.error(f"{options.data} lacks wikitext2/. jobs/wikitext2.yaml says how to get it.")

    chosen = options.checks or NAMES
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    machine = describe_machine()
    on_gpu = machine["device"] != "CPU"
    print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)
    with TemporaryDirectory() as scratch, ThreadPoolExecutor(len(NAMES) if on_gpu else 1) as pool:
        for stage in STAGES:
            running = {
                pool.submit(run_check, check, options.data, Path(scratch), on_gpu): check.name
                for check in stage
                if check.name in chosen
            }
            for ended in as_completed(running):
                outcome = ended.result()
                results[running[ended]] = outcome.summary() | machine
                options.results.write_text(json.dumps(results, indent=1) + "\n")
                print(outcome.describe(running[ended]), flush=True)
    sys.exit(any(results[name]["status"] != "passed" for name in chosen))


if __name__ == "__main__":
    main()
