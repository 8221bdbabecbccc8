"""Telling when a run has diverged."""

import math

from pipelines.errors import JobError


def require_finite(
    step: int, values: dict[str, float], outcome: str = "stopped without saving it"
) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise JobError(
                f"Step {step}: the {name} is {value}, so the run {outcome}. "
                "Try a lower train.lr or more train.warmup_steps."
            )
