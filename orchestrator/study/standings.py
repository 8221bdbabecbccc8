"""How a study's runs have ended, which of each stage is the best, and the table of results."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.job_file import Tree, validated
from orchestrator.run_folder import RunFolder
from orchestrator.spec import Job
from orchestrator.study.folder import StudyRecord
from orchestrator.study.spec import Chosen, Point, Stage, Study
from orchestrator.tasks import Task
from orchestrator.training.best import metric_named, watched_metric


@dataclass
class Member:
    """A run of the study."""

    point: Point
    name: str
    tree: Tree
    job: Job
    lineage: str  # its stage, and the stages that it needs
    origin: list[Any]  # the runs of those that it takes
    started_from: str | None  # the one among them whose weights it takes
    summary: dict[str, Any] = field(default_factory=dict)  # once it has finished
    status: str = "running"
    error: str = ""


@dataclass(frozen=True)
class Ranking:
    metric: str
    sign: int  # 1 if more is better

    @classmethod
    def of(cls, stage: Stage, task: Task) -> "Ranking":
        if stage.rank_by:
            metric = metric_named(stage.rank_by, "rank_by", task)
        elif split := next(iter(task.job.data.validation), None):
            metric = watched_metric(task) or f"{split}/{task.headline}"
        else:
            return cls("train/loss", -1)
        return cls(metric, task.metric_signs.get(metric.rpartition("/")[2], -1))


class Standings:
    def __init__(self, study: Study, record: StudyRecord) -> None:
        self._study, self._record = study, record
        self.members: dict[Point, Member] = {}
        self.rankings: dict[Point, Ranking] = {}

    def enter(self, point: Point, parents: Mapping[str, Member]) -> Member:
        """`parents` has, by stage, each run that it starts from."""
        study, needs = self._study, self._study.needs(point)
        # More steps make other weights, but leave a checkpoint and a tokenizer as they are.
        origin = [
            [
                parents[stage].name,
                parents[stage].summary.get("steps", 0) * (key == "model.pretrained"),
                RunFolder(parents[stage].job.folder).birth,
            ]
            for key, stage in needs.items()
        ]
        lineage = " ".join([point.stage.name, *(f"{key}={s}" for key, s in needs.items())])
        name = point.name_in(self._record.generation(lineage, origin))
        chosen = {stage: Chosen(one.job.folder, one.tree) for stage, one in parents.items()}
        tree = study.tree_of(point, name, chosen)
        weights = next((parents[s].name for key, s in needs.items() if key != "tokenizer"), None)
        job = validated(tree, study.where(point))
        self.members[point] = Member(point, name, tree, job, lineage, origin, weights)
        return self.members[point]

    def of_stage(self, name: str) -> list[Member]:
        points = (point for point in self._study.points if point.stage.name == name)
        return [self.members[point] for point in points if point in self.members]

    def best(self, stage: str) -> Member | None:
        """Of its finished runs; the earliest, if several tie."""

        def merit(member: Member) -> float:
            ranking, score = self.rankings[member.point], self.score(member)
            return float("-inf") if score is None else ranking.sign * score

        finished = (member for member in self.of_stage(stage) if member.status == "finished")
        return max(finished, key=merit, default=None)

    def score(self, member: Member) -> float | None:
        score = member.summary.get("metrics", {}).get(self.rankings[member.point].metric)
        return None if score is None else float(score)

    def results(self) -> list[dict[str, Any]]:
        """A row for each group of finished runs that differ only in their seed."""
        groups: dict[tuple[str, str], list[Member]] = {}
        for member in (m for stage in self._study.stages for m in self.of_stage(stage.name)):
            if member.status == "finished" and self.score(member) is not None:
                key = member.point.stage.name, member.point.label(but="seed")
                groups.setdefault(key, []).append(member)
        return [self._row(*key, members) for key, members in groups.items()]

    def _row(self, stage: str, setting: str, members: Sequence[Member]) -> dict[str, Any]:
        metric, each = (
            self.rankings[members[0].point].metric,
            [m.summary["metrics"] for m in members],
        )
        names = (name for name in each[0] if name.startswith("valid/") or name == metric)
        spreads = {name: _spread([metrics[name] for metrics in each]) for name in names}
        return {
            "stage": stage,
            "setting": setting,
            "task": members[0].job.task.type,
            "metric": metric,
            "scores": [metrics[metric] for metrics in each],
            **spreads[metric],
            "metrics": spreads,
        }


def _spread(values: Sequence[float]) -> dict[str, float | None]:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "std": deviation}
