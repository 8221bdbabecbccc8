"""Going through all of a study's runs before any trains, so that no mistake waits for its turn.

A model that has yet to be trained has a stand-in: its config and its tokenizer, without weights.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator import branches
from orchestrator.input_digests import input_digests
from orchestrator.inputs import Inputs, training_order
from orchestrator.job import require_buckets
from orchestrator.job_file import validated
from orchestrator.model_trial import try_model
from orchestrator.own_settings import as_begun, unset_keys
from orchestrator.plan import Plan, with_defaults
from orchestrator.results import say_malformed
from orchestrator.run_changes import refuse_changes
from orchestrator.run_folder import RunFolder
from orchestrator.run_record import Record
from orchestrator.spec import Job
from orchestrator.study.folder import StudyFolder
from orchestrator.study.spec import Chosen, Point, Study
from orchestrator.study.standings import Member, Ranking, Standings
from orchestrator.terminal import Terminal, quiet_libraries
from pipelines.cache import Mapper
from pipelines.errors import InputError
from pipelines.storage import digest, write_text


@dataclass(frozen=True)
class Rehearsed:
    member: Member
    inputs: Inputs
    where: str  # for messages
    ranking: Ranking
    statistics: dict[str, Any]  # of a sample of its data
    is_as_it_will_be: bool  # or else what it starts from is a stand-in
    trunk: "Rehearsed | None"  # the run that it branches from, if that is of the study


class SharedInputs:
    """The runs of a sweep mostly read the same data into the same model."""

    def __init__(self, make: Callable[[Job], Inputs]) -> None:
        self._make, self._made = make, dict[str, Inputs]()

    def of(self, job: Job) -> Inputs:
        job = as_begun(job)
        plain, free = job.to_plain(), ("name", "seed", "batch", "train", "tracking")
        rest = {key: value for key, value in plain.items() if key not in free}
        # A run that has trained its tokenizer keeps that one.
        kept = RunFolder(job.folder).has_results and isinstance(plain.get("tokenizer"), dict)
        key = digest(
            str(rest), job.train.activation_checkpointing, sorted(job.copies), kept and job.name
        )
        if key not in self._made:
            self._made[key] = self._make(job)
        return self._made[key].shared_with(job)


def check_study(study: Study) -> dict[str, Any]:
    """By stage, the statistics of a sample of its first run's data."""
    with rehearsal(study, terminal := Terminal(), sampled=True) as runs:
        firsts = {run.member.point.stage.name or study.name: run for run in reversed(runs)}
        for name, run in reversed(firsts.items()):
            say_malformed(run.statistics, terminal.of(name))
            for note in run.inputs.task.notes:
                terminal.of(name).say(note)
        terminal.say(f"The study has {len(runs):,} runs.")
        return {name: run.statistics for name, run in reversed(firsts.items())}


@contextmanager
def rehearsal(
    study: Study, terminal: Terminal, *, sampled: bool, until: Point | None = None
) -> Iterator[list[Rehearsed]]:
    """Unless `sampled`, it trains and stores the tokenizers. The stand-ins last until it ends."""
    quiet_libraries()
    require_buckets(study.first_job)
    with tempfile.TemporaryDirectory() as scratch:
        trial = _Rehearsal(study, Path(scratch), terminal, sampled)
        points = study.points[: study.points.index(until) + 1] if until else study.points
        for point in points:
            with _blaming(study.where(point)):
                trial.rehearse(point)
        yield list(trial.runs.values())


def rehearsed_plans(
    runs: list[Rehearsed], mapper_for: Callable[[Inputs], Mapper], terminal: Terminal
) -> Iterator[tuple[Rehearsed, Plan]]:
    """Tokenizes each run's data, and refuses what shows only then."""
    plans: dict[str, Plan] = {}
    for run in runs:
        inputs, job, own = run.inputs, run.inputs.job, terminal.of(run.member.name)
        with _blaming(run.where):
            corpora, order = inputs.corpora(mapper_for(inputs), own), None
            if job.branch and run.trunk and not RunFolder(job.folder).has_results:
                trunk = plans[run.trunk.member.name]
                _require_step(trunk.task.job, job.branch.step)
                fresh = training_order(job, corpora["train"])
                order, _ = fresh.going_on(trunk.order.bookmark(), job.branch.step)
            plans[run.member.name] = plan = Plan.of(inputs, corpora, own, order)
            digests = input_digests(plan.task, corpora) if run.is_as_it_will_be else None
            refuse_changes(plan.task.job, digests)
        yield run, plan


class _Rehearsal:
    def __init__(self, study: Study, scratch: Path, terminal: Terminal, sampled: bool) -> None:
        self._study, self._scratch, self._terminal = study, scratch, terminal
        self._standings = Standings(study, StudyFolder(study.folder).record())
        self._inputs = SharedInputs(Inputs.sampled if sampled else lambda j: Inputs.of(j, terminal))
        self._glances: dict[int, dict[str, Any]] = {}
        self._tried: set[int] = set()
        self.runs: dict[Point, Rehearsed] = {}

    def rehearse(self, point: Point) -> None:
        study, standings, needs = self._study, self._standings, self._study.needs(point)
        parents = {s: standings.best(s) or standings.of_stage(s)[0] for s in needs.values()}
        member = standings.enter(point, parents)
        chosen = {stage: Chosen(self._usable(one), one.tree) for stage, one in parents.items()}
        job = validated(study.tree_of(point, member.name, chosen), "the job")
        inputs, folder = self._inputs.of(job), RunFolder(job.folder)
        refuse_changes(with_defaults(inputs))
        stored = folder.summary()
        if stored.get("status") == "finished" and not folder.damaged_model_file():
            member.status, member.summary = "finished", stored

        trunk = self.runs[parents[name].point] if (name := needs.get("branch.run")) else None
        if job.branch and not folder.has_results:
            tokenizer = {"tokenizer": digest(inputs.task.tokenizer.get_vocab())}
            branches.require_fit(inputs.task, self._trunk_of(job, trunk), tokenizer)
        if (shared := id(inputs.datasets)) not in self._glances:
            self._glances[shared] = inputs.glance(self._terminal.of(member.name))
        if member.status != "finished" and shared not in self._tried:
            self._tried.add(shared)
            try_model(inputs.task, has_weights=not self._starts_from_a_stand_in(job))
        standings.rankings[point] = ranking = Ranking.of(point.stage, inputs.task)
        is_real = all(one.status == "finished" for one in parents.values())
        self.runs[point] = Rehearsed(
            member, inputs, study.where(point), ranking, self._glances[shared], is_real, trunk
        )

    def _starts_from_a_stand_in(self, job: Job) -> bool:
        return Path(job.model.pretrained or "").is_relative_to(self._scratch)

    def _trunk_of(self, job: Job, trunk: Rehearsed | None) -> RunFolder:
        assert job.branch
        if trunk:
            _require_step(trunk.inputs.job, job.branch.step)
            if RunFolder(real := trunk.member.job.folder).checkpoints.latest() < job.branch.step:
                return RunFolder(job.branch.run)  # It will keep the step when it gets there.
            return branches.parent_of(job.branch.model_copy(update={"run": real}))
        return branches.parent_of(job.branch)

    def _usable(self, member: Member) -> Any:
        """The run's folder, or a stand-in for it."""
        if member.status == "finished":
            return member.job.folder
        folder, inputs = RunFolder(self._scratch / member.name), self.runs[member.point].inputs
        if not folder.record():
            task, tokenizer = inputs.task, {"tokenizer": digest(inputs.task.tokenizer.get_vocab())}
            job = with_defaults(inputs)
            defaults = unset_keys(job.as_given, job)
            folder.begin(Record("", 0, tokenizer, {}, {}, job.to_plain(), defaults=defaults))
            for key, definition in inputs.trained_tokenizers.items():
                write_text(folder.trained_tokenizer(key), definition)
            task.export_outline(Path(str(folder.model)))
        return folder.path


def _require_step(trunk: Job, step: int) -> None:
    if trunk.train.steps is not None and step > trunk.train.steps:
        raise InputError(
            f"branch.step: {trunk.name} ends at step {trunk.train.steps}, before {step}. "
            "Lower it, or raise that stage's train.steps."
        )


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}, {str(error).removeprefix('the job, ')}") from None
