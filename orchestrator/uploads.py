"""Copying a job's inputs elsewhere, under the same names, so that they give the same cache."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.spec import Job, is_share, located
from orchestrator.study.spec import Study
from pipelines.places import Place, place, source_place
from pipelines.sources.discovery import match_files, relative_name
from pipelines.sources.source import Source
from pipelines.storage import atomic, content_digest, digest

_SECTIONS = ("data", "tokenizer", "model", "branch")
_SET = rf"data\.(?:train|valid(?:\.(?!(?:{'|'.join(Source.model_fields)})$)[^.]+)?)"
_PATHS = re.compile(
    rf"({_SET})(?:\.path|\.source|\.target)?|model\.pretrained|tokenizer(?:\.source|\.target)?"
    r"|branch\.run"
)

Location = tuple[str, Any, str | int]
"""An input's key, the mapping or list that holds it, and its place there."""

Choice = Callable[[str, Sequence[Place]], bool]
"""From an input's key and its files, whether to copy it."""


Settling = TypeVar("Settling", Job, Study)


def relocated(given: Settling, choose: Choice, folder: Place) -> Settling:
    copy_inputs(tree := tree_of(given), choose, folder, str)
    if isinstance(given, Job):
        return given.model_validate(tree).model_copy(update={"tracking": given.tracking})
    return given.of(tree, given.origin)


def tree_of(given: Job | Study) -> dict[str, Any]:
    """A copy, in which no two keys share a value as YAML's aliases do."""
    if isinstance(given, Study):
        return json.loads(json.dumps(given.tree))
    return given.model_dump(mode="json", exclude_unset=True, exclude_none=True)


def copy_inputs(
    tree: dict[str, Any], choose: Choice, folder: Place, spell: Callable[[Place], str]
) -> None:
    """Changes `tree` to name the copies, each as `spell` writes it, and the rest absolutely."""
    copies: dict[str, str] = {}
    for key, holder, name in locations(tree):
        if (given := absolute(key, holder[name])) not in copies:
            copies[given] = _copy(key, given, choose, folder, spell)
        holder[name] = copies[given]


def _copy(
    key: str, given: str, choose: Choice, folder: Place, spell: Callable[[Place], str]
) -> str:
    if not (path := Path(given)).is_absolute() or key == "branch.run":
        return given  # It is in a store or on the hub, or among the cluster's runs.
    root, files = match_files(path)
    if not (files and choose(key, files)):
        return given
    names = [relative_name(file, root) for file in files]
    copy = folder / digest(names, list(map(content_digest, files)))
    for file, target in zip(files, (copy / name for name in names), strict=True):
        if not target.exists():
            with atomic(target) as scratch:
                shutil.copy2(str(file), scratch)  # A large file is known by its time too.
    return spell(copy / relative_name(path, root))


def absolute(key: str, given: str) -> str:
    if key.startswith("data."):
        return str(source_place(given))
    return str(place(given)) if key == "branch.run" else located(given)


def locations(tree: dict[str, Any]) -> Iterator[Location]:
    """Of each input that a job or a study names."""
    stages = tree.get("stages") or []
    for layer in (tree, *stages):
        found = [one for key in layer for one in _locations(key, layer, key)]
        for key, values in (layer.get("sweep") or {}).items():
            found += [one for index in range(len(values)) for one in _locations(key, values, index)]
        for key, holder, name in found:
            if key.startswith("data.") or holder[name] not in (stage["name"] for stage in stages):
                yield key, holder, name


def _locations(key: str, holder: Any, name: str | int) -> Iterator[Location]:
    """In the value `holder[name]`, which the job gives for the dotted `key`."""
    value = holder[name]
    if isinstance(value, str) and (path := _PATHS.fullmatch(key)):
        if not (key == "data.valid" and is_share(value)):
            yield path[1] or key, holder, name
    elif isinstance(value, list):
        yield from (one for index in range(len(value)) for one in _locations(key, value, index))
    elif isinstance(value, dict) and key.partition(".")[0] in _SECTIONS:
        for inner in ["path"] if key.startswith("data.") and value.get("path") else value:
            yield from _locations(f"{key}.{inner}", value, inner)
