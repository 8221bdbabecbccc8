"""From what a job names (a file, a folder, a glob) to files and their formats."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from pipelines.errors import InputError, suggest
from pipelines.places import Place, S3Path, children, place, side_by_side
from pipelines.sources import FORMATS
from pipelines.sources.aligned import AlignedFiles
from pipelines.sources.columns import SOURCE, Wanted
from pipelines.sources.records import LABEL, File
from pipelines.sources.source import Source, Synthetic
from pipelines.sources.synthetic import SyntheticFile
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


def discover(source: Source, wanted: Wanted, key: str) -> list[File]:
    """The source's files in order of name. `key` says where the job names it."""
    if isinstance(source, Synthetic):
        shape = source.words, source.records, source.length, source.target_length
        files: list[File] = [SyntheticFile(Path("synthetic data"), key, "synthetic", {}, *shape)]
    elif source.path:
        files = _files_of(source, wanted, key)
    else:
        files = _aligned_files(source, key)
    return side_by_side(partial(_with_columns, wanted), files)


def match_files(given: Place) -> tuple[Place, list[Place]]:
    """The folder that names are relative to, and the files that a path or a pattern stands for."""
    root, matches = _match(given)
    files = {file for match in matches for file in _files_under(match, match == given)}
    return root, sorted(files, key=lambda file: str(file).split("/"))


def relative_name(file: Place, root: Place) -> str:
    return str(file).removeprefix(str(root)).lstrip("/")


def _find(pattern: str, format: str | None, key: str) -> list[File]:
    root, paths = match_files(given := place(pattern))
    if not paths:
        raise InputError(f"{key}: {_why_nothing(given)}")
    for path in paths:
        if isinstance(path, Path) and not (os.access(path, os.R_OK) and path.is_file()):
            raise InputError(f"{key}: {path} is not a readable file. Fix or remove it.")
    return [File(path, relative_name(path, root), format or _format_of(path), {}) for path in paths]


def _aligned_files(source: Source, key: str) -> list[File]:
    sides = [_find(str(side), source.format, key) for side in (source.source, source.target)]
    if table := next((file for file in chain(*sides) if file.format != "text"), None):
        raise InputError(
            f"{key}: {table.path} is named as {table.format}, but aligned files are plain text. "
            "Write {path: FILE, source: COLUMN, target: COLUMN}, or add format: text."
        )
    sources, targets = sides
    # Sorting alone could pair the wrong files: a.en follows a.b.en, but a.ar precedes a.b.ar.
    if len(sources) > 1 or len(targets) > 1:
        sources, targets = _by_stem(sources, targets, key)
    return [
        AlignedFiles(one.path, one.name, "aligned", {}, other.path)
        for one, other in zip(sources, targets, strict=True)
    ]


def _by_stem(sources: list[File], targets: list[File], key: str) -> list[list[File]]:
    """Two files belong together if their names differ in their last ending at most."""
    sides = [{Path(f.name).with_suffix(""): f for f in files} for files in (sources, targets)]
    for files, own, other in zip((sources, targets), sides, reversed(sides), strict=True):
        paired = {own[stem].name for stem in own if stem in other}
        if lone := next((file for file in files if file.name not in paired), None):
            raise InputError(
                f"{key}: no one file of the other side is named as {lone.path} is, but for its "
                "ending. Rename it, or list each pair of files as its own source."
            )
    return [[side[stem] for stem in sides[0]] for side in sides]


def _files_of(source: Source, wanted: Wanted, key: str) -> list[File]:
    if (source.source or source.target) and SOURCE not in wanted.fields:
        raise InputError(f"{key}: only translation reads source and target. Write text: COLUMN.")
    files = _find(str(source.path), source.format, key)
    if other := next((file for file in files if file.format != files[0].format), None):
        raise InputError(
            f"{key}: {source.path} mixes {files[0].format} ({files[0].name}) with {other.format} "
            f"({other.name}). Pick the data with a glob, or list each kind as its own source."
        )
    # To a task with labels a tag is never text: `predict` would show the model its answer.
    may_be_tagged = LABEL in {**wanted.fields, **wanted.training} and not source.format
    if may_be_tagged and files[0].format == "text" and any(opens_with_tag(f.path) for f in files):
        return [replace(file, format="tagged") for file in files]
    return files


def _with_columns(wanted: Wanted, file: File) -> File:
    try:
        return replace(file, columns=FORMATS[file.format].columns(file, wanted))
    except ValueError as error:
        raise InputError(f"{file.path}: {error}") from None


def _match(given: Place) -> tuple[Place, list[Place]]:
    if given.exists():
        return (given if given.is_dir() else given.parent), [given]
    # Only the part that does not exist is a pattern: a folder may be called "corpus [2024]".
    if not (root := next((parent for parent in given.parents if parent.exists()), None)):
        return given, []
    pattern = relative_name(given, root)
    if isinstance(root, Path):
        found = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
        return root, [root / name for name in found]
    return root, [path for path in root.glob(pattern) if "/." not in f"/{path.relative_to(root)}"]


def _files_under(path: Place, named: bool = False) -> Iterator[Place]:
    if not named and _NOT_DATA.fullmatch(path.name):
        return
    if path.is_dir():
        for child in path.iterdir():
            yield from _files_under(child)
    else:
        yield path


def _format_of(path: Place) -> str:
    suffix = path.suffix.lower()
    if suffix in _REFUSED:
        raise InputError(f"{path}: {suffix} files cannot be read. {_REFUSED[suffix]}")
    return _BY_SUFFIX.get(suffix, "text")


def _why_nothing(given: Place) -> str:
    if isinstance(given, S3Path) and not given.bucket.exists():
        return f"there is no bucket {given.bucket}. Check its name."
    if given.is_dir():
        return f"the folder {given} holds no data files. Check the path."
    if re.search(r"[*?]", str(given)):
        return f"no file matches {given}. Check the pattern."
    beside = [path.name for path in children(given.parent)]
    hint = suggest(given.name, beside)
    return f"{given} does not exist. {hint if hint.endswith('?') else 'Check the path.'}"
