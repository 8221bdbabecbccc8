"""A study from its file to its table: all is checked and tokenized, and then the runs train."""

import signal
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from fractions import Fraction
from functools import partial
from typing import Any

from orchestrator import ray_job
from orchestrator.cluster import Cluster
from orchestrator.connection import Connection
from orchestrator.inputs import Inputs
from orchestrator.job import Run
from orchestrator.results import say_malformed
from orchestrator.run_folder import RunFolder
from orchestrator.signals import Stop, stop_request
from orchestrator.spec import Job
from orchestrator.study.folder import StudyFolder
from orchestrator.study.rehearsal import Rehearsed, SharedInputs, rehearsal, rehearsed_plans
from orchestrator.study.report import Report
from orchestrator.study.spec import Point, Study
from orchestrator.study.standings import Member, Standings
from orchestrator.terminal import Terminal
from orchestrator.threads import in_thread
from pipelines.cache import Mapper
from pipelines.errors import JobError

_LOOK_SECONDS = 0.5
_UNREGISTERED = {"register_as": None}


def prepare_study(study: Study) -> dict[str, Any]:
    """By stage, the statistics of its first run's data."""
    terminal, statistics = Terminal(), dict[str, Any]()
    with (
        ray_job.settled(study) as study,
        rehearsal(study, terminal, sampled=False) as runs,
        Connection(study.first_job.cache, terminal) as ray,
    ):
        for run, plan in rehearsed_plans(runs, partial(_mapper, ray, terminal), terminal):
            if (name := run.member.point.stage.name or study.name) not in statistics:
                statistics[name] = plan.statistics
                say_malformed(plan.statistics, terminal.of(name))
    return statistics


def run_study(study: Study) -> dict[str, Any]:
    terminal = Terminal()
    with ray_job.settled(study) as study, ExitStack() as stack:
        folder = StudyFolder(study.folder)
        with rehearsal(study, terminal, sampled=False) as runs:
            confirm = stack.enter_context(folder.claim())
            ray = stack.enter_context(Connection(folder.path, terminal))
            record = folder.record_here(study.first_job)
            standings = Standings(study, record)
            report = Report(study, record, standings, confirm, terminal)
            _prepare(runs, report, ray, terminal)
        standings.rankings = {run.member.point: run.ranking for run in runs}
        with stop_request() as stop, report.running():
            _Schedule(study, standings, report, ray, stop, terminal).run()
    if failed := sum(member.status == "failed" for member in standings.members.values()):
        raise JobError(
            f"{failed} of the study's {len(study.points)} runs failed. The same command tries "
            "those again."
        )
    return report.content


def _mapper(ray: Connection, terminal: Terminal, inputs: Inputs) -> Mapper:
    return Cluster(inputs.job, inputs.first_files, ray, terminal, trains=False).map


def _prepare(runs: list[Rehearsed], report: Report, ray: Connection, terminal: Terminal) -> None:
    """Refuse a run that the cluster could never train, and then tokenize all the data."""
    asked: list[object] = []
    for run in runs:
        job = run.inputs.job
        needs = (job.cluster, job.model.pretrained)
        if run.member.status != "finished" and needs not in asked:
            asked.append(needs)
            Cluster(job, {}, ray, terminal.of(run.member.name), trains=True).require_workers()
    for run, plan in rehearsed_plans(runs, partial(_mapper, ray, terminal), terminal):
        report.note_preparation(run.member.name, plan, run.inputs.preparation)


class _Schedule:
    """Starts each run once the stages that it needs have ended and the cluster has room for it."""

    def __init__(
        self,
        study: Study,
        standings: Standings,
        report: Report,
        ray: Connection,
        stop: Stop,
        terminal: Terminal,
    ) -> None:
        self._study, self._standings, self._report = study, standings, report
        self._ray, self._stop, self._terminal = ray, stop, terminal
        self._inputs = SharedInputs(lambda job: Inputs.of(job, terminal))
        self._waiting = {point: set(study.needs(point).values()) for point in study.points}
        self._running: dict[Future[None], tuple[Point, Fraction]] = {}

    def run(self) -> None:
        try:
            while self._running or (self._waiting and not self._stop):
                if not self._stop and (ready := self._ready()):
                    self._take_up(ready[0], len(ready) + len(self._running))
                else:
                    self._await_one()
        except BaseException:
            # A thread that used Ray after its end would start another, without our precautions.
            self._stop.signal, self._stop.at_once = self._stop.signal or signal.SIGTERM, True
            wait(self._running)
            raise
        self._stop.raise_if_asked()
        self._register_the_best()

    def _ready(self) -> list[Point]:
        unended = (*self._waiting, *(point for point, _ in self._running.values()))
        stages = {point.stage.name for point in unended}
        return [point for point, needs in self._waiting.items() if needs.isdisjoint(stages)]

    def _await_one(self) -> None:
        for ended in wait(self._running, _LOOK_SECONDS, FIRST_COMPLETED).done:
            del self._running[ended]
            ended.result()

    def _take_up(self, point: Point, company: int) -> None:
        best = {stage: self._standings.best(stage) for stage in self._waiting.pop(point)}
        if lacking := [stage for stage, member in best.items() if not member]:
            self._terminal.of(point.name).say(f"Skipped, as no run of {lacking[0]} has finished.")
            return
        member = self._standings.enter(point, {stage: one for stage, one in best.items() if one})
        job = member.job
        if point.values:  # Of a sweep only the best run is registered, once that is known.
            job = job.model_copy(update={"tracking": job.tracking.model_copy(update=_UNREGISTERED)})
        self._start(member, job, company)

    def _register_the_best(self) -> None:
        for stage in self._study.stages:
            best = self._standings.best(stage.name)
            if best and stage.sweep and best.job.tracking.register_as:
                self._start(best, best.job, company=1)

    def _start(self, member: Member, job: Job, company: int) -> None:
        terminal, held = self._terminal.of(member.name), ExitStack()

        def finish() -> None:
            with self._report.ending(member, terminal), held:
                member.summary = run.finish(self._stop, self._report.address)

        with self._report.ending(member, terminal, finishes=False), ExitStack() as claimed:
            inputs = self._inputs.of(job)
            job = inputs.job
            confirm = claimed.enter_context(RunFolder(job.folder).claim())
            cluster = Cluster(job, inputs.first_files, self._ray, terminal, trains=True)
            self._report.note_origin(member)
            run = Run(inputs, claimed.enter_context(cluster), confirm, terminal)
            share = Fraction(0) if run.is_finished else cluster.take_share(company)
            while sum(taken for _, taken in self._running.values()) + share > 1:
                self._await_one()
            if self._stop:
                member.status = "stopped"
                return
            if not run.is_idle:
                self._report.note_start(member)
            held.push(claimed.pop_all())
        if member.status == "failed":
            return
        if run.is_finished or job.cluster.workers == 0:
            finish()
        else:
            self._running[in_thread(finish)] = member.point, share
