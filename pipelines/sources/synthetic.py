"""Made-up records of exact lengths, for measuring a cluster: random words that no file holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.draws import mix
from pipelines.sources.columns import SOURCE, TARGET, TEXT, Wanted
from pipelines.sources.records import CHUNK_BYTES, File, Records, Span

_WORD_BYTES = 7


@dataclass(frozen=True)
class SyntheticFile(File):
    """`name` seeds the words, so validation data differs from training data."""

    words: int
    records: int
    length: int
    target_length: int

    @property
    def paths(self) -> tuple[Path, ...]:
        return ()

    @property
    def size(self) -> int:
        return self.records * sum(map(self.words_in, self.columns)) * _WORD_BYTES

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self.words, self.records, self.length, self.target_length]

    def words_in(self, field: str) -> int:
        """The lengths count a text's opening and closing tokens, and a target's closing one."""
        return self.target_length - 1 if field == TARGET else self.length - 2


def vocabulary(words: int) -> list[str]:
    return [f"w{number}" for number in range(words)]


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    if not wanted.fields.keys() <= {TEXT, SOURCE, TARGET}:
        raise ValueError("it has no labels. Use it for masked_lm, causal_lm or translation.")
    return wanted.placeholders


def cut(file: File, size: int) -> Iterator[Span]:
    assert isinstance(file, SyntheticFile)
    return _ranges(0, file.records, file.records * size // file.size)


def read(file: File, span: Span) -> Iterator[Records]:
    assert isinstance(file, SyntheticFile)
    words = pa.array(vocabulary(file.words))
    for start, stop in _ranges(span[0], span[1], file.records * CHUNK_BYTES // file.size):
        cells = {}
        for field in file.columns:
            count = file.words_in(field)
            lots = mix(file.name, field, np.arange(start, stop)[:, None], np.arange(count))
            drawn = words.take((lots % np.uint64(file.words)).ravel())
            rows = pa.ListArray.from_arrays(np.arange(stop - start + 1) * count, drawn)
            cells[field] = pc.binary_join(rows, " ")
        yield Records(pa.record_batch(cells), file, range(start + 1, stop + 1), "record {}".format)


def _ranges(start: int, stop: int, each: int) -> Iterator[tuple[int, int]]:
    each = max(1, each)
    return ((first, min(first + each, stop)) for first in range(start, stop, each))
