"""Parallel text in two files: a record is a line of one, and the same line of the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import numpy as np

from pipelines.errors import InputError
from pipelines.local_copies import readable_in_parts
from pipelines.places import Place
from pipelines.sources.columns import SOURCE, TARGET, Wanted
from pipelines.sources.lines import TextFile, cells_of
from pipelines.sources.records import CHUNK_BYTES, File, Records, Span, to_records


@dataclass(frozen=True)
class AlignedFiles(File):
    """`path` is the source's."""

    target: Place

    @property
    def paths(self) -> tuple[Place, ...]:
        return self.path, self.target


def _sides(file: File) -> list[TextFile]:
    return [TextFile(path, file.encoding, bool(file.allowance)) for path in file.paths]


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    if not {SOURCE} <= wanted.fields.keys() <= {SOURCE, TARGET}:
        raise ValueError("only translation reads {source, target}. Give one path.")
    _count_pairs(file)
    return wanted.placeholders


def cut(file: File, size: int) -> Iterator[Span]:
    """Byte ranges would not line up, so both files are cut after equal numbers of lines."""
    pairs = _count_pairs(file)
    if not all(side.splits for side in _sides(file)):
        yield 0, pairs, 0, 0
        return
    each = max(1, pairs * size // max(1, file.size))
    starts = (_line_starts(path, each) for path in file.paths)
    for first, *offsets in zip(range(0, pairs, each), *starts, strict=False):
        yield first, min(each, pairs - first), *offsets


def read(file: File, span: Span) -> Iterator[Records]:
    first, count, *offsets = span
    sides = {
        field: islice(side.read(offset), count)
        for field, side, offset in zip((SOURCE, TARGET), _sides(file), offsets, strict=True)
    }
    pairs = zip(*(sides[field] for field in file.columns), strict=True)
    rows = ((number, cells_of(pair, pair)) for number, pair in enumerate(pairs, first + 1))
    return to_records(file, rows, "line {}".format)


def _count_pairs(file: File) -> int:
    sides = _sides(file)
    counts = [_count_lines(s, s.path.stat().st_size, s.path.stat().st_mtime_ns) for s in sides]
    pairs, longer = min(counts), sides[np.argmax(counts)]
    # An editor may leave blank lines at the end of one file, and they shift nothing.
    if pairs < max(counts) and any(map(str.strip, _lines_from(longer, pairs))):
        raise InputError(
            f"{file.path} has {counts[0]:,} lines, but {file.paths[1]} has {counts[1]:,}. "
            "Each line of one must translate the same line of the other."
        )
    return pairs


def _lines_from(side: TextFile, number: int) -> Iterator[str]:
    if side.splits and number:
        return side.read(next(islice(_line_starts(side.path, number), 1, None)))
    return side.read(number)


@lru_cache(maxsize=4096)
def _count_lines(side: TextFile, size: int, changed: int) -> int:
    if not side.splits:
        return sum(1 for _ in side.read())
    next(side.read(), None)  # A wrong encoding or line ending is named as that, not by a count.
    count = end = 0
    for ends in _line_ends(side.path):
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
    with readable_in_parts(path).open("rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            feeds = np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n"))
            yield feeds + (stream.tell() - len(chunk) + 1)
