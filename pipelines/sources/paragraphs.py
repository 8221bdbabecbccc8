"""Hard-wrapped text: a record is the lines up to a blank one, joined with spaces."""

from collections.abc import Iterator

from pipelines.sources.lines import TextFile, cells_of, cut
from pipelines.sources.records import File, Records, Row, Span, to_records
from pipelines.sources.text import columns

__all__ = ["columns", "cut", "read"]


def read(file: File, span: Span) -> Iterator[Records]:
    text = TextFile.of(file)

    def rows() -> Iterator[Row]:
        for position, lines in text.runs(span[0], span[1], lambda line: not line.strip()):
            if paragraph := " ".join(line.strip() for line in lines).strip():
                yield (position, not lines[0].strip()), cells_of(lines, [paragraph])

    return to_records(file, rows(), lambda place: text.name(*place))
