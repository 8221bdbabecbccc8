"""Real tokens per second: Samestep against Hugging Face Trainer, in turns.

    python -m benchmarks.against_trainer DATA [CASE[:PRECISION] ...]

docs/performance.md has the method.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import Case, cases, useful_operations
from benchmarks.peer import Peer
from benchmarks.product import feed_of, inputs_of, steps_here, steps_on_ray, total
from benchmarks.turns import apart, existing, positive, print_header, print_row, ratios, spread
from orchestrator.models.cpu_kernels import product
from orchestrator.training.precision import has_bf16
from orchestrator.training.ranks import Ranks

SET_UPS = ("padded", "bucketed", "concatenated")
_BERTS = ["bert-128x2", "bert-256x4", "bert-768x12"]
_OTHERS = ["modernbert-128x2", "modernbert-256x4", "translation", "causal"]

Rounds = dict[str, list[float]]
"""By what was measured, its figure in each round."""


def matmul_peak(precision: str) -> float:
    """Operations per second: the best of any product, by torch's own kernel or by Samestep's."""
    device, best = Ranks.current().device, 0.0
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    kernels: list[Any] = [torch.matmul, product]
    for size in (1024, 2048) if device.type == "cpu" else (8192,):
        square = torch.randn(size, size, dtype=dtype, device=device)
        for multiply in kernels * 12:
            started = time.perf_counter()
            multiply(square, square)[0, 0].item()
            best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


def peer_speeds(job: dict[str, Any], case: Case, seed: int) -> dict[str, float]:
    peer = Peer(inputs_of(job))
    return {
        set_up: peer.speed(set_up, steps, case.peer_passes, seed)
        for set_up, steps in case.peer_steps.items()
    }


def compare(job: dict[str, Any], case: Case, rounds: int, *, with_ray: bool) -> Rounds:
    results, precision = defaultdict(list), job["train"]["precision"]
    for seed in range(1, rounds + 1):
        feed = feed_of(inputs := inputs_of(seeded := job | {"seed": seed}))
        steps = apart(steps_on_ray if with_ray else steps_here, seeded)[case.warm_up_steps :]
        seconds = total(steps, "seconds")
        figures = {"samestep": total(steps, "tokens") / seconds}
        figures |= {"waited": total(steps, "waited") / seconds}
        figures |= apart(peer_speeds, seeded, case, seed)
        if inputs.job.task.type == "masked_lm":
            config = inputs.task.blueprint.config  # type: ignore[attr-defined]
            batches = map(feed.global_batch, feed.steps[case.warm_up_steps :])
            figures["useful"] = sum(useful_operations(config, one) for one in batches) / seconds
            figures["peak"] = apart(matmul_peak, precision)
        print(f"Round {seed}: {figures}", file=sys.stderr)
        for name, figure in figures.items():
            results[name].append(figure)
    return results


def report(results: dict[str, Rounds]) -> None:
    print_header("tokens per second", "Samestep", *SET_UPS)
    for name, rounds in results.items():
        print_row(name, *(spread(rounds[s]) if s in rounds else "" for s in ("samestep", *SET_UPS)))
    print()
    print_header("Samestep over", *SET_UPS, "share of peak", "waits for data")
    for name, rounds in results.items():
        over = (ratios(rounds["samestep"], rounds[s]) if s in rounds else [] for s in SET_UPS)
        share = ""
        if "useful" in rounds:
            alike = (other for key, other in results.items() if key.split()[-1] == name.split()[-1])
            peak = max(figure for other in alike for figure in other.get("peak", ()))
            share = f"{statistics.median(rounds['useful']) / peak:.0%} of {peak / 1e9:,.0f} GFLOP/s"
        cells = (spread(values, ".2f") if values else "" for values in over)
        print_row(name, *cells, share, f"{max(rounds['waited']):.2%}")


def draw(results: dict[str, Rounds], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.45 * len(results)), layout="constrained")
    axes = figure.subplots()
    for shift, set_up in ((-0.2, "bucketed"), (0.2, "concatenated")):
        rows = {
            row + shift: statistics.median(ratios(rounds["samestep"], rounds[set_up]))
            for row, rounds in enumerate(results.values())
            if set_up in rounds
        }
        bars = axes.barh(list(rows), list(rows.values()), height=0.38, label=f"Trainer, {set_up}")
        axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(results)), list(results))
    axes.set_xlabel("Samestep's real tokens per second, over Trainer's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "data", type=existing, help="the folder that holds wikitext2/ and multi30k/"
    )
    parser.add_argument("cases", nargs="*", help="such as bert-128x2 or modernbert-base:bf16")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased", help="of encoders")
    parser.add_argument("--without-ray", action="store_true", help="feed it in its own process")
    parser.add_argument("--compile", action="store_true", help="set Samestep's train.compile")
    parser.add_argument("--chart", type=Path, help="a picture to write")
    parser.add_argument("--json", type=Path, help="a file for every round's figures")
    options = parser.parse_intermixed_args()

    known, results = cases(options.data, options.tokenizer), {}
    in_bf16 = [f"{name}:bf16" for name in _BERTS if has_bf16(Ranks.current().device)]
    chosen = [given.partition(":")[::2] for given in options.cases or _BERTS + in_bf16 + _OTHERS]
    if unknown := {name for name, _ in chosen} - known.keys():
        parser.error(f"there is no case {min(unknown)}. Choose from {', '.join(known)}.")
    if unknown := {precision for _, precision in chosen} - {"", "fp32", "bf16"}:
        parser.error(f"there is no precision {min(unknown)}. Choose fp32 or bf16.")
    for name, _ in chosen:
        source = known[name].job["data"]["train"]
        if not Path(file := source if isinstance(source, str) else source["source"]).exists():
            parser.error(f"{name} needs {file}. docs/performance.md says how to get the data.")
    with tempfile.TemporaryDirectory() as output:
        for name, precision in chosen:
            case, precision = known[name], precision or "fp32"
            train: dict[str, Any] = {"steps": case.warm_up_steps + case.steps, "warmup_steps": 0}
            train |= {"lr": 1e-4, "precision": precision, "compile": options.compile}
            job = case.job | {
                "name": name,
                "output": output,
                "train": train,
                "cluster": {"workers": 1},
            }
            rounds = compare(job, case, options.rounds, with_ray=not options.without_ray)
            results[f"{name}, {precision}"] = rounds
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    report(results)
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
