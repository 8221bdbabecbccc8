"""A file's format by its name, and other tools' files, which must not be taken for plain text."""

import re

from pipelines.errors import InputError
from pipelines.places import Place
from pipelines.sources.compression import codec_of, plain_name
from pipelines.sources.lines import TextFile
from pipelines.sources.records import File
from pipelines.sources.source import Source

_BY_SUFFIX = {
    ".csv": "csv",
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], "arrow"),
    **dict.fromkeys([".lmdb", ".mdb"], "lmdb"),
}
_NOT_STREAMED = ("parquet", "arrow", "lmdb")

_OR_RAW = "or set {path: ..., format: text} for its raw lines."
_EXTRACT = f"Extract its text, {_OR_RAW}"
_CONLL = f"CoNLL, with a word and its tags on each line. Write a sentence a line, {_OR_RAW}"
_CONVERT = "Write its records as Parquet, JSON or text."
_REFUSED = {
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "Save it as CSV."),
    **dict.fromkeys([".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4"], "Unpack it first."),
}
_OF_OTHER_TOOLS = {
    ".br": "Unpack it first.",
    ".warc": f"This is raw WARC, with HTTP and HTML. Use the crawl's WET files, {_OR_RAW}",
    ".wat": f"This is WAT, the metadata of a crawl. Use its WET files, {_OR_RAW}",
    **dict.fromkeys(
        [".bin", ".idx"],
        "Megatron and fairseq keep token ids in them. Give the text that they were made from; or, "
        "if this is text, set {path: ..., format: text}.",
    ),
    **dict.fromkeys([".conll", ".conllu", ".conllx", ".iob", ".iob2"], f"This is {_CONLL}"),
    **dict.fromkeys([".tmx", ".xliff", ".xlf", ".sgm"], f"This is text in markup. {_EXTRACT}"),
    **dict.fromkeys([".srt", ".vtt"], f"These are subtitles with their times. {_EXTRACT}"),
    **dict.fromkeys([".npy", ".npz", ".pt", ".safetensors", ".h5", ".hdf5"], _CONVERT),
    **dict.fromkeys([".pkl", ".pickle", ".tfrecord", ".tfrecords", ".avro", ".orc"], _CONVERT),
}
# How a file starts that is text, but whose lines are not the text that was meant.
_TAGGED_WORD = r"\S+(?:[ \t]\S+){0,3}[ \t](?:O|[BIES]-[\w.-]+)[ \t\r]*\n\s*"
_OPENINGS = {
    r"WARC/\d\.\d+\r?\n": (
        "WARC records, but its name does not say so. Write {path: ..., format: wet} to read its "
        "pages, or format: text for its raw lines."
    ),
    rf"-DOCSTART-|# (?:sent_id|newdoc|global\.columns)\b|(?:{_TAGGED_WORD}){{8}}": _CONLL,
    r"(?:__label__\S+ .*\n){2}": (
        f"fastText's records, which start with their labels. Write them as CSV or JSON, {_OR_RAW}"
    ),
    r'<doc id="': f"WikiExtractor's <doc> tags. Extract it again with --json, {_OR_RAW}",
    r"<mediawiki\b": f"a Wikipedia dump, in XML and wiki markup. {_EXTRACT}",
    r"(?i:<\?xml |<!doctype html|<html\b|<(?:ref|src)set )": f"XML or HTML. {_EXTRACT}",
}


def format_of(path: Place, source: Source) -> str:
    """Return the source's format, or else that of the file's ending. Any other file is text."""
    suffix = plain_name(path).suffix.lower()
    if suffix in _REFUSED and not source.format:
        raise InputError(f"{path}: {suffix} files cannot be read. {_REFUSED[suffix]}")
    format = source.format or _BY_SUFFIX.get(suffix, "tsv" if source.columns else "text")
    if format == "text" and _detects(source):
        if suffix in _OF_OTHER_TOOLS:
            raise InputError(f"{path}: {suffix} files cannot be read. {_OF_OTHER_TOOLS[suffix]}")
        return "wet" if suffix == ".wet" else format
    if format in _NOT_STREAMED and codec_of(path):
        if path.name.lower().endswith(".parquet.gzip"):  # as pandas' manual names a plain one
            return format
        raise InputError(f"{path}: {format} cannot be read while compressed. Unpack it first.")
    return format


def refuse_other_conventions(file: File, source: Source, key: str) -> None:
    """Raise if a file that is plain text by its name starts as another tool's files do."""
    if not _detects(source):
        return
    opening = TextFile.of(file).opening().lstrip()
    for pattern, content in _OPENINGS.items():
        if re.match(pattern, opening):
            raise InputError(f"{key}: {file.path} holds {content}")


def _detects(source: Source) -> bool:
    return source.detect_conventions and not source.format
