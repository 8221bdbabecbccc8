"""From what a job names (a file, a folder, a glob) to files and their formats."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from pipelines.errors import InputError, suggest
from pipelines.section import Section
from pipelines.sources import FORMATS, FormatName
from pipelines.sources.columns import Wanted
from pipelines.sources.records import LABEL, File
from pipelines.sources.tagged import opens_with_tag

_BY_SUFFIX = {
    ".csv": "csv",
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], "arrow"),
    **dict.fromkeys([".lmdb", ".mdb"], "lmdb"),
}
# Any other file is text, but reading these as text would train on the wrong thing.
_REFUSED = {
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "Save it as CSV."),
    **dict.fromkeys([".gz", ".zst", ".bz2", ".xz", ".zip", ".tar"], "Unpack it first."),
}
_NOT_DATA = re.compile(r"[._].*|lock\.mdb|.*-lock")


class Source(Section):
    path: str = Field(min_length=1)
    format: FormatName | None = None
    text: str | tuple[str, str] | None = None
    label: str | None = Field(None, min_length=1)

    @field_validator("text", mode="before")
    @classmethod
    def _one_or_two(cls, given: Any) -> Any:
        names = given if isinstance(given, list | tuple) else [given]
        if len(names) not in (1, 2) or not all(isinstance(n, str | int) and n != "" for n in names):
            raise ValueError("give a column's name, or two for a pair: [premise, hypothesis].")
        return tuple(map(str, names)) if len(names) == 2 else str(names[0])

    @field_validator("path")
    @classmethod
    def _absolute(cls, path: str) -> str:
        if "://" in path:
            raise ValueError(f"{path} is a URL. Download it and give the local path.")
        return str(Path(path).expanduser().absolute())


def _as_sources(given: Any) -> Any:
    listed = given if isinstance(given, list | tuple) else [given]
    return [{"path": os.fspath(one)} if isinstance(one, str | Path) else one for one in listed]


Sources = Annotated[tuple[Source, ...], BeforeValidator(_as_sources), Field(min_length=1)]


def discover(source: Source, wanted: Wanted, key: str) -> list[File]:
    """The source's files in order of name. `key` says where the job names it."""
    given = Path(source.path)
    root, matches = _match(given)
    paths = sorted({path for match in matches for path in _files_under(match, match == given)})
    if not paths:
        raise InputError(f"{key}: {_why_nothing(given)}")

    for path in paths:
        if not os.access(path, os.R_OK) or not path.is_file():
            raise InputError(f"{key}: {path} is not a readable file. Fix or remove it.")

    files = [
        File(path, path.relative_to(root).as_posix(), source.format or _format_of(path), {})
        for path in paths
    ]
    if other := next((file for file in files if file.format != files[0].format), None):
        raise InputError(
            f"{key}: {source.path} mixes {files[0].format} ({files[0].name}) with {other.format} "
            f"({other.name}). Pick the data with a glob, or list each kind as its own source."
        )
    # To a task with labels a tag is never text: `predict` would show the model its answer.
    may_be_tagged = LABEL in {**wanted.fields, **wanted.training} and not source.format
    if may_be_tagged and files[0].format == "text" and any(map(opens_with_tag, paths)):
        files = [replace(file, format="tagged") for file in files]
    return [_with_columns(file, wanted) for file in files]


def _with_columns(file: File, wanted: Wanted) -> File:
    try:
        return replace(file, columns=FORMATS[file.format].columns(file, wanted))
    except ValueError as error:
        raise InputError(f"{file.path}: {error}") from None


def _match(given: Path) -> tuple[Path, list[Path]]:
    """The folder that names are relative to, and what the path or pattern matches."""
    if given.exists():
        return (given if given.is_dir() else given.parent), [given]
    # Only the part that does not exist is a pattern: a folder may be called "corpus [2024]".
    root = next(parent for parent in given.parents if parent.exists())
    found = glob.glob(str(given.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return root, [root / name for name in found]


def _files_under(path: Path, named: bool = False) -> Iterator[Path]:
    if not named and _NOT_DATA.fullmatch(path.name):
        return
    if path.is_dir():
        for child in path.iterdir():
            yield from _files_under(child)
    else:
        yield path


def _format_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in _REFUSED:
        raise InputError(f"{path}: {suffix} files cannot be read. {_REFUSED[suffix]}")
    return _BY_SUFFIX.get(suffix, "text")


def _why_nothing(given: Path) -> str:
    if given.is_dir():
        return f"the folder {given} holds no data files. Check the path."
    if re.search(r"[*?]", str(given)):
        return f"no file matches {given}. Check the pattern."
    beside = [path.name for path in given.parent.iterdir()] if given.parent.is_dir() else []
    hint = suggest(given.name, beside)
    return f"{given} does not exist. {hint if hint.endswith('?') else 'Check the path.'}"
