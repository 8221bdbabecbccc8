"""CSV and TSV: a header, then rows of text cells. Rows are numbered as in a spreadsheet."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Self

from pipelines.errors import listing
from pipelines.sources.columns import Wanted
from pipelines.sources.lines import read_lines
from pipelines.sources.records import MAX_RECORD_BYTES, File, Records, Row, Span, to_records

_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|"}
_HEADER_LINES = 16  # A title may stand above the header.
_QUOTING_SAMPLE = 16 << 20
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"[^"]*+(?:""[^"]*+)*+(?:"(?=[\t\n])|\Z)')

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))


@dataclass(frozen=True)
class _Header:
    names: list[str]
    separator: str
    offset: int
    number: int
    spaced: bool  # A space follows the separator, as in a file that was typed.

    @classmethod
    def parse(cls, line: str, separator: str, offset: int, number: int) -> Self:
        spaced = f"{separator} " in line
        rows = csv.reader([line.replace("\r", " ")], delimiter=separator, skipinitialspace=spaced)
        return cls(next(rows), separator, offset, number, spaced)


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    if not (header := _find_header(file, wanted)):
        return wanted.placeholders
    # A row in which no name is known may be data, and taking it for a header would lose it.
    if not wanted.recognize(header.names):
        problem = wanted.lacking(next(iter(wanted.fields)), header.names)
        raise ValueError(f"{problem} If that row is data, add a header above it.")
    return wanted.among(header.names)


def cut(file: File, size: int) -> Iterator[Span]:
    """A cell may hold line ends, so the places where rows begin are found by reading."""
    if not (header := _find_header(file, Wanted(file.columns))):
        return
    quoted = file.format == "csv" or header.separator != "\t" or _has_quoting(file, header)
    start, first, end = header.offset, header.number, file.path.stat().st_size
    if end > size:
        for offset, number, _ in _split(file, header, (start, end, first, quoted)):
            if offset - start >= size:
                yield start, offset, first, quoted
                start, first = offset, number
    yield start, end, first, quoted


def read(file: File, span: Span) -> Iterator[Records]:
    return to_records(file, _rows(file, span), "row {}".format)


def _rows(file: File, span: Span) -> Iterator[Row]:
    header = _find_header(file, Wanted(file.columns))
    assert header
    names = header.names
    wanted = [names.index(column) for column in file.columns.values()]
    named = max(index for index, name in enumerate(names) if name.strip()) + 1
    for _, number, cells in _split(file, header, span):
        # Tables that were joined end to end repeat their header.
        is_header = number == header.number or (cells == names and named > 1)
        if is_header or (not cells and named > 1):
            continue
        if not "".join(cells).strip():  # an empty record, which keeps its line in `predict`
            cells = [""] * len(names)
        if len(cells) < named or "".join(cells[len(names) :]).strip():
            quotes = "in quotes" if span[-1] else "in quotes, and set format: csv"
            raise file.error(
                f"row {number}",
                f"it has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {named} "
                f"({listing(names[:named])}). Fix the row; put a cell that holds a separator or a "
                f"line end {quotes}.",
            )
        yield number, [cells[index] for index in wanted]


def _split(file: File, header: _Header, span: Span) -> Iterator[tuple[int, int, list[str]]]:
    """Each row's offset, number and cells."""
    start, stop, number, quoted = span
    offsets: list[int] = []

    def lines() -> Iterator[str]:
        for offset, line in read_lines(file.path, start, stop):
            offsets.append(offset)
            yield f"{line}\n"

    if quoted:
        rows: Iterator[list[str]] = csv.reader(
            lines(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True
        )
    else:
        rows = (line[:-1].split("\t") if line != "\n" else [] for line in lines())
    try:
        for cells in rows:
            yield offsets[0], number, cells
            offsets.clear()
            number += 1
    except csv.Error as error:
        if "new-line" in str(error):
            problem = "a cell holds a carriage return. Remove it, or put the cell in quotes."
        else:
            problem = (
                "a cell opens with a quote that does not close at its end. "
                'Put the whole cell in quotes, and write each " inside it twice.'
            )
        raise file.error(f"row {number}", problem) from None


def _find_header(file: File, wanted: Wanted) -> _Header | None:
    """The first of the rows in which the most names are known, under its best separator."""
    lines = read_lines(file.path, 0, file.path.stat().st_size)
    filled = ((n, at, line) for n, (at, line) in enumerate(lines, 1) if line.strip(" \t,;|"))
    candidates = [
        _Header.parse(line, separator, at, n)
        for n, at, line in islice(filled, _HEADER_LINES)
        for separator in _SEPARATORS[file.format]
    ]

    def merit(header: _Header) -> tuple[int, int, int]:
        return len(wanted.recognize(set(header.names))), -header.number, len(header.names)

    return max(candidates, key=merit, default=None)


def _has_quoting(file: File, header: _Header) -> bool:
    """pandas and spreadsheets quote the cells of a TSV file. In GLUE's, a quote is text."""
    sample = read_lines(file.path, header.offset, header.offset + _QUOTING_SAMPLE)
    lines = [line for _, line in sample if line.strip()]
    text = "\n".join(lines) + "\n"
    cells = _QUOTED_CELL.findall(text)
    if text.count('"') != sum(cell.count('"') for cell in cells):
        return False  # No writer that quotes leaves a quote outside a quoted cell.
    if any("\t" in cell or "\n" in cell for cell in cells):
        # If every line is a whole row, two stray quotes have only happened to pair up.
        return len({line.count("\t") for line in lines}) > 1 or "\t" not in lines[0]
    return '"' in lines[0] or any(re.search('^$|[",]', cell[1:-1]) for cell in cells)
