"""Input formats. Each is a module that has the three functions of `Format`."""

from collections.abc import Iterator
from typing import Literal, Protocol

from pipelines.sources import (
    aligned,
    arrow,
    delimited,
    documents,
    json,
    lmdb,
    paragraphs,
    parquet,
    synthetic,
    tagged,
    text,
    wet,
)
from pipelines.sources.columns import Wanted
from pipelines.sources.records import File, Records, Span


class Format(Protocol):
    def columns(self, file: File, wanted: Wanted) -> dict[str, str]:
        """What `file.columns` is to be. Raises ValueError if the file lacks a field."""

    def cut(self, file: File, size: int) -> Iterator[Span]:
        """Spans of about `size` bytes that cover the file, in order."""

    def read(self, file: File, span: Span) -> Iterator[Records]:
        """The span's records, a chunk at a time. They must not depend on where the cuts fell."""


FormatName = Literal[
    "text",
    "paragraphs",
    "documents",
    "tagged",
    "wet",
    "csv",
    "tsv",
    "json",
    "jsonl",
    "parquet",
    "arrow",
    "lmdb",
    "synthetic",
]

FORMATS: dict[str, Format] = {
    "text": text,
    "paragraphs": paragraphs,
    "documents": documents,
    "tagged": tagged,
    "wet": wet,
    "csv": delimited,
    "tsv": delimited,
    "json": json,
    "jsonl": json,
    "parquet": parquet,
    "arrow": arrow,
    "lmdb": lmdb,
    "synthetic": synthetic,
    "aligned": aligned,  # which a job asks for with {source, target}
}
