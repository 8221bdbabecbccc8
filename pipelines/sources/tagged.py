"""MindSpore's client data: a record runs from a line `<<<label>>>text` to the next such line."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, takewhile

from pipelines.places import Place
from pipelines.sources.columns import Wanted
from pipelines.sources.lines import cut, line_at, read_lines, read_whole
from pipelines.sources.records import (
    LABEL,
    MAX_RECORD_BYTES,
    TOO_LONG,
    File,
    Records,
    Row,
    Span,
    to_records,
)

__all__ = ["columns", "cut", "read"]

_TAG = re.compile(r"[ \t]*<<<(.*?)>>>")


def opens_with_tag(path: Place) -> bool:
    return bool(_TAG.match(next(filter(str.strip, read_whole(path)), "")))


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    return wanted.unnamed(labelled=True)


def read(file: File, span: Span) -> Iterator[Records]:
    return to_records(file, _rows(file, *span), partial(line_at, file.path))


def _rows(file: File, start: int, stop: int) -> Iterator[Row]:
    """A byte range owns the records whose tags start in it."""
    opened, label, body = None, "", list[str]()

    def record() -> Row:
        text = "\n".join(body).strip()
        return opened, [label if field == LABEL else text for field in file.columns]

    beyond = read_lines(file.path, stop, file.path.stat().st_size)
    tail = takewhile(lambda line: opened is not None and not _TAG.match(line[1]), beyond)
    for offset, line in chain(read_lines(file.path, start, stop), tail):
        if tag := _TAG.match(line):
            if opened is not None:
                yield record()
            opened, label, body = offset, tag[1], [line[tag.end() :]]
        elif opened is not None:
            if offset + len(line) - opened > MAX_RECORD_BYTES:
                raise file.error(line_at(file.path, opened), TOO_LONG)
            body.append(line)
        elif start == 0 and line.strip():
            raise file.error(
                line_at(file.path, offset),
                "this text comes before the first <<<label>>>. Give it a tag, or remove it.",
            )
    if opened is not None:
        yield record()
