"""A study's `summary.json`, its parent run in MLflow, and its table on the terminal."""

import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from orchestrator import markdown, ray_job
from orchestrator.folder_lock import Confirm
from orchestrator.markdown import code
from orchestrator.plan import Plan
from orchestrator.run_folder import PENDING, RunFolder
from orchestrator.run_page import DESCRIPTION, add_datasets, common_tags
from orchestrator.study.folder import StudyFolder, StudyRecord
from orchestrator.study.spec import Study
from orchestrator.study.standings import Member, Standings
from orchestrator.tasks import Table
from orchestrator.terminal import Terminal, aligned
from orchestrator.tracker import Tracker
from orchestrator.tracking import Address
from orchestrator.yaml_text import dump_yaml
from pipelines.errors import JobError, hide_passwords, listing, one_line
from pipelines.storage import digest

if TYPE_CHECKING:
    from orchestrator.mlflow_entry import Entry

_HEADER = ("stage", "setting", "metric", "runs", "mean", "std", "min", "max")
_OF_A_RUN = ("steps", "mlflow_run_id", PENDING, "registered")
_DESCRIBED_ROWS = 30


class Report:
    """It stays silent, and changes nothing, for as long as no run has anything to do."""

    def __init__(
        self,
        study: Study,
        record: StudyRecord,
        standings: Standings,
        confirm: Confirm,
        terminal: Terminal,
    ) -> None:
        self._study, self._record, self._standings = study, record, standings
        self._folder, self._confirm, self._terminal = StudyFolder(study.folder), confirm, terminal
        self.address = replace(Address.of(study.first_job, record.identity), name=study.name)
        self.content = self._folder.summary()
        self._plans: dict[str, Plan] = {}
        self._tracker: Tracker | None = None
        self._lock = threading.RLock()

    def note_preparation(self, name: str, plan: Plan, metrics: Mapping[str, float]) -> None:
        """Once for all the runs that read the same tokens."""
        key = digest([corpus.key for corpus in plan.corpora.values()])
        self._plans.setdefault(key, plan)
        if key not in self._record.preparations:
            start = time.time() - metrics["prepare/seconds"]
            self._record.preparations[key] = {"for": name, "start": start, "metrics": metrics}
            self._folder.write_record(self._record)

    def note_origin(self, member: Member) -> None:
        if member.origin and self._record.remember(member.lineage, member.origin):
            self._folder.write_record(self._record)
            if member.name != member.point.name:
                self._terminal.say(
                    f"What {member.point.stage.name} starts from has changed, so it runs anew, in "
                    f"{member.name.partition('/')[0]}. Its earlier runs stay as they are."
                )

    def note_start(self, member: Member) -> None:
        self._open()
        if not member.summary:
            place = f"Run {len(self._standings.members)} of {len(self._study.points)}"
            origin = f", from {member.started_from}" if member.started_from else ""
            self._terminal.of(member.name).say(f"{place}{origin}.")
        self._write("running")

    @contextmanager
    def ending(
        self, member: Member, terminal: Terminal, *, finishes: bool = True
    ) -> Iterator[None]:
        """Around a part of a run, whose failure is its own and not the study's."""
        try:
            yield
        except Exception as error:
            is_foreseen = isinstance(error, JobError | OSError)
            if not is_foreseen:
                traceback.print_exception(error)
            member.status = "failed"
            member.error = (
                str(error) if is_foreseen else f"{type(error).__name__}: {one_line(error)}"
            )
            terminal.say(f"Failed. {member.error}")
        except (KeyboardInterrupt, SystemExit):
            member.status = "stopped"
            if threading.current_thread() is threading.main_thread():
                raise
        else:
            member.status = "finished" if finishes else member.status
        if self._tracker:
            self._write("running")

    @contextmanager
    def running(self) -> Iterator[None]:
        """However the study ends, its summary and MLflow say so."""
        status = "failed"
        try:
            yield
            members = self._standings.members.values()
            status = "failed" if any(one.status == "failed" for one in members) else "finished"
        except (KeyboardInterrupt, SystemExit):
            status = "stopped"
            raise
        finally:
            is_unchanged = not self._tracker and self._summary(status) == self.content
            if is_unchanged:
                self._terminal.say(f"{self._folder.path} is finished.")
            else:
                self._close(status)
            self._say_results()

    def _say_results(self) -> None:
        if rows := _cells(self.content["results"]):
            columns = [column for column in zip(_HEADER, *rows, strict=True) if any(column[1:])]
            words = sum(column[0] in _HEADER[:3] for column in columns)
            self._terminal.say(f"\n{aligned(list(zip(*columns, strict=True)), words)}")
        for status in ("failed", "skipped", "stopped", "waiting"):
            if names := [n for n, run in self.content["runs"].items() if run["status"] == status]:
                self._terminal.say(f"Not in the results, as {status}: {listing(names)}.")

    def _open(self) -> Tracker:
        if not self._tracker:
            self._tracker = Tracker(self.address, self.content.get("mlflow_run_id"), self._terminal)
            self._write("running")
            self._tracker.send(self._describe)
            self._tracker.attach("study.yaml", hide_passwords(dump_yaml(self._study.tree)))
            self._tracker.send(self._send_preparations)
            self._tracker.start(self._take_id)
        return self._tracker

    def _close(self, status: str) -> None:
        from orchestrator import pictures

        tracker = self._open()
        self._write(status)
        if results := self.content["results"]:
            tracker.attach("results.json", Table.of(list(map(_flat, results))))
            tracker.attach("results.png", lambda: pictures.results(results))
            tracker.send(self._send_scores)
        tracker.send(self._describe)
        tracker.send(lambda entry: entry.end_children())
        has_all = tracker.close(status)
        with self._lock:
            self._tracker = None
            self.content = self._summary(status) | ({} if has_all else {PENDING: True})
            self._folder.write_summary(self.content)

    def _write(self, status: str) -> None:
        with self._lock:
            self._confirm()
            self.content = self._summary(status) | {PENDING: True}
            self._folder.write_summary(self.content)

    def _summary(self, status: str) -> dict[str, Any]:
        standings, runs = self._standings, {}
        for point in self._study.points:
            if member := standings.members.get(point):
                runs[member.name] = _of_run(member, status)
            else:
                runs[point.name] = {"status": "skipped" if status == "failed" else "waiting"}
        best = {stage.name: standings.best(stage.name) for stage in self._study.stages}
        return {
            "status": status,
            "mlflow_run_id": self.content.get("mlflow_run_id"),
            "runs": runs,
            "best": {stage or self._study.name: one.name for stage, one in best.items() if one},
            "results": standings.results(),
        }

    def _take_id(self, run_id: str) -> None:
        with self._lock:
            if not self._tracker:
                return
            self.content["mlflow_run_id"] = run_id
            self._folder.write_summary(self.content)
        ray_job.point_to(run_id, self._terminal)

    def _describe(self, entry: "Entry") -> None:
        study, cells = self._study, _cells(self.content["results"])[:_DESCRIBED_ROWS]
        parts = [
            f"A study of {len(study.points):,} runs, nested under this one. Its folder is "
            f"{code(study.folder)}. To reproduce it, download `study.yaml` from its artifacts and "
            "run `samestep run study.yaml name=again` where the data lies.",
            markdown.table(_HEADER, [[*map(code, r[:3]), *r[3:]] for r in cells]) if cells else "",
        ]
        entry.describe({}, common_tags() | {DESCRIPTION: "\n\n".join(parts)})

    def _send_preparations(self, entry: "Entry") -> None:
        for key, plan in self._plans.items():
            done = self._record.preparations[key]
            metrics, name = done["metrics"], done["for"].partition("/")[0]
            child = entry.add_child(
                f"prepare {name}", key, done["start"], metrics["prepare/seconds"]
            )
            served = {0.0: "none", 1.0: "all"}.get(metrics["prepare/cached_share"], "some")
            note = f"Tokenizing the data of {code(done['for'])}. The cache served {served} of it."
            child.describe({}, {"cache_served": served, DESCRIPTION: note})
            child.log([(0, metrics)])
            add_datasets(child, plan)

    def _send_scores(self, entry: "Entry") -> None:
        """For each stage, those of its best run's group. They are logged anew as a study grows."""
        scores = {}
        for row in self.content["results"]:
            best = self._standings.best(row["stage"])
            if best and best.point.label(but="seed") == row["setting"]:
                scores["/".join(filter(None, [row["stage"], row["metric"]]))] = row["mean"]
        steps = sum(run.get("steps", 0) for run in self.content["runs"].values())
        entry.log([(steps, scores)])


def _of_run(member: Member, study_status: str) -> dict[str, Any]:
    status, summary = member.status, member.summary or {}
    if status in ("failed", "stopped"):
        summary = RunFolder(member.job.folder).summary() | {"metrics": {}}
    metrics = summary.get("metrics", {}).items()
    return {
        "status": "stopped" if status == "running" != study_status else status,
        **({"error": member.error} if member.error else {}),
        **{key: summary[key] for key in _OF_A_RUN if key in summary},
        **({"started_from": member.started_from} if member.started_from else {}),
        "metrics": {name: v for name, v in metrics if name.startswith(("valid/", "train/loss"))},
    }


def _cells(results: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    def numbers(row: Mapping[str, Any]) -> list[str]:
        spread = (row["std"], min(row["scores"]), max(row["scores"]))
        shown = spread if len(row["scores"]) > 1 else (None, None, None)
        return ["" if value is None else f"{value:.4f}" for value in (row["mean"], *shown)]

    return [
        [row["stage"], row["setting"], row["metric"], str(len(row["scores"])), *numbers(row)]
        for row in results
    ]


def _flat(row: Mapping[str, Any]) -> dict[str, Any]:
    spreads = row["metrics"].items()
    figures = {f"{name} {kind}": value for name, one in spreads for kind, value in one.items()}
    return {"stage": row["stage"], "setting": row["setting"], "runs": len(row["scores"]), **figures}
