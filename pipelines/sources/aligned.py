"""Parallel text in two files: a record is a line of one, and the same line of the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import numpy as np

from pipelines.errors import InputError
from pipelines.places import Place
from pipelines.sources.columns import SOURCE, TARGET, Wanted
from pipelines.sources.lines import read_whole
from pipelines.sources.records import CHUNK_BYTES, File, Records, Span, to_records


@dataclass(frozen=True)
class AlignedFiles(File):
    """`path` is the source's."""

    target: Place

    @property
    def paths(self) -> tuple[Place, ...]:
        return self.path, self.target


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    if not {SOURCE} <= wanted.fields.keys() <= {SOURCE, TARGET}:
        raise ValueError("only translation reads {source, target}. Give one path.")
    _count_pairs(file)
    return wanted.placeholders


def cut(file: File, size: int) -> Iterator[Span]:
    """Byte ranges would not line up, so both files are cut after equal numbers of lines."""
    pairs = _count_pairs(file)
    each = max(1, pairs * size // max(1, file.size))
    starts = (_line_starts(path, each) for path in file.paths)
    for first, *offsets in zip(range(0, pairs, each), *starts, strict=False):
        yield first, min(each, pairs - first), *offsets


def read(file: File, span: Span) -> Iterator[Records]:
    first, count, *offsets = span
    sides = {
        field: read_whole(path, offset)
        for field, path, offset in zip((SOURCE, TARGET), file.paths, offsets, strict=True)
    }
    pairs = zip(*(islice(sides[field], count) for field in file.columns), strict=True)
    return to_records(file, enumerate(pairs, first + 1), "line {}".format)


def _count_pairs(file: File) -> int:
    counts = [
        _count_lines(path, path.stat().st_size, path.stat().st_mtime_ns) for path in file.paths
    ]
    pairs, longer = min(counts), file.paths[np.argmax(counts)]
    # An editor may leave blank lines at the end of one file, and they shift nothing.
    if pairs < max(counts) and any(map(str.strip, _lines_from(longer, pairs))):
        raise InputError(
            f"{file.path} has {counts[0]:,} lines, but {file.paths[1]} has {counts[1]:,}. "
            "Each line of one must translate the same line of the other."
        )
    return pairs


def _lines_from(path: Place, number: int) -> Iterator[str]:
    offset = next(islice(_line_starts(path, number), 1, None)) if number else 0
    return read_whole(path, offset)


@lru_cache(maxsize=4096)
def _count_lines(path: Place, size: int, changed: int) -> int:
    # A wrong encoding or line ending is named as that, not by a count.
    next(read_whole(path), None)
    count = end = 0
    for ends in _line_ends(path):
        count, end = count + len(ends), int(ends.max(initial=end))
    return count + (end < size)


def _line_starts(path: Place, each: int) -> Iterator[int]:
    """The offsets of line 0, line `each`, line 2 * `each` and so on."""
    yield 0
    passed = 0
    for ends in _line_ends(path):
        yield from ends[each - 1 - passed % each :: each].tolist()
        passed += len(ends)


def _line_ends(path: Place) -> Iterator[np.ndarray]:
    """For each chunk of the file, the offsets that follow its line feeds."""
    with path.open("rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            feeds = np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n"))
            yield feeds + (stream.tell() - len(chunk) + 1)
