"""A source, as a job names it."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from pipelines.places import place
from pipelines.section import Section, bad_key
from pipelines.sources import FormatName


class Source(Section):
    """With a `path`, `source` and `target` name columns. Without one they are aligned files."""

    path: str | None = Field(None, min_length=1)
    format: FormatName | None = None
    text: str | tuple[str, str] | None = None
    label: str | None = Field(None, min_length=1)
    source: str | None = Field(None, min_length=1)
    target: str | None = Field(None, min_length=1)

    @field_validator("text", mode="before")
    @classmethod
    def _one_or_two(cls, given: Any) -> Any:
        names = given if isinstance(given, list | tuple) else [given]
        if len(names) not in (1, 2) or not all(isinstance(n, str | int) and n != "" for n in names):
            raise ValueError("give a column's name, or two for a pair: [premise, hypothesis].")
        return tuple(map(str, names)) if len(names) == 2 else str(names[0])

    @field_validator("path", "source", "target")
    @classmethod
    def _absolute(cls, path: str, known: ValidationInfo) -> str:
        return path if known.data.get("path") else str(place(path))

    @model_validator(mode="after")
    def _names_files(self) -> Self:
        if self.path or isinstance(self, Synthetic):
            return self
        if not (self.source and self.target):
            missing = "target" if self.source else "source" if self.target else "path"
            raise bad_key(missing, "this key is missing. Add it.")
        if self.format not in (None, "text"):
            raise bad_key(
                "format",
                "source and target are files of plain text. For two columns of a table, "
                "write {path: FILE, source: COLUMN, target: COLUMN}.",
            )
        return self


class Synthetic(Source):
    """The defaults are those of fairseq's dummy_mt."""

    format: Literal["synthetic"]
    words: int = Field(49_996, ge=1, le=1 << 20)
    records: int = Field(100_000, ge=1, le=10**9)
    length: int = Field(30, ge=3, le=1 << 20)
    target_length: int = Field(30, ge=2, le=1 << 20)

    @model_validator(mode="after")
    def _names_no_file(self) -> Self:
        for key in sorted(self.model_fields_set & Source.model_fields.keys() - {"format"}):
            raise bad_key(key, "synthetic data has no file and no columns. Remove the key.")
        return self


def _kind(given: Any) -> str:
    name = given.get("format") if isinstance(given, dict) else getattr(given, "format", None)
    return "<synthetic>" if str(name).lower() == "synthetic" else "<files>"


def _as_sources(given: Any) -> Any:
    listed = given if isinstance(given, list | tuple) else [given]
    return [{"path": os.fspath(one)} if isinstance(one, str | Path) else one for one in listed]


# A tag in angle brackets picks one side of a union, and is left out of messages.
AnySource = Annotated[
    Annotated[Source, Tag("<files>")] | Annotated[Synthetic, Tag("<synthetic>")],
    Discriminator(_kind),
]
Sources = Annotated[tuple[AnySource, ...], BeforeValidator(_as_sources), Field(min_length=1)]
