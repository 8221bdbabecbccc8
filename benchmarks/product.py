"""Timing Samestep's steps: in a whole run, or on a machine that has no Ray."""

import time
import uuid
from typing import Any

import orchestrator
from orchestrator.inputs import Inputs, training_order
from orchestrator.job_file import load_job
from orchestrator.run_folder import RunFolder
from orchestrator.terminal import Terminal, quiet_libraries
from orchestrator.training.learner import Learner
from orchestrator.training.options import Schedule
from orchestrator.training.ranks import Ranks
from pipelines.feed import Feed

Step = dict[str, float]
"""Its "tokens", its "seconds", and how many of those it "waited" for data."""


def inputs_of(job: dict[str, Any]) -> Inputs:
    quiet_libraries()
    return Inputs.of(load_job(job), Terminal())


def feed_of(inputs: Inputs) -> Feed:
    steps = range(1, (inputs.job.train.steps or 0) + 1)
    order = training_order(inputs.job, inputs.corpus("train", map, Terminal()))
    return Feed(order, inputs.recipe("train"), steps)


def train_on_ray(job: dict[str, Any]) -> tuple[dict[str, Any], list[Step]]:
    """The summary, and the steps. No process of Ray's stays for another's turn."""
    job = job | {"name": uuid.uuid4().hex}
    summary = orchestrator.run(job)
    rows = RunFolder(load_job(job).folder).journal.new_rows()
    return summary, [row["train"] for row in rows if "train" in row]


def steps_on_ray(job: dict[str, Any]) -> list[Step]:
    return train_on_ray(job)[1]


def steps_here(job: dict[str, Any]) -> list[Step]:
    return train_here(inputs_of(job))[1]


def train_here(inputs: Inputs) -> tuple[Learner, list[Step]]:
    learner = Learner(inputs.task, Schedule.of(inputs.job.train), Ranks.current())
    steps, asked = [], time.perf_counter()
    for batch in feed_of(inputs).local():
        waited, tokens = time.perf_counter() - asked, learner.step(batch).tokens
        steps.append({"tokens": tokens, "seconds": time.perf_counter() - asked, "waited": waited})
        asked = time.perf_counter()
    return learner, steps


def total(steps: list[Step], key: str) -> float:
    return sum(step[key] for step in steps)
