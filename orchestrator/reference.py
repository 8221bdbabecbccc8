"""The job's JSON Schema and the tables of docs/jobs.md, both from the spec's models.

`make reference` writes them, and a test keeps them current.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from orchestrator import SCHEMA
from orchestrator.markdown import table
from orchestrator.spec import Job, TwoTokenizers
from orchestrator.tasks import find_task, task_types
from pipelines.recipes import TaskOptions
from pipelines.section import Section, leaves
from pipelines.sources.source import Source, Synthetic
from pipelines.tokenizer_training import TrainedTokenizer

PAGE = Path(__file__).parent.parent / "docs" / "jobs.md"
_MARK = "<!-- `make reference` writes the rest of this page from the spec's models. -->\n"
_OF_A_STUDY: dict[str, dict[str, Any]] = {
    "stages": {
        "description": "Jobs that run in one [study](studies.md), each with a `name`. They inherit "
        "the keys beside this one.",
        "type": "array",
        "minItems": 1,
        "items": {"$ref": "#/$defs/Stage"},
    },
    "sweep": {
        "description": "Dotted keys, each with a list of values. There is a run for [every "
        "combination](studies.md#sweeps).",
        "type": ["object", "null"],
        "additionalProperties": {"type": ["array", "object", "null"]},
    },
    "rank_by": {
        "description": "The validation metric that picks a sweep's best run. By default "
        "`train.keep_best`, or else the accuracy of labels, BLEU, or the loss.",
        "type": "string",
    },
}


def schema() -> str:
    """A stage may leave out what it inherits, so only a job with no stages has required keys."""
    root = Job.model_json_schema()
    definitions, keys = root["$defs"], root["properties"]
    definitions["TaskOptions"] = _task_schema()
    for name, section in definitions.items():
        section.pop("description", None)
        if name != "TaskOptions":
            section |= {"additionalProperties": False}
        if name not in ("TrainedTokenizer", "TwoTokenizers", "Synthetic"):
            section.pop("required", None)
    keys["name"] |= {"type": ["string", "number"]}
    of_stage = keys | {key: value for key, value in _OF_A_STUDY.items() if key != "stages"}
    del of_stage["output"]
    closed = {"type": "object", "additionalProperties": False}
    definitions["Stage"] = closed | {"properties": of_stage, "required": ["name"]}
    whole = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A Samestep job",
        **closed,
        "properties": keys | _OF_A_STUDY,
        "if": {"anyOf": [{"required": ["stages"]}, {"required": ["sweep"]}]},
        "else": {"required": ["task", "data", "model"]},
        "$defs": definitions,
    }
    return json.dumps(_for_editors(whole), indent=1, ensure_ascii=False) + "\n"


def page() -> str:
    study = [[f"`{key}`", "", value["description"]] for key, value in _OF_A_STUDY.items()]
    parts = {
        "Keys": [*_rows(Job, ""), *study],
        "A source's keys": _own_rows(Source, ""),
        "A synthetic source's keys": _own_rows(Synthetic, "", Source),
    }
    header = ["key", "default", "meaning"]
    tables = (f"\n## {title}\n\n{table(header, rows)}\n" for title, rows in parts.items())
    return PAGE.read_text("utf-8").partition(_MARK)[0] + _MARK + "".join(tables)


def _task_schema() -> dict[str, Any]:
    own = {"type": "string", "pattern": r"^[\w.]+:\w+$"}
    kinds = {"anyOf": [{"enum": task_types()}, own]}
    common = TaskOptions.model_json_schema()["properties"]
    common["type"] = {"description": common["type"]["description"], **kinds}
    each = [
        {
            "if": {"type": "object", "properties": {"type": {"const": kind}}, "required": ["type"]},
            "then": {
                "properties": find_task(kind).Options.model_json_schema()["properties"] | common,
                "additionalProperties": False,
            },
        }
        for kind in task_types()
    ]
    return {"anyOf": [kinds, {"type": "object", "properties": common, "allOf": each}]}


def _for_editors(part: Any) -> Any:
    """Without pydantic's titles and the docs' links, and with unions that may overlap."""
    if isinstance(part, list):
        return list(map(_for_editors, part))
    if not isinstance(part, dict):
        return part
    renamed = {"oneOf": "anyOf", "prefixItems": "items"}
    kept = {renamed.get(key, key): _for_editors(value) for key, value in part.items()}
    if isinstance(text := kept.get("description"), str):
        kept["description"] = re.sub(r"\[([^]]*(?:]`)?)]\([^)]*\)", r"\1", " ".join(text.split()))
    return {key: value for key, value in kept.items() if key != "title" or "$schema" in kept}


def _rows(section: type[Section], prefix: str) -> Iterator[list[str]]:
    for key, field in section.known_keys().items():
        inner = [one for one in leaves(field.annotation) if isinstance(one, type)]
        if key == "task":
            yield from _own_rows(TaskOptions, "task.")
            for kind in task_types():
                for name, default, meaning in _own_rows(
                    find_task(kind).Options, "task.", TaskOptions
                ):
                    yield [name, default, f"In `{kind}`. {meaning}"]
        elif not field.description:
            yield from _rows(next(one for one in inner if issubclass(one, Section)), f"{key}.")
        else:
            yield _row(prefix + key, field)
        if key == "tokenizer":
            for form in (TrainedTokenizer, TwoTokenizers):
                yield from _own_rows(form, "tokenizer.")


def _own_rows(
    section: type[Section], prefix: str, base: type[Section] = Section
) -> list[list[str]]:
    keys = section.known_keys().items()
    return [_row(prefix + key, field) for key, field in keys if key not in base.known_keys()]


def _row(key: str, field: FieldInfo) -> list[str]:
    assert field.description, f"{key} lacks the text under it."
    meaning, default = " ".join(field.description.split()), field.default
    if choices := [f"`{one}`" for one in leaves(field.annotation) if isinstance(one, str)]:
        meaning = f"One of {', '.join(choices)}. {meaning}"
    if field.is_required() or field.default_factory or default in (None, (), ""):
        return [f"`{key}`", "", meaning]
    return [
        f"`{key}`",
        f"`{default if isinstance(default, str) else json.dumps(default)}`",
        meaning,
    ]


if __name__ == "__main__":
    SCHEMA.write_text(schema(), "utf-8")
    PAGE.write_text(page(), "utf-8")
