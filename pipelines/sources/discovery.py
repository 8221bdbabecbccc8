"""From what a job names (a file, a folder, a glob) to files and their formats."""

import os
import re
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from pipelines.errors import InputError, listing, suggest
from pipelines.places import Place, children, side_by_side, source_place
from pipelines.remote import RemotePath
from pipelines.sources import FORMATS
from pipelines.sources.aligned import AlignedFiles
from pipelines.sources.class_labels import class_names
from pipelines.sources.columns import SOURCE, Wanted
from pipelines.sources.compression import codec_of, plain_name
from pipelines.sources.endings import format_of, refuse_other_conventions
from pipelines.sources.json import looks_like_json
from pipelines.sources.matching import Matches, match, relative_name
from pipelines.sources.records import LABEL, File
from pipelines.sources.signatures import OPENING_BYTES, refuse_pointer
from pipelines.sources.source import Source, Synthetic
from pipelines.sources.synthetic import SyntheticFile
from pipelines.sources.tagged import opens_with_tag


def discover(
    source: Source, number: int, wanted: Wanted, key: str
) -> tuple[list[File], list[Matches]]:
    """Return the source's files in order of name, and what each of its paths matched.

    `key` says where the job names the source.
    """
    if isinstance(source, Synthetic):
        shape = source.words, source.records, source.length, source.target_length
        files: list[File] = [SyntheticFile(Path("synthetic data"), key, "synthetic", {}, *shape)]
        matched = []
    elif source.path:
        matched = [_match(source.path, source, key)]
        files = _files_of(matched[0], source, wanted, key)
    else:
        matched = [_match(str(side), source, key) for side in (source.source, source.target)]
        files = _aligned_files(matched, source, key)
    files = [replace(file, source=number, special_tokens=source.special_tokens) for file in files]
    return side_by_side(partial(_with_columns, source, wanted), files), matched


def match_files(given: Place) -> tuple[Place, list[Place]]:
    """Return the folder that names are relative to, and every file that a source there may read."""
    matches = match(given, underscored=True)
    return matches.root, matches.files


def _match(pattern: str, source: Source, key: str) -> Matches:
    given = source_place(pattern)
    matches = match(given, underscored=source.underscored)
    paths = matches.files
    if not paths:
        reason = _why_nothing(given)
        if passed_over := matches.describe_passed_over():
            reason += f" Samestep {passed_over}"
        raise InputError(f"{key}: {reason}")
    for path in paths:
        if isinstance(path, Path) and not (os.access(path, os.R_OK) and path.is_file()):
            raise InputError(f"{key}: {path} is not a readable file. Fix or remove it.")
    if given.is_dir() and (given / "dataset_dict.json").exists():
        splits = sorted({relative_name(path, matches.root).partition("/")[0] for path in paths})
        raise InputError(
            f"{key}: {given} holds the splits {listing(splits)}. "
            f"Name one, as in {given / splits[0]}."
        )
    if twin := _compressed_twin(paths):
        raise InputError(
            f"{key}: {twin} lies beside the same file unpacked, so its text would count twice. "
            "Remove one, or pick the data with a glob."
        )
    return matches


def _as_files(matches: Matches, source: Source) -> list[File]:
    return [
        File(
            path,
            relative_name(path, matches.root),
            format_of(path, source),
            {},
            encoding=source.encoding,
            header=source.columns or (),
            allowance=source.skip_malformed,
            quotes=source.quotes,
        )
        for path in matches.files
    ]


def _compressed_twin(paths: list[Place]) -> Place | None:
    names = set(map(str, paths))
    return next((p for p in paths if codec_of(p) and str(p).removesuffix(p.suffix) in names), None)


def _aligned_files(matched: list[Matches], source: Source, key: str) -> list[File]:
    sides = [_as_files(matches, source) for matches in matched]
    if table := next((file for file in chain(*sides) if file.format != "text"), None):
        raise InputError(
            f"{key}: {table.path} is named as {table.format}, but aligned files are plain text. "
            "Write {path: FILE, source: COLUMN, target: COLUMN}, or add format: text."
        )
    for files in sides:
        refuse_other_conventions(files[0], source, key)
    sources, targets = sides
    # Sorting alone could pair the wrong files: a.en follows a.b.en, but a.ar precedes a.b.ar.
    if len(sources) > 1 or len(targets) > 1:
        sources, targets = _by_stem(sources, targets, key)
    return [
        AlignedFiles(**vars(replace(one, format="aligned")), target=other.path)
        for one, other in zip(sources, targets, strict=True)
    ]


def _by_stem(sources: list[File], targets: list[File], key: str) -> list[list[File]]:
    """Two files belong together if their names differ in their last ending at most."""
    sides = [{plain_name(f.name).with_suffix(""): f for f in files} for files in (sources, targets)]
    for files, own, other in zip((sources, targets), sides, reversed(sides), strict=True):
        paired = {own[stem].name for stem in own if stem in other}
        if lone := next((file for file in files if file.name not in paired), None):
            raise InputError(
                f"{key}: no one file of the other side is named as {lone.path} is, but for its "
                "ending. Rename it, or list each pair of files as its own source."
            )
    return [[side[stem] for stem in sides[0]] for side in sides]


def _files_of(matches: Matches, source: Source, wanted: Wanted, key: str) -> list[File]:
    if (source.source or source.target) and SOURCE not in wanted.fields:
        raise InputError(f"{key}: only translation reads source and target. Write text: COLUMN.")
    files = _as_files(matches, source)
    if other := next((file for file in files if file.format != files[0].format), None):
        raise InputError(
            f"{key}: {source.path} mixes {files[0].format} ({files[0].name}) with {other.format} "
            f"({other.name}). Pick the data with a glob, or list each kind as its own source."
        )
    if source.columns and files[0].format not in ("csv", "tsv"):
        raise InputError(
            f"{key}: columns names those of a CSV or TSV file, and {source.path} is "
            f"{files[0].format}. Remove the key, and pick a column with text: COLUMN."
        )
    if source.quotes is not None and files[0].format not in ("csv", "tsv"):
        raise InputError(
            f"{key}: quotes is for a CSV or TSV file, and {source.path} is {files[0].format}. "
            "Remove the key."
        )
    if source.format or files[0].format != "text":
        return files
    if looks_like_json(files[0]):
        raise InputError(
            f"{key}: {files[0].path} holds JSON, but its name does not say so. Write "
            "{path: ..., format: json} to read its records, or format: text for its raw lines."
        )
    refuse_other_conventions(files[0], source, key)
    if source.text and source.detect_conventions:
        raise InputError(
            f"{key}: text names a column, but {files[0].path} is read as plain text, which has "
            "none. Say what it is, as in {path: ..., format: csv}, or remove the key."
        )
    if LABEL in wanted.fields and any(map(opens_with_tag, files)):
        return [replace(file, format="tagged") for file in files]
    return files


def _with_columns(source: Source, wanted: Wanted, file: File) -> File:
    for path in file.paths:
        if isinstance(path, Path) and path.stat().st_size < OPENING_BYTES:
            refuse_pointer(path, path.read_bytes())
    partitions = [folder.partition("=")[0] for folder in file.name.split("/")[:-1] if "=" in folder]
    try:
        for field, column in wanted.recognize(set(partitions)).items():
            if field in wanted.fields:
                raise ValueError(
                    f'its "{column}" is in its folder\'s name, which is not read. Write the data '
                    "without partitioning it by that column."
                )
        file = replace(file, columns=FORMATS[file.format].columns(file, wanted))
    except ValueError as error:
        raise InputError(f"{file.path}: {error}") from None
    return replace(file, class_names=class_names(file)) if source.class_labels == "names" else file


def _why_nothing(given: Place) -> str:
    if isinstance(given, RemotePath) and (reason := given.why_missing()):
        return reason
    if given.is_dir():
        return f"the folder {given} holds no data files. Check the path."
    if re.search(r"[*?]", str(given)):
        return f"no file matches {given}. Check the pattern."
    beside = [path.name for path in children(given.parent)]
    hint = suggest(given.name, beside)
    return f"{given} does not exist. {hint if hint.endswith('?') else 'Check the path.'}"
