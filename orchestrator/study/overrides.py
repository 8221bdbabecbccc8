"""Overrides on a study, whose stages and sweeps are put into one form first."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.job_file import Tree, overridden
from orchestrator.study.layers import without
from pipelines.errors import InputError, suggest

_STAGE_NAME = re.compile(r"\w[\w-]{0,39}")


def with_overrides(tree: Tree, changes: Mapping[str, Any], origin: str) -> Tree:
    """A key is set for every run, whatever its stage says; stages.NAME.KEY for one stage's."""
    for key, value in changes.items():
        stages = (tree := _tidied(tree, origin)).get("stages") or []
        if key.startswith("stages."):
            name, _, inner = key.removeprefix("stages.").partition(".")
            if name not in (names := [stage["name"] for stage in stages]) or not inner:
                hint = suggest(name, names) if names else "This job has none."
                raise InputError(f"{key}: write stages.NAME.KEY=VALUE, with a stage's name. {hint}")
            changed = [_set(one, inner, value) if one["name"] == name else one for one in stages]
            tree = tree | {"stages": changed}
            continue
        tree = _set(tree, key, value)
        if stages and key not in ("name", "stages"):
            inner = key.removeprefix("sweep.")
            tree["stages"] = [
                _unswept(without(stage, inner, others=True), inner) for stage in stages
            ]
    return _tidied(tree, origin)


def _set(layer: Tree, key: str, value: Any) -> Tree:
    if key.startswith("sweep."):
        return layer | {"sweep": (layer.get("sweep") or {}) | {key.removeprefix("sweep."): value}}
    return _unswept(overridden(layer, {key: value}), key)


def _unswept(layer: Tree, key: str) -> Tree:
    if not isinstance(sweep := layer.get("sweep"), dict):
        return layer
    return layer | {"sweep": {k: v for k, v in sweep.items() if not f"{k}.".startswith(f"{key}.")}}


def _tidied(tree: Tree, origin: str) -> Tree:
    """With stages that have names, and with sweeps whose keys are dotted."""

    def tidy(layer: Tree, where: str) -> Tree:
        if not isinstance(sweep := layer.get("sweep"), dict | None):
            raise InputError(f"{where}, sweep: give keys with lists, as in {{seed: [1, 2, 3]}}.")
        return layer | ({"sweep": dict(_dotted(sweep))} if sweep else {})

    if (stages := tree.get("stages")) is None:
        return tidy(tree, origin)
    if not (isinstance(stages, list) and stages and all(isinstance(one, dict) for one in stages)):
        raise InputError(f"{origin}, stages: give a list, each entry with a name and a job's keys.")
    names = [str(stage.get("name", "")) for stage in stages]
    for number, name in enumerate(names, start=1):
        if not _STAGE_NAME.fullmatch(name) or name.lower() in map(str.lower, names[: number - 1]):
            raise InputError(
                f"{origin}, stage {number}, name: give it one of its own, of up to 40 letters, "
                "digits, _ and -."
            )
    named = zip(stages, names, strict=True)
    tidied = [tidy(stage | {"name": name}, f"{origin}, {name}") for stage, name in named]
    return tidy(tree, origin) | {"stages": tidied}


def _dotted(sweep: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, values in sweep.items():
        if isinstance(values, dict):
            yield from _dotted(values, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", values
