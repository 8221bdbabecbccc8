"""`samestep inspect`: the exact batch of a step, for people or as JSON."""

import json

from rich.console import Console

from orchestrator.branches import order_of
from orchestrator.inputs import Inputs
from orchestrator.own_settings import as_begun
from orchestrator.spec import Job
from orchestrator.study.rehearsal import rehearsal, rehearsed_plans
from orchestrator.study.spec import Study
from orchestrator.tasks import Task
from orchestrator.terminal import Terminal, marked
from pipelines.errors import InputError, listing
from pipelines.feed import Feed
from pipelines.order import Order


def inspect_step(spec: Job | Study, stage: str | None, step: int | None, as_json: bool) -> None:
    terminal = Terminal()
    if isinstance(spec, Study):
        task, order = _of_study(spec, stage, terminal)
    elif stage:
        raise InputError("--stage: this job has no stages. Leave it out.")
    else:
        inputs = Inputs.of(as_begun(spec), terminal)
        task = inputs.task
        order = order_of(inputs.job, inputs.corpus("train", map, terminal), terminal)
    job = task.job
    first = job.branch.step + 1 if job.branch else 1
    if (step := step or first) < first:
        raise InputError(f"--step: this branch starts at step {first}. Inspect its parent.")

    batch = Feed(order, task.recipe(training=True), range(0)).global_batch(step)
    examples, names = batch.drop_columns("length").to_pylist(), job.data.source_names
    sources = [names[source] for source in order.select(range(step, step + 1)).sources]
    if as_json:
        print(
            json.dumps({"examples": examples} | ({"sources": sources} if job.data.weights else {}))
        )
        return
    console = Console(soft_wrap=True)
    print(f"Step {step}: {len(batch)} examples, {batch['length'].to_numpy().sum()} tokens")
    for example, source in zip(examples, sources, strict=True):
        origin = f"{source}: " * (len(names) > 1)
        console.print(marked("\n", (origin, "dim"), task.show(example)))


def _of_study(study: Study, wanted: str | None, terminal: Terminal) -> tuple[Task, Order]:
    """A stage stands for its first run."""
    names = [name for point in study.points for name in (point.name, point.stage.name) if name]
    if wanted and wanted not in names:
        raise InputError(
            f"--stage: there is no {wanted}. Choose from {listing(dict.fromkeys(names))}."
        )
    chosen = next(p for p in study.points if wanted in (None, p.name, p.stage.name))
    with rehearsal(study, terminal, sampled=False, until=chosen) as runs:
        *_, (_, plan) = rehearsed_plans(runs, lambda _: map, terminal)
        return plan.task, plan.order
