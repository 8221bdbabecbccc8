"""Reading a job from YAML and overrides, with a message for each mistake."""

import io
from collections.abc import Mapping, Sequence
from copy import deepcopy
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.error import MarkedYAMLError

from orchestrator.spec import Job
from orchestrator.user_task import file_beside
from pipelines.errors import InputError, hide_passwords, one_line
from pipelines.places import Place, S3Path, place
from pipelines.sources.lines import read_whole

MAX_JOB_BYTES = 1 << 20

# Overriding one of a pair takes the other's place.
_ALTERNATIVES = [
    {"train.steps", "train.epochs"},
    {"batch.tokens", "batch.examples"},
    {"model.architecture", "model.pretrained"},
]


JobSource = str | PathLike[str] | S3Path | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]


def load_job(job: JobSource, overrides: Overrides = ()) -> Job:
    return validated(read_job(job, overrides), "the job" if isinstance(job, Mapping) else str(job))


def read_job(job: JobSource, overrides: Overrides) -> dict[str, Any]:
    """With the overrides applied, and not yet checked."""
    if isinstance(job, Mapping):
        tree, folder = _plain(job), Path()
    elif str(job).startswith("s3://"):
        tree, folder = {"name": Path(str(job)).stem} | read_mapping(given_place(str(job))), Path()
    else:
        file = Path(str(job))
        tree, folder = {"name": file.stem} | read_mapping(file), file.parent
    changes = _plain(overrides) if isinstance(overrides, Mapping) else dict(map(_split, overrides))
    for key, value in changes.items():
        _override(tree, key, value, changes)
    _find_task_file(tree, folder)
    return tree


def validated(tree: dict[str, Any], origin: str) -> Job:
    try:
        return Job.model_validate(tree)
    except ValidationError as error:
        raise InputError(describe(origin, error)) from None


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
    if path.stat().st_size > MAX_JOB_BYTES:
        raise InputError(f"{path} is over {MAX_JOB_BYTES >> 20} MiB. Is it a job file?")
    tree = parse_yaml("\n".join(read_whole(path)) + "\n", str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path} is not a job. Write `key: value` lines for task, data and model.")
    return tree


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if "\n" in text else ""
        problem = f"{origin}{place}: {one_line(error.problem)}"
    except (YAMLError, ValueError, RecursionError) as error:
        problem = f"{origin}: {one_line(error)}"
    raise InputError(f"{problem}. Fix the YAML; text with {{, * or : in it needs quotes.")


def to_yaml(job: Job) -> str:
    return dump_yaml(job.to_plain())


def dump_yaml(tree: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(tree, text)
    return text.getvalue()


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
    return fspath(value) if isinstance(value, PathLike) else deepcopy(value)


def _find_task_file(tree: dict[str, Any], folder: Path) -> None:
    task = {"type": tree["task"]} if isinstance(tree.get("task"), str) else tree.get("task")
    is_open = isinstance(task, dict) and not task.get("file")
    if task and is_open and (file := file_beside(str(task.get("type")), folder)):
        tree["task"] = task | {"file": str(file)}


def _split(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not (key.strip() and equals):
        raise InputError(f"{override!r} is not an override. Write key=value, as in train.steps=10.")
    return key.strip(), parse_yaml(value, f"the override of {key}")


def _override(tree: dict[str, Any], key: str, value: Any, changes: Mapping[str, Any]) -> None:
    *sections, last = key.split(".")
    for depth, section in enumerate(sections, start=1):
        inner = {} if tree.get(section) is None else tree[section]
        if not isinstance(inner, dict):
            outer = ".".join(sections[:depth])
            raise InputError(f"{key}: {outer} has no keys here. Set all of it: {outer}={{...}}.")
        # A copy, since a YAML alias may share this mapping with another key.
        tree[section] = tree = dict(inner)
    tree[next((known for known in tree if str(known) == last), last)] = value  # 0 is a key too
    for pair in _ALTERNATIVES:
        if key in pair and value is not None:
            for other in pair - changes.keys():
                tree.pop(other.split(".")[-1], None)
