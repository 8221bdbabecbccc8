"""What the user should know of a job's `train` keys, although the run can go on with them."""

from collections.abc import Iterator

from orchestrator.run_folder import RunFolder
from orchestrator.spec import Job
from pipelines.errors import listing


def train_notes(job: Job) -> Iterator[str]:
    """Yield the notes that can be given so far: `job` may leave its length open."""
    folder = RunFolder(job.folder)
    stored = folder.settings() if folder.has_results else {}
    steps = job.train.steps
    warmup = job.train.warmup_steps or stored.get("train.warmup_steps", 0)
    if steps and warmup > steps:
        fix = "Lower it."
        if stored:
            fix = "A run keeps its warm-up, so for a shorter one start again with name=NEW."
        yield (
            f"train.warmup_steps: the warm-up of {warmup:,} steps outlasts the run's {steps:,}, so "
            f"the rate stays under {steps / warmup:.1%} of train.lr. {fix}"
        )

    saved = folder.checkpoints.steps() if stored else []
    reached = max(saved, default=job.branch.step if job.branch else 0)
    wanted = job.train.keep_steps
    if late := [step for step in wanted if steps is not None and step > steps]:
        yield f"train.keep_steps: the run ends at step {steps}, before {_listed(late)}."
    if not job.branch and (gone := [s for s in wanted if s < reached and s not in saved]):
        yield f"train.keep_steps: the run has passed {_listed(gone)}, and has no such checkpoint."
    released = [s for s in stored.get("train.keep_steps", ()) if s in saved and s not in wanted]
    if released:
        yield (
            f"train.keep_steps no longer lists {_listed(released)}, so a later checkpoint may "
            "remove it. To keep it, stop the run now and list it."
        )


def _listed(steps: list[int]) -> str:
    return listing(map(str, steps))
