"""A source, as a job names it."""

import codecs
import os
import re
from collections import Counter
from functools import lru_cache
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

from pipelines.places import source_place
from pipelines.section import Section, bad_key
from pipelines.sources import FormatName
from pipelines.special_tokens import SpecialTokens

MAX_SOURCES = 1000
_SUIT_ANY_SOURCE = ("format", "special_tokens", "class_labels", "detect_conventions")


class Source(Section):
    """With a `path`, `source` and `target` name columns. Without one they are aligned files."""

    path: str | None = Field(None, min_length=1)
    """A file, a folder or a glob; on a disk, or at an `s3://`, `gs://`, `hf://datasets/` or
    `https://` [address](data.md#remote-sources)."""
    format: FormatName | None = None
    """By default it goes by the [file's ending](data.md#sources)."""
    detect_conventions: bool = True
    """Whether, without a `format`, [other tools' files](data.md#other-tools-files) are known by
    their endings and first lines. With `false` they are plain text."""
    encoding: str = "utf-8"
    """Of the text, such as `cp1252` or `utf-16`."""
    columns: tuple[str, ...] | None = Field(None, min_length=1)
    """Names for the columns of a CSV or TSV file that has no header."""
    text: str | tuple[str, str] | None = None
    """The text's [column](data.md#columns), or two for a pair. A nested field is `OUTER.INNER`."""
    label: str | None = Field(None, min_length=1)
    """The label's column."""
    source: str | None = Field(None, min_length=1)
    """In translation, the source's column; or without `path`, its file."""
    target: str | None = Field(None, min_length=1)
    """Likewise the target's."""
    special_tokens: SpecialTokens = "markers"
    """Which [special tokens](data.md#special-tokens-in-text) keep their ids where the text spells
    them: `markers` such as `<|im_start|>`, `all`, or `none`."""
    class_labels: Literal["names", "numbers"] = "names"
    """How a [`ClassLabel` column](classification.md#labels) is read: as its `names`, skipping the
    rows with -1, or as plain `numbers`."""
    quotes: bool | None = None
    """Whether quotes enclose [cells](data.md#csv-and-tsv), or are text. Default: they enclose cells
    in CSV, and in TSV the file's content decides."""
    underscored: bool = False
    """Whether a folder's files and subfolders whose names start with `_` are read, as source code
    needs."""
    skip_malformed: int = Field(0, ge=0, le=1000)
    """How many [malformed records](data.md#malformed-records) may be skipped."""
    weight: float | None = Field(None, gt=0, le=1e15)
    """In `data.train`, its share of the tokens in a [mixture](data.md#mixing)."""
    name: str | None = Field(None, pattern=r"^\w[\w-]{0,39}$")
    """What reports call it. By default it is named after its file or folder."""

    @property
    def location(self) -> str:
        return self.path or self.source or "synthetic"

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, given: str) -> str:
        try:
            b"\0\0\0\0".decode(given)  # Unlike a look-up, this refuses codecs such as zlib.
            name = codecs.lookup(given).name
        except (LookupError, ValueError):
            name = None
        if name in (None, "unicode-escape", "raw-unicode-escape", "idna", "punycode"):
            raise ValueError(
                f"there is no encoding {given[:40]}. Give one such as cp1252 or utf-16."
            )
        return str(name).removesuffix("-sig")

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
        return path if known.data.get("path") else str(source_place(path))

    @model_validator(mode="after")
    def _names_files(self) -> Self:
        if self.path or isinstance(self, Synthetic):
            return self
        if not (self.source and self.target):
            missing = "target" if self.source else "source" if self.target else "path"
            raise bad_key(missing, "this key is missing. Add it.")
        for key in ("columns", "quotes", "format"):
            if getattr(self, key) in (None, "text"):
                continue
            raise bad_key(
                key,
                "source and target are files of plain text. For two columns of a table, "
                "write {path: FILE, source: COLUMN, target: COLUMN}.",
            )
        return self


class Synthetic(Source):
    """The defaults are those of fairseq's dummy_mt."""

    format: Literal["synthetic"]
    """Random words, in place of files."""
    words: int = Field(49_996, ge=1, le=1 << 20)
    """The vocabulary adds 4 special tokens, and is rounded up to a multiple of 8."""
    records: int = Field(100_000, ge=1, le=10**9)
    """How many there are."""
    length: int = Field(30, ge=3, le=1 << 20)
    """Tokens in a text or a source, special ones included."""
    target_length: int = Field(30, ge=2, le=1 << 20)
    """Tokens that the decoder is given, and so targets. `data.max_length` must be above it."""

    @model_validator(mode="after")
    def _names_no_file(self) -> Self:
        for key, field in Source.model_fields.items():
            if key not in _SUIT_ANY_SOURCE and getattr(self, key) != field.default:
                raise bad_key(key, "synthetic data has no file and no columns. Remove the key.")
        return self


@lru_cache(maxsize=16)
def names_of(sources: tuple[Source, ...]) -> list[str]:
    """Each one's own; or the last part of its path that is no pattern, and that no other has."""
    paths = [source.location.split("/") for source in sources]
    stems = [[re.sub(r"\W+", "_", p.split(".")[0]) for p in path if "*" not in p] for path in paths]
    uses = Counter(stem for own in stems for stem in set(own))
    names: list[str] = []
    for number, (source, own) in enumerate(zip(sources, stems, strict=True), start=1):
        name = source.name or next((s[:40] for s in own[::-1] if s and uses[s] == 1), "")
        names.append(name if name and name not in names else f"{name or 'source'}-{number}")
    return names


def _kind(given: Any) -> str:
    name = given.get("format") if isinstance(given, dict) else getattr(given, "format", None)
    return "<synthetic>" if str(name).lower() == "synthetic" else "<files>"


def _as_sources(given: Any) -> Any:
    listed = given if isinstance(given, list | tuple) else [given]
    if not listed:
        raise ValueError("the list is empty. Name a source.")
    return [{"path": os.fspath(one)} if isinstance(one, str | Path) else one for one in listed]


# A tag in angle brackets picks one side of a union, and is left out of messages.
AnySource = Annotated[
    Annotated[Source, Tag("<files>")] | Annotated[Synthetic, Tag("<synthetic>")],
    Discriminator(_kind),
]
Sources = Annotated[
    tuple[AnySource, ...],
    Field(min_length=1, max_length=MAX_SOURCES),
    BeforeValidator(_as_sources, str | Source | Synthetic | list[str | Source | Synthetic]),
]
