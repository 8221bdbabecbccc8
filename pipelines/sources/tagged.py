"""MindSpore's client data: a record runs from a line `<<<label>>>text` to the next such line."""

import re
from collections.abc import Iterator
from itertools import islice

from pipelines.sources.columns import Wanted
from pipelines.sources.lines import TextFile, cells_of, cut
from pipelines.sources.records import LABEL, File, Malformed, Records, Row, Span, to_records

__all__ = ["columns", "cut", "read"]

_TAG = re.compile(r"[ \t]*<<<(.*?)>>>")
_SAMPLE_LINES = 1000


def opens_with_tag(file: File) -> bool:
    return bool(_TAG.match(next(filter(str.strip, TextFile.of(file).read()), "")))


def first_tags(file: File) -> set[str]:
    """Return the tags with which some of the first lines start."""
    matches = map(_TAG.match, islice(TextFile.of(file).read(), _SAMPLE_LINES))
    return {tag[1] for tag in matches if tag}


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    return wanted.unnamed(labelled=True)


def read(file: File, span: Span) -> Iterator[Records]:
    text = TextFile.of(file)

    def rows() -> Iterator[Row]:
        for position, lines in text.runs(span[0], span[1], _TAG.match):
            if tag := _TAG.match(lines[0]):
                body = "\n".join([lines[0][tag.end() :], *lines[1:]]).strip()
                cells = [tag[1] if field == LABEL else body for field in file.columns]
                yield (position, 0), cells_of(lines, cells)
            elif filled := [number for number, line in enumerate(lines) if line.strip()]:
                fix = "Give it a tag, or remove it."
                problem = f"this text comes before the first <<<label>>>. {fix}"
                yield (position, filled[0]), Malformed(problem)

    return to_records(file, rows(), lambda place: text.name(*place))
