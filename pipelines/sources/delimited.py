"""CSV and TSV: a header, then rows of text cells. Rows are numbered as in a spreadsheet."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

from pipelines.errors import InputError, listing
from pipelines.sources.columns import Wanted
from pipelines.sources.lines import TextFile, cells_of
from pipelines.sources.records import (
    MAX_RECORD_BYTES,
    MAX_RECORD_LINES,
    File,
    Malformed,
    Records,
    Row,
    Span,
    to_records,
)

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
    if not (file.header or wanted.recognize(header.names)):
        problem = wanted.lacking(next(iter(wanted.fields)), header.names)
        raise ValueError(
            f"{problem} If that row is data, name the columns: {{path: ..., columns: [...]}}. "
            "If it is a title, leave an empty row below it."
        )
    return wanted.among(header.names)


def cut(file: File, size: int) -> Iterator[Span]:
    """A cell may hold line ends, so the places where rows begin are found by reading."""
    if not (header := _find_header(file, Wanted(file.columns))):
        return
    quoted = _is_quoted(file, header)
    start, first = header.offset, header.number
    if TextFile.of(file).splits and file.size > size:
        for offset, number, _ in _split(file, header, (start, None, first, quoted)):
            if offset - start >= size:
                yield start, offset, first, quoted
                start, first = offset, number
    yield start, None, first, quoted


def read(file: File, span: Span) -> Iterator[Records]:
    return to_records(file, _rows(file, span), "row {}".format)


def joins_lines_by_guess(file: File) -> bool:
    """Return whether it is TSV of one column, with quotes that join lines but may be stray."""
    if file.format != "tsv" or file.quotes is not None:
        return False
    header = _find_header(file, Wanted(file.columns))
    if not header or len(header.names) > 1 or not _is_quoted(file, header):
        return False
    text = "\n".join(_first_lines(file, header)) + "\n"
    cells = _QUOTED_CELL.findall(text)
    is_by_a_writer = text.startswith('"') and not file.header
    is_by_a_writer |= any('""' in cell[1:-1] for cell in cells)
    return not is_by_a_writer and any("\n" in cell for cell in cells)


def _is_quoted(file: File, header: _Header) -> bool:
    if file.quotes is not None:
        return file.quotes
    return file.format == "csv" or header.separator != "\t" or _has_quoting(file, header)


def _rows(file: File, span: Span) -> Iterator[Row]:
    header = _find_header(file, Wanted(file.columns))
    assert header
    names = header.names
    wanted = [names.index(column) for column in file.columns.values()]
    named = max(index for index, name in enumerate(names) if name.strip()) + 1
    for _, number, cells in _split(file, header, span):
        if isinstance(cells, Malformed):
            yield number, cells
            continue
        is_first = number == header.number
        # Tables that were joined end to end repeat their header.
        is_header = (cells == names and named > 1) or (is_first and not file.header)
        if (
            is_header
            or (is_first and _folded(cells) == _folded(names))
            or (not cells and named > 1)
        ):
            continue
        if not "".join(cells).strip():  # an empty record, which keeps its line in `predict`
            cells = [""] * len(names)
        if len(cells) < named or "".join(cells[len(names) :]).strip():
            quotes = "in quotes" if span[-1] else "in quotes, and set quotes: true"
            problem = (
                f"it has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {named} "
                f"({listing(names[:named])}). Fix the row; put a cell that holds a separator or a "
                f"line end {quotes}."
            )
            yield number, Malformed(problem)
        else:
            yield number, [cells[index] for index in wanted]


def _folded(names: Sequence[str]) -> list[str]:
    return [name.strip().casefold() for name in names]


def _split(
    file: File, header: _Header, span: Span
) -> Iterator[tuple[int, int, Sequence[str] | Malformed]]:
    """Each row's offset, number and cells."""
    start, stop, number, quoted = span
    offsets, held = list[int](), list[str]()  # of the lines of the row that is being read

    def lines() -> Iterator[str]:
        size = 0
        for offset, line in TextFile.of(file).lines(start, stop):
            size = size + len(line) if held else len(line)
            offsets.append(offset)
            held.append(line)
            if size > MAX_RECORD_BYTES or len(held) > MAX_RECORD_LINES:
                raise csv.Error  # `csv` bounds only each cell.
            yield f"{line}\n"

    if quoted:
        rows: Iterator[list[str]] = csv.reader(
            lines(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True
        )
    else:
        rows = (line[:-1].split(header.separator) if line != "\n" else [] for line in lines())
    try:
        for cells in rows:
            yield offsets[0], number, cells_of(held, cells)
            offsets.clear()
            held.clear()
            number += 1
    except csv.Error as error:
        if "new-line" in str(error):
            problem = "a cell holds a carriage return. Remove it, or put the cell in quotes."
        else:
            problem = (
                "a cell opens with a quote that does not close at its end. "
                'Put the whole cell in quotes, and write each " inside it twice, not as \\". '
                'Spark does so with escape="\\"". If no cell is in quotes, set quotes: false.'
            )
        raise file.error(f"row {number}", problem) from None


def _find_header(file: File, wanted: Wanted) -> _Header | None:
    """The first of the rows in which the most names are known, under its best separator."""
    lines = enumerate(TextFile.of(file).lines(), 1)
    filled = ((n, at, line) for n, (at, line) in lines if line.strip(" \t,;|"))
    candidates = [
        _Header.parse(line, separator, at, n)
        for n, at, line in islice(filled, _HEADER_LINES)
        for separator in _SEPARATORS[file.format]
    ]
    if file.header and candidates:
        return _given_header(file, candidates)

    def known(header: _Header) -> set[str]:
        return set(wanted.recognize(set(header.names)))

    def merit(header: _Header) -> tuple[int, int, int]:
        return len(known(header)), -header.number, len(header.names)

    above = {(row.number + 1, row.separator): row.names for row in candidates}

    def may_be_header(header: _Header) -> bool:
        """Under a row as full as itself, one known name is a cell that happens to say `text`."""
        before = above.get((header.number, header.separator), [])
        filled = sum(bool(cell.strip()) for cell in before)
        is_row = len(before) == len(header.names) and filled >= min(2, len(before))
        return not is_row or merit(header)[0] > 1

    def is_title(row: _Header) -> bool:
        """One that says `Text`, as a column below it is called."""
        below = [one for one in headers if one.number > row.number]
        return any(_may_be_title(row, one, below[0]) for one in below if known(one) == known(row))

    headers = list(filter(may_be_header, candidates))
    return max((h for h in headers if not (known(h) and is_title(h))), key=merit, default=None)


def _may_be_title(row: _Header, header: _Header, following: _Header) -> bool:
    """It fills only its first cell; and an empty row follows, or a wider header does."""
    own, other = ([cell for cell in one.names if cell.strip()] for one in (row, header))
    is_apart = row.number + 1 < header.number == following.number
    is_padded = row.separator == header.separator and len(row.names) == len(header.names)
    return own == row.names[:1] and (is_apart or (is_padded and len(other) > 1))


def _given_header(file: File, rows: list[_Header]) -> _Header:
    """With the separator under which the most rows have a cell for each name."""
    fitting = [row for row in rows if len(row.names) == len(file.header)]
    votes = Counter(row.separator for row in fitting)
    separator = max(_SEPARATORS[file.format], key=lambda one: votes[one])
    rivals = [one for one, count in votes.items() if count == votes[separator]]
    if len(rivals) > 1 and len(file.header) > 1 and separator != "\t":
        raise InputError(
            f"{file.path}: its rows have {len(file.header)} cells whether {rivals[0]!r} or "
            f"{rivals[1]!r} is the separator. Add a header row, which shows that."
        )
    spaced = all(row.spaced for row in rows if row.separator == separator) and separator != "\t"
    return _Header(list(file.header), separator, rows[0].offset, rows[0].number, spaced)


def _first_lines(file: File, header: _Header) -> list[str]:
    """Return the lines that are not blank, from the header on."""
    lines = TextFile.of(file).first_lines(_QUOTING_SAMPLE, header.offset)
    return [line for line in lines if line.strip()]


def _has_quoting(file: File, header: _Header) -> bool:
    """pandas and spreadsheets quote the cells of a TSV file. In GLUE's, a quote is text."""
    lines = _first_lines(file, header)
    text = "\n".join(lines) + "\n"
    cells = _QUOTED_CELL.findall(text)
    if text.count('"') != sum(cell.count('"') for cell in cells):
        return False  # No writer that quotes leaves a quote outside a quoted cell.
    if any("\t" in cell or "\n" in cell for cell in cells):
        # If every line is a whole row, two stray quotes have only happened to pair up.
        is_ragged = len({line.count("\t") for line in lines}) > 1 or "\t" not in lines[0]
        return is_ragged or any('""' in cell[1:-1] for cell in cells)
    is_all_quoted = '"' in lines[0] and (not file.header or len(cells) >= len(lines))
    return is_all_quoted or any(re.search('^$|[",]', cell[1:-1]) for cell in cells)
