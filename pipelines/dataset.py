"""The records that a job trains or validates on: which files, and which share of them."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Any, Literal, Self

import numpy as np

from pipelines.copies import exact_texts, normalized_texts
from pipelines.draws import mix, to_uniform
from pipelines.errors import InputError
from pipelines.places import side_by_side
from pipelines.sources import FORMATS
from pipelines.sources.class_labels import with_names
from pipelines.sources.columns import PAIR, TEXT, Fields, Wanted
from pipelines.sources.discovery import discover
from pipelines.sources.matching import Matches
from pipelines.sources.records import File, Records, Span
from pipelines.sources.source import Source
from pipelines.storage import digest

PIECE_BYTES = 16 << 20


@dataclass(frozen=True)
class Share:
    """One side of a split by the hash of each record's text, so copies fall on the same side."""

    held_out: float
    take_held_out: bool
    by: Literal["normalized", "exact"] = "normalized"

    @property
    def key(self) -> tuple[Any, ...]:
        """What names it in the cache."""
        sides = self.held_out, self.take_held_out
        return sides if self.by == "exact" else (*sides, self.by)

    def select(self, records: Records) -> Records:
        texts = exact_texts(records) if self.by == "exact" else normalized_texts(records)
        lots = to_uniform(mix("share", np.array(list(map(zlib.crc32, texts)))))
        return records.filter((lots < self.held_out) == self.take_held_out)


@dataclass(frozen=True)
class Piece:
    """A span of a file: what one task reads. The cuts depend on the file alone."""

    file: File
    span: Span
    share: Share | None

    def read(self) -> Iterator[Records]:
        malformed: list[str] = []
        for records in FORMATS[self.file.format].read(self.file, self.span):
            malformed += records.malformed
            self.file.limit_malformed(malformed)
            if self.file.class_names:
                records = with_names(records)
            yield self.share.select(records) if self.share else records


@dataclass(frozen=True)
class Dataset:
    name: str  # what messages call it, such as data.train
    files: tuple[File, ...]
    share: Share | None = None
    matched: tuple[Matches, ...] = field(default=(), compare=False)  # by each path of its sources

    @classmethod
    def of(
        cls,
        name: str,
        sources: Iterable[Source],
        fields_of: Callable[[Source], Fields],
        training: Mapping[str, str] | None = None,
    ) -> Self:
        """Columns that a source leaves open are looked for first under their `training` names."""
        files: list[File] = []
        matched: list[Matches] = []
        for number, source in enumerate(sources):
            fields, known = fields_of(source), training or (files[0].columns if files else {})
            if known and fields.get(TEXT) and (PAIR in fields) != (PAIR in known):
                kind = (
                    "pairs. Name two columns" if PAIR in known else "single texts. Name one column"
                )
                raise InputError(f"{name}: the training data holds {kind}.")
            if PAIR in known:
                fields = {**fields, PAIR: fields.get(PAIR)}
            own_files, own_matches = discover(source, number, Wanted(fields, known), name)
            files += own_files
            matched += own_matches
        return cls(name, tuple(files), matched=tuple(matched))

    @property
    def columns(self) -> Mapping[str, str]:
        """The first file's, by which other data is read."""
        return self.files[0].columns

    @cached_property
    def file_counts(self) -> list[int]:
        """Of each source."""
        return list(Counter(file.source for file in self.files).values())

    @cached_property
    def file_keys(self) -> tuple[str, ...]:
        """For each file, a digest of all that decides which records it gives."""
        share = self.share and self.share.key
        fingerprints = side_by_side(lambda file: file.fingerprint(), self.files)
        return tuple(digest(digest(*fingerprint), share) for fingerprint in fingerprints)

    @property
    def key(self) -> str:
        return digest(self.file_keys)

    @cached_property
    def files_by_source(self) -> dict[int, list[File]]:
        by_source: dict[int, list[File]] = {}
        for file in self.files:
            by_source.setdefault(file.source, []).append(file)
        return by_source

    def passed_over(self) -> list[str]:
        """Return a sentence for each folder or glob of which some files are not read."""
        sentences = (matches.describe_passed_over() for matches in self.matched)
        return [f"{self.name}: {sentence}" for sentence in sentences if sentence]

    def cut(self, file: File, limit: int | None = None) -> list[Piece]:
        spans = islice(FORMATS[file.format].cut(file, PIECE_BYTES), limit)
        return [Piece(file, span, self.share) for span in spans]

    def limit_malformed(self, source: int, malformed: Sequence[str]) -> None:
        self.files_by_source[source][0].limit_malformed(malformed)

    def records(self) -> Iterator[Records]:
        malformed: dict[int, list[str]] = {source: [] for source in self.files_by_source}
        for file in self.files:
            for records in chain.from_iterable(piece.read() for piece in self.cut(file)):
                malformed[file.source] += records.malformed
                file.limit_malformed(malformed[file.source])
                yield records

    def glance(self, size: int = 2 << 20, files: int = 16) -> Iterator[Records]:
        """The start of a few files, in a time that does not depend on the size of the data."""
        chosen = self.files[:: -(-len(self.files) // files)]
        for file in chosen:
            yield from _up_to(size // len(chosen), self.cut(file, limit=1))


def _up_to(size: int, pieces: Iterable[Piece]) -> Iterator[Records]:
    for piece in pieces:
        for records in piece.read():
            yield records
            if (size := size - records.cells.nbytes) <= 0:
                return
