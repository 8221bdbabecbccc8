"""From what a job names (a file, a folder, a glob) to files and their formats."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from pipelines.errors import InputError, listing, suggest
from pipelines.places import Place, children, side_by_side, source_place
from pipelines.remote import RemotePath
from pipelines.sources import FORMATS
from pipelines.sources.aligned import AlignedFiles
from pipelines.sources.columns import SOURCE, Wanted
from pipelines.sources.compression import codec_of, plain_name
from pipelines.sources.json import looks_like_json
from pipelines.sources.records import LABEL, File
from pipelines.sources.signatures import OPENING_BYTES, refuse_pointer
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
    **dict.fromkeys([".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4"], "Unpack it first."),
}
_NOT_STREAMED = ("parquet", "arrow", "lmdb")
# What LMDB, Hadoop, Windows, macOS, Office, editors and the hub leave beside data.
_NOT_DATA = re.compile(
    r"[._].*|lock\.mdb|.*-lock|.*\.crc|.*_\$folder\$|thumbs\.db|desktop\.ini|icon\r|~\$.*|.*(~|\.bak|\.orig)"
    r"|(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
_BESIDE_A_SAVED_DATASET = re.compile(r"state\.json|(cache-|tmp).*")


def discover(source: Source, number: int, wanted: Wanted, key: str) -> list[File]:
    """The source's files in order of name. `key` says where the job names it."""
    if isinstance(source, Synthetic):
        shape = source.words, source.records, source.length, source.target_length
        files: list[File] = [SyntheticFile(Path("synthetic data"), key, "synthetic", {}, *shape)]
    elif source.path:
        files = _files_of(source, wanted, key)
    else:
        files = _aligned_files(source, key)
    return side_by_side(partial(_with_columns, wanted), [replace(f, source=number) for f in files])


def match_files(given: Place) -> tuple[Place, list[Place]]:
    """The folder that names are relative to, and the files that a path or a pattern stands for."""
    if isinstance(given, RemotePath):
        given.look_anew()
    root, matches = _match(given)
    # `**` reaches into folders such as Spark's _temporary, whose files have ordinary names.
    asked = set(relative_name(given, root).split("/"))
    folders = ((match, set(relative_name(match, root).split("/")[:-1])) for match in matches)
    wanted = (match for match, names in folders if not any(n[0] in "._" for n in names - asked))
    files = {file for match in wanted for file in _files_under(match, match == given)}
    return root, sorted(files, key=lambda file: str(file).split("/"))


def relative_name(file: Place, root: Place) -> str:
    return str(file.relative_to(root)).removeprefix("." * (file == root))  # type: ignore[arg-type]


def _find(pattern: str, source: Source, key: str) -> list[File]:
    root, paths = match_files(given := source_place(pattern))
    if not paths:
        raise InputError(f"{key}: {_why_nothing(given)}")
    for path in paths:
        if isinstance(path, Path) and not (os.access(path, os.R_OK) and path.is_file()):
            raise InputError(f"{key}: {path} is not a readable file. Fix or remove it.")
    if given.is_dir() and (given / "dataset_dict.json").exists():
        splits = sorted({relative_name(path, root).partition("/")[0] for path in paths})
        raise InputError(
            f"{key}: {given} holds the splits {listing(splits)}. "
            f"Name one, as in {given / splits[0]}."
        )
    if twin := _compressed_twin(paths):
        raise InputError(
            f"{key}: {twin} lies beside the same file unpacked, so its text would count twice. "
            "Remove one, or pick the data with a glob."
        )
    file = partial(
        File, encoding=source.encoding, header=source.columns or (), allowance=source.skip_malformed
    )
    return [file(path, relative_name(path, root), _format_of(path, source), {}) for path in paths]


def _compressed_twin(paths: list[Place]) -> Place | None:
    names = set(map(str, paths))
    return next((p for p in paths if codec_of(p) and str(p).removesuffix(p.suffix) in names), None)


def _aligned_files(source: Source, key: str) -> list[File]:
    sides = [_find(str(side), source, key) for side in (source.source, source.target)]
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


def _files_of(source: Source, wanted: Wanted, key: str) -> list[File]:
    if (source.source or source.target) and SOURCE not in wanted.fields:
        raise InputError(f"{key}: only translation reads source and target. Write text: COLUMN.")
    files = _find(str(source.path), source, key)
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
    if files[0].format == "text" and not source.format and looks_like_json(files[0]):
        raise InputError(
            f"{key}: {files[0].path} holds JSON, but its name does not say so. Write "
            "{path: ..., format: json} to read its records, or format: text for its raw lines."
        )
    # To a task with labels a tag is never text: `predict` would show the model its answer.
    may_be_tagged = LABEL in {**wanted.fields, **wanted.training} and not source.format
    if may_be_tagged and files[0].format == "text" and any(map(opens_with_tag, files)):
        return [replace(file, format="tagged") for file in files]
    return files


def _with_columns(wanted: Wanted, file: File) -> File:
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
    if not named and _is_no_data(path):
        return
    if path.is_dir():
        for child in path.iterdir():
            yield from _files_under(child)
    else:
        yield path


def _is_no_data(path: Place) -> bool:
    if _BESIDE_A_SAVED_DATASET.fullmatch(path.name):
        return (path.parent / "dataset_info.json").exists()
    return bool(_NOT_DATA.fullmatch(path.name))


def _format_of(path: Place, source: Source) -> str:
    suffix = plain_name(path).suffix.lower()
    if suffix in _REFUSED and not source.format:
        raise InputError(f"{path}: {suffix} files cannot be read. {_REFUSED[suffix]}")
    format = source.format or _BY_SUFFIX.get(suffix, "tsv" if source.columns else "text")
    if format in _NOT_STREAMED and codec_of(path):
        if path.name.lower().endswith(".parquet.gzip"):  # as pandas' manual names a plain one
            return format
        raise InputError(f"{path}: {format} cannot be read while compressed. Unpack it first.")
    return format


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
