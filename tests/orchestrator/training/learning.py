"""A learner and its batches, without a run around them."""

import math
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from multiprocessing import get_context

import pytest
import torch

from benchmarks.product import feed_of
from orchestrator.inputs import Inputs, evaluation_feed
from orchestrator.job_file import load_job
from orchestrator.terminal import Terminal
from orchestrator.training.evaluation import evaluate
from orchestrator.training.learner import Learner
from orchestrator.training.options import Schedule
from orchestrator.training.ranks import Ranks
from pipelines.cache import build

CPU = Ranks(torch.device("cpu"))
EXACT = "train={steps: 4, lr: 1e-3, warmup_steps: 0, schedule: constant, precision: fp32}"


def set_up(job, *overrides, ranks=CPU):
    if job["model"]["architecture"] == "bert":
        overrides = ["model.architecture=modernbert", *overrides]  # which has no dropout
    inputs = Inputs.of(load_job(job, [EXACT, *overrides]), Terminal())
    learner = Learner(inputs.task, Schedule.of(inputs.job.train), ranks)
    task, data = inputs.task, inputs.datasets["train"]
    valid = build(task.job.cache, data, task.recipe(training=False))
    feeds = replace(feed_of(inputs), steps=range(1, 5)), evaluation_feed(task, valid)
    return learner, *(replace(feed, ranks=ranks.size).local(ranks.rank) for feed in feeds)


def train(job, *overrides, ranks=CPU):
    learner, batches, valid = set_up(job, *overrides, ranks=ranks)
    results = [learner.step(batch) for batch in batches]
    with learner.sharding.whole() as model:
        return results, evaluate(learner.task, model, {"valid": lambda: valid}, ranks).metrics


def assert_agree(one, other, tolerance=1e-5):
    for ours, theirs in zip(one[0], other[0], strict=True):
        assert vars(ours) == pytest.approx(vars(theirs), abs=tolerance)
    # A perplexity is e to the loss, so the loss's bound holds for its logarithm.
    ours, theirs = (
        {name: math.log(value) if "perplexity" in name else value for name, value in scores.items()}
        for _, scores in (one, other)
    )
    assert ours == pytest.approx(theirs, abs=tolerance)


@contextmanager
def process_group(size, folder, backend="gloo", on_gpu=False):
    """Gives a call of `function(*arguments, ranks)` in each rank, which returns their results."""
    spawn = get_context("spawn")
    pools = [
        ProcessPoolExecutor(1, spawn, _join, (rank, size, folder / "store", backend))
        for rank in range(size)
    ]

    def call(function, *arguments):
        calls = [pool.submit(_as_rank, on_gpu, function, *arguments) for pool in pools]
        return [call.result() for call in calls]

    yield call
    for pool in pools:
        pool.shutdown()


def _join(rank, size, store, backend):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        backend, f"file://{store}", timedelta(minutes=2), rank=rank, world_size=size
    )


def _as_rank(on_gpu, function, *arguments):
    return function(*arguments, Ranks.current(on_gpu))
