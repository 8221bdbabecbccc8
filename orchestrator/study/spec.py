"""A study's file: its stages, their sweeps, and the job that each run gets."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Self

from orchestrator.job_file import (
    JobSource,
    Overrides,
    Tree,
    changes_in,
    origin_of,
    overridden,
    read_tree,
    validated,
    with_task_file,
)
from orchestrator.spec import NAMES_A_FOLDER, Job
from orchestrator.study.layers import merged, value_at, without
from orchestrator.study.overrides import with_overrides
from pipelines.errors import InputError, hide_passwords, suggest
from pipelines.places import Place
from pipelines.storage import digest

MAX_RUNS = 1000
REFERENCES = ("branch.run", "model.pretrained", "tokenizer")  # the keys that may name a stage

_OWN_KEYS = ("name", "stages", "sweep", "rank_by")  # which are not those of a run's job
_OF_THE_WHOLE = ("output", "tracking.uri", "tracking.experiment")
_PLAIN_VALUE = re.compile(r"[\w.+-]{1,24}")
_MAX_LABEL = 72


@dataclass(frozen=True, eq=False)
class Stage:
    name: str  # empty for the one stage of a plain job with a sweep
    keys: Tree
    sweep: dict[str, list[Any]]
    rank_by: str | None


@dataclass(frozen=True, eq=False)
class Point:
    """One run of a stage."""

    stage: Stage
    values: dict[str, Any]  # of the sweep's keys

    @property
    def name(self) -> str:
        return self.name_in(0)

    def name_in(self, generation: int) -> str:
        """Its folder, within the study's."""
        label = self.label()
        if len(label) > _MAX_LABEL:
            label = f"{label[: _MAX_LABEL - 9]}-{digest(label)[:8]}"
        return "/".join(
            filter(None, [self.stage.name + f"~{generation + 1}" * bool(generation), label])
        )

    def label(self, but: str = "") -> str:
        keys = sorted(self.values.keys() - {but})
        return ",".join(f"{key}={_spelled(self.values[key])}" for key in keys)


@dataclass(frozen=True)
class Chosen:
    """The run of an earlier stage that another one starts from."""

    folder: Place
    tree: Tree


class Outline(NamedTuple):
    tree: Tree
    job: Job


@dataclass(frozen=True)
class Study:
    tree: Tree  # with the overrides applied
    origin: str
    stages: tuple[Stage, ...]

    @classmethod
    def of(cls, tree: Tree, origin: str) -> Self:
        """Checks all that needs no data."""
        study = cls(tree, origin, tuple(_stages(tree, origin)))
        if (runs := sum(prod(map(len, one.sweep.values())) for one in study.stages)) > MAX_RUNS:
            raise InputError(f"{origin}, sweep: it has {runs:,} runs, of at most {MAX_RUNS:,}.")
        if "name" not in tree or "/" in study.name:
            problem = NAMES_A_FOLDER if "name" in tree else "this key is missing. Add it."
            raise InputError(f"{origin}, name: {problem}")
        _ = study.outlines  # which checks each run's job
        return study

    @property
    def name(self) -> str:
        return str(self.tree["name"])

    @cached_property
    def folder(self) -> Place:
        return self.first_job.output / self.name

    @cached_property
    def points(self) -> list[Point]:
        return [
            Point(stage, dict(zip(stage.sweep, values, strict=True)))
            for stage in self.stages
            for values in product(*stage.sweep.values())
        ]

    def overridden(self, changes: Mapping[str, Any]) -> Self:
        return self.of(with_overrides(self.tree, changes, self.origin), self.origin)

    def where(self, point: Point) -> str:
        return f"{self.origin}, {point.name}"

    def needs(self, point: Point) -> dict[str, str]:
        """By key, the earlier stages that it names."""
        own = self._layered(point, self._shared)
        names, place = [stage.name for stage in self.stages], self.stages.index(point.stage)
        given = {key: value_at(own, key) for key in REFERENCES}
        needs = {key: str(value) for key, value in given.items() if str(value) in names}
        for key, value in given.items():
            # A slip in a stage's name would be taken for a model's name on the hub.
            is_word = key not in needs and re.fullmatch(r"[\w-]+", str(value or ""))
            near = get_close_matches(str(value), names[:place], 1, cutoff=0.85) if is_word else []
            if near and not Path(str(value)).exists():
                raise InputError(
                    f"{self.where(point)}, {key}: there is no stage {value}. Did you mean "
                    f"{near[0]}? For a model on the hub, write OWNER/NAME."
                )
        for key, name in needs.items():
            if name not in names[:place]:
                raise InputError(
                    f"{self.where(point)}, {key}: the stage {name} must come before this one. "
                    f"Move it up; or for a folder of that name, write ./{name}."
                )
        if "branch.run" not in needs:
            return needs
        named = self._layered(point, {})  # A branch takes its parent's keys, not the study's.
        return {key: name for key, name in needs.items() if value_at(named, key) is not None}

    def tree_of(self, point: Point, name: str, chosen: Mapping[str, Chosen]) -> Tree:
        """`name` is the run's within the study, and `chosen` has each stage that it needs."""
        needs, base = self.needs(point), self._shared
        if parent := needs.get("branch.run"):
            base = without(chosen[parent].tree, "branch", "train.keep_steps", "tracking.register")
        tree = self._layered(point, base) | {"name": f"{self.name}/{name}"}
        for key, stage in needs.items():
            folder = chosen[stage].folder
            tree = overridden(tree, {key: str(folder if key == "branch.run" else folder / "model")})
        kept = value_at(tree, "train.keep_steps") or []
        if (wanted := self._branched_steps.get(point.stage.name)) and isinstance(kept, list):
            tree = overridden(tree, {"train.keep_steps": [*kept, *wanted]})
        return tree

    @cached_property
    def outlines(self) -> list[Outline]:
        """Each run's, as if the first run of every stage were its best."""
        chosen: dict[str, Chosen] = {}
        outlines = []
        for point in self.points:
            tree = self.tree_of(point, point.name, chosen)
            outlines.append(Outline(tree, job := validated(tree, self.where(point))))
            chosen.setdefault(point.stage.name, Chosen(job.folder, tree))
        return outlines

    @property
    def first_job(self) -> Job:
        """Which has the output and the tracking of them all."""
        return self.outlines[0].job

    @cached_property
    def _shared(self) -> Tree:
        return without(self.tree, *_OWN_KEYS)

    @cached_property
    def _branched_steps(self) -> dict[str, list[int]]:
        """By stage. A step that is no number is refused where the branch gives it."""
        steps: dict[str, set[int]] = {}
        for point in self.points:
            step = str(value_at(self._layered(point, self._shared), "branch.step"))
            if (parent := self.needs(point).get("branch.run")) and re.fullmatch(r"[1-9]\d*", step):
                steps.setdefault(parent, set()).add(int(step))
        return {stage: sorted(some) for stage, some in steps.items()}

    def _layered(self, point: Point, base: Tree) -> Tree:
        tree = merged(base, point.stage.keys)
        for key, value in point.values.items():
            layer = value
            for part in reversed(key.split(".")):
                layer = {part: layer}
            is_section = "." not in key or key in REFERENCES
            try:
                tree = merged(tree, layer) if is_section else overridden(tree, {key: value})
            except InputError as error:
                raise InputError(f"{self.where(point)}, sweep: {error}") from None
        return tree


def load(source: JobSource, overrides: Overrides = ()) -> Job | Study:
    (tree, folder), changes, origin = read_tree(source), changes_in(overrides), origin_of(source)
    if not {"stages", "sweep", "rank_by"} & {
        key.partition(".")[0] for key in (*map(str, tree), *changes)
    }:
        return validated(with_task_file(overridden(tree, changes), folder), origin)
    tree = with_task_file(with_overrides(tree, changes, origin), folder)
    if tree.get("stages"):
        tree["stages"] = [with_task_file(stage, folder) for stage in tree["stages"]]
    elif not tree.get("sweep"):
        return validated(without(tree, *_OWN_KEYS[1:]), origin)
    return Study.of(tree, origin)


def _stages(tree: Tree, origin: str) -> Iterator[Stage]:
    for stage in tree.get("stages") or [{"name": ""}]:
        where, keys = ", ".join(filter(None, [origin, stage["name"]])), without(stage, *_OWN_KEYS)
        takes_sweep = stage.get("sweep", {}) is not None and not keys.get("branch")
        inherited = (tree.get("sweep") or {}) if takes_sweep else {}
        sweep = {key: values for key, values in inherited.items() if value_at(keys, key) is None}
        sweep |= stage.get("sweep") or {}
        sweep = {key: values for key, values in sweep.items() if values is not None}
        for key, values in sweep.items():
            _check_sweep(key, values, where)
        settings = [keys, *(overridden({}, {k: v}) for k, values in sweep.items() for v in values)]
        for key in (*_OF_THE_WHOLE, "stages"):
            if any(value_at(one, key) is not None for one in (stage, *settings)):
                raise InputError(f"{where}, {key}: it is the whole study's. Set it at the top.")
        rank_by = stage.get("rank_by", tree.get("rank_by") if sweep else None)
        yield Stage(stage["name"], keys, sweep, None if rank_by is None else str(rank_by))


def _check_sweep(key: str, values: Any, where: str) -> None:
    first, known = key.partition(".")[0], Job.model_fields.keys() - {"name"}
    if first not in known or not re.fullmatch(r"[\w.-]{1,200}", key):
        problem = f"it is no key that a sweep can set. {suggest(first, known)}"
    elif not (isinstance(values, list) and values):
        problem = "give a list of its values, as in [1, 2, 3]."
    elif len(set(spelled := list(map(_spelled, values)))) < len(values):
        problem = f"{max(spelled, key=spelled.count)} is there twice. Remove one."
    else:
        return
    raise InputError(f"{where}, sweep, {key}: {problem}")


def _spelled(value: Any) -> str:
    """As part of a folder's name. Two values that differ are not spelled alike."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=False, default=str)
    if _PLAIN_VALUE.fullmatch(text):
        return text
    words = re.findall(r"[^\W_]+", hide_passwords(text).rpartition("/")[2])
    return "-".join([*filter(None, ["-".join(words)[-24:].strip("-")]), digest(text)[:6]])
