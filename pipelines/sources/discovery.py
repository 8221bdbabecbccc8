"""From what a job names (a file, a folder, a glob) to files and their formats."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from pipelines.errors import InputError, suggest
from pipelines.section import Section
from pipelines.sources import FormatName
from pipelines.sources.records import File

_BY_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], "arrow"),
    **dict.fromkeys([".lmdb", ".mdb"], "lmdb"),
}
# Any other file is text, but reading these as text would train on the wrong thing.
_REFUSED = {
    **dict.fromkeys([".csv", ".tsv"], "Convert it to JSON lines, or set format: text."),
    **dict.fromkeys([".gz", ".zst", ".bz2", ".xz", ".zip", ".tar"], "Unpack it first."),
}
_NOT_DATA = re.compile(r"[._].*|lock\.mdb|.*-lock")


class Source(Section):
    path: str = Field(min_length=1)
    format: FormatName | None = None
    text: str = "text"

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


def discover(source: Source, fields: Sequence[str], key: str) -> list[File]:
    """The source's files in order of name. `key` says where the job names it."""
    given = Path(source.path)
    root, matches = _match(given)
    paths = sorted({path for match in matches for path in _files_under(match, match == given)})
    if not paths:
        raise InputError(f"{key}: {_why_nothing(given)}")

    columns = {field: getattr(source, field) for field in fields}
    files = [
        File(path, path.relative_to(root).as_posix(), source.format or _format_of(path), columns)
        for path in paths
    ]
    if other := next((file for file in files if file.format != files[0].format), None):
        raise InputError(
            f"{key}: {source.path} mixes {files[0].format} ({files[0].name}) with {other.format} "
            f"({other.name}). Pick the data with a glob, or list each kind as its own source."
        )
    for file in files:
        if not os.access(file.path, os.R_OK) or not file.path.is_file():
            raise InputError(f"{key}: {file.path} is not a readable file. Fix or remove it.")
    return files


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
