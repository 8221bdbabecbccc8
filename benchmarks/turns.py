"""What the benchmarks share: a fresh process for each turn, and the spread of the turns."""

import multiprocessing
import statistics
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

from orchestrator.local_ray import environment
from orchestrator.training.process import worker_environment

Result = TypeVar("Result")


def apart(function: Callable[..., Result], *arguments: Any) -> Result:
    """In a new process that has the allocator settings of Samestep's workers."""
    spawn = multiprocessing.get_context("spawn")
    settings = worker_environment(on_gpu=torch.cuda.is_available())
    with environment(**settings), ProcessPoolExecutor(1, spawn) as process:
        return process.submit(function, *arguments).result()


def existing(given: str) -> Path:
    """A type of argument."""
    if not (path := Path(given).absolute()).exists():
        raise ArgumentTypeError(
            f"{given} does not exist. docs/performance.md says how to get the data."
        )
    return path


def positive(given: str) -> int:
    """A type of argument."""
    if int(given) < 1:
        raise ArgumentTypeError("it must be 1 or more.")
    return int(given)


def spread(values: Sequence[float], style: str = ",.0f") -> str:
    """The median, and in brackets the least and the most."""
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def ratios(values: Sequence[float], others: Sequence[float]) -> list[float]:
    """Within each round."""
    return [one / other for one, other in zip(values, others, strict=True)]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))
