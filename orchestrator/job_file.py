"""Reading a job from YAML and overrides, with a message for each mistake."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orchestrator.run_place import at_its_place
from orchestrator.spec import Job
from orchestrator.user_task import file_beside
from orchestrator.yaml_text import MAX_DEPTH, dump_yaml, parse_yaml
from pipelines.errors import InputError, hide_passwords
from pipelines.places import Place, place
from pipelines.sources.compression import plain_name
from pipelines.sources.lines import TextFile

MAX_JOB_BYTES = 1 << 20

# Setting one of a pair takes the other's place.
ALTERNATIVES = [
    {"train.steps", "train.epochs"},
    {"batch.tokens", "batch.examples"},
    {"model.architecture", "model.pretrained"},
]

JobSource = str | PathLike[str] | Place | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]
Tree = dict[str, Any]
"""A job, or a part of one, as YAML gives it: not yet checked."""


def load_job(job: JobSource, overrides: Overrides = ()) -> Job:
    return validated(read_job(job, overrides), origin_of(job))


def read_job(job: JobSource, overrides: Overrides) -> Tree:
    tree, folder = read_tree(job)
    return with_task_file(overridden(tree, changes_in(overrides)), folder)


def origin_of(job: JobSource) -> str:
    return "the job" if isinstance(job, Mapping) else str(job)


def read_tree(job: JobSource) -> tuple[Tree, Path]:
    """And the folder in which a task of the user's own is looked for."""
    if isinstance(job, Mapping):
        return _plain(job), Path()
    file = given_place(str(job)) if "://" in str(job) else Path(str(job))
    tree = {"name": plain_name(file).stem} | read_mapping(file)
    if file.name == "job.yaml" and (file.parent / "run.json").is_file():
        tree = at_its_place(tree, file.parent)
    return tree, file.parent if isinstance(file, Path) else Path()


def changes_in(overrides: Overrides) -> dict[str, Any]:
    """By dotted key."""
    return _plain(overrides) if isinstance(overrides, Mapping) else dict(map(_split, overrides))


def overridden(tree: Tree, changes: Mapping[str, Any]) -> Tree:
    tree = dict(tree)
    for key, value in changes.items():
        _override(tree, key, value, changes)
    return tree


def with_task_file(tree: Tree, folder: Path) -> Tree:
    task = {"type": tree["task"]} if isinstance(tree.get("task"), str) else tree.get("task")
    is_open = isinstance(task, dict) and not task.get("file")
    if task and is_open and (file := file_beside(str(task.get("type")), folder)):
        return tree | {"task": task | {"file": str(file)}}
    return tree


def validated(tree: dict[str, Any], origin: str) -> Job:
    try:
        return Job.model_validate(tree)
    except ValidationError as error:
        raise InputError(describe(origin, error)) from None


def source_keys(given: str, name: str) -> dict[str, Any]:
    """From the command line's argument `name`, which is a source's mapping or else a path."""
    if given.startswith("{") and not Path(given).exists():
        return parse_yaml(given, name)
    return {"path": given}


def given_place(text: str) -> Place:
    """From the command line."""
    try:
        return place(text)
    except ValueError as error:
        raise InputError(f"{text}: {error}") from None


def read_mapping(path: Place) -> dict[str, Any]:
    if not path.is_file():
        own = f", such as {path / 'job.yaml'}" if (path / "job.yaml").is_file() else ""
        raise InputError(f"{path} is not a file. Give the path of a job's YAML file{own}.")
    tree = parse_yaml(TextFile(path).whole(MAX_JOB_BYTES, "Is it a job file?") + "\n", str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path} is not a job. Write `key: value` lines for task, data and model.")
    return tree


def to_yaml(job: Job) -> str:
    return dump_yaml(job.to_plain())


def describe(origin: str, error: ValidationError) -> str:
    """The first mistake. The others are often its echoes."""
    first = error.errors()[0]
    parts = [*first["loc"], *([first["ctx"]["key"]] if first["type"] == "bad_key" else [])]
    key = ".".join(part for part in parts if isinstance(part, str) and not part.startswith("<"))
    return f"{origin}, {key}: {_problem(first)}"


def _problem(error: ErrorDetails) -> str:
    given = hide_passwords(repr(error["input"]))[:60]
    match error["type"]:
        case "bad_key":
            return error["msg"]
        case "value_error":
            return str(error["ctx"]["error"])
        case "missing":
            return "this key is missing. Add it."
        case "string_pattern_mismatch":
            return f"{given} cannot be a name here. Use a short one of letters, digits, _ and -."
        case "bool_parsing" | "bool_type":
            return f"it must be true or false, or be left out, not {given}."
        case "model_type" | "dict_type":
            return f"expected keys and values, as in {{key: value}}, not {given}."
        case _:
            return f"{error['msg'].replace('Input should', 'it must', 1)}, not {given}."


def _plain(value: Any) -> Any:
    """A copy of what Python passed in, with paths as YAML would give them."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return fspath(value) if isinstance(value, PathLike) else deepcopy(value)


def _split(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not (key.strip() and equals):
        raise InputError(f"{override!r} is not an override. Write key=value, as in train.steps=10.")
    return key.strip(), parse_yaml(value, f"the override of {key}")


def _override(tree: dict[str, Any], key: str, value: Any, changes: Mapping[str, Any]) -> None:
    *sections, last = key.split(".")
    if len(sections) > MAX_DEPTH:
        raise InputError(f"{key[:60]}...: a key has at most {MAX_DEPTH} parts.")
    for depth, section in enumerate(sections, start=1):
        inner = {} if tree.get(section) is None else tree[section]
        if not isinstance(inner, dict):
            outer = ".".join(sections[:depth])
            raise InputError(f"{key}: {outer} has no keys here. Set all of it: {outer}={{...}}.")
        # A copy, since a YAML alias may share this mapping with another key.
        tree[section] = tree = dict(inner)
    tree[next((known for known in tree if str(known) == last), last)] = value  # 0 is a key too
    if key in ("model.pretrained", "model.architecture") and "model.revision" not in changes:
        tree.pop("revision", None)  # which was of the other model
    for pair in ALTERNATIVES:
        if key in pair and value is not None:
            for other in pair - changes.keys():
                tree.pop(other.split(".")[-1], None)
