"""Control and training. `run` is the way in from Python."""

# ruff: noqa: E402

from orchestrator.shadowing import protect_imports

protect_imports()  # before any import that a file of the user's could shadow

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

SCHEMA = Path(__file__).with_name("job.schema.json")


def run(
    job: str | PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] | Mapping[str, Any] = (),
) -> dict[str, Any]:
    """Runs or resumes a job or a study, given as a YAML file or a mapping. Returns its summary.

    Overrides are `["train.steps=10"]` or `{"train.steps": 10}`. A mistake in the job or its data
    raises `pipelines.errors.InputError`.
    """
    # Imported late, because every command and every Ray worker imports this package.
    from orchestrator.job import run_job
    from orchestrator.stderr import lasting_stderr
    from orchestrator.study.runner import run_study
    from orchestrator.study.spec import Study, load

    with lasting_stderr():
        loaded = load(job, overrides)
        return run_study(loaded) if isinstance(loaded, Study) else run_job(loaded)
