"""Control and training. `run` is the way in from Python."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any


def run(
    job: str | PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] | Mapping[str, Any] = (),
) -> dict[str, Any]:
    """Runs or resumes a job, given as a YAML file or a mapping, and returns its summary.

    Overrides are `["train.steps=10"]` or `{"train.steps": 10}`. A mistake in the job or its data
    raises `pipelines.errors.InputError`.
    """
    # Imported late, because every command and every Ray worker imports this package.
    from orchestrator.job import run_job
    from orchestrator.job_file import load_job

    return run_job(load_job(job, overrides))
