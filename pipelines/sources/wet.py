"""Common Crawl's WET files: WARC records, of which each `conversion` is the text of one page.

warcio is not used, as it takes a record that is cut short for a whole one.
"""

from collections.abc import Iterator
from itertools import count
from typing import IO

from pipelines.sources.compression import unpacked
from pipelines.sources.lines import undecodable
from pipelines.sources.records import (
    MAX_RECORD_BYTES,
    TOO_LONG,
    File,
    Malformed,
    Records,
    Row,
    Span,
    to_records,
)
from pipelines.sources.signatures import OPENING_BYTES, require_text
from pipelines.sources.text import columns

__all__ = ["columns", "cut", "read"]

_MAX_HEADER_BYTES = 1 << 20
_BOM = b"\xef\xbb\xbf"
_PAGES = ("conversion", "resource")
_NOT_PAGES = ("warcinfo", "metadata", "request", "revisit")


def cut(file: File, size: int) -> Iterator[Span]:
    """A page may quote a record's header, so only reading from the start finds the records."""
    yield ()


def read(file: File, span: Span) -> Iterator[Records]:
    return to_records(file, _rows(file), "WARC record {}".format)


def _rows(file: File) -> Iterator[Row]:
    with unpacked(file.path) as stream:
        require_text(file.path, file.encoding, stream.read(OPENING_BYTES))
    with unpacked(file.path) as stream:
        for number in count(1):
            try:
                header = _read_header(stream)
                if header is None:
                    return
                is_page = _is_page(header)
                content = _read_content(stream, header)
            except ValueError as error:
                raise file.error(f"WARC record {number}", str(error)) from None
            if is_page:
                yield number, _cells(content, file.encoding)


def _read_header(stream: IO[bytes]) -> dict[str, str] | None:
    """Return the next record's fields, by their names in lower case, or None at the file's end."""
    line = stream.readline(_MAX_HEADER_BYTES)
    while line.isspace():
        line = stream.readline(_MAX_HEADER_BYTES)
    if not line:
        return None
    if not line.removeprefix(_BOM).startswith(b"WARC/"):
        raise ValueError(
            f"it starts with {line[:30].decode(errors='replace')!r}, not WARC/. Use the file as it "
            "was published, or set format: text for its raw lines."
        )
    header = {}
    room = _MAX_HEADER_BYTES
    line = stream.readline(room)
    while line.strip():
        name, _, value = line.decode("latin-1").partition(":")
        header[name.strip().lower()] = value.strip()
        room -= len(line)
        line = stream.readline(room)
    if not line:
        raise ValueError("its header does not end. Copy the file again.")
    return header


def _is_page(header: dict[str, str]) -> bool:
    kind = header.get("warc-type", "").lower()
    content_type = header.get("content-type", "text/plain").lower()
    if kind in _NOT_PAGES:
        return False
    if kind not in _PAGES or not content_type.startswith("text/plain"):
        raise ValueError(
            f"it has the WARC-Type {kind[:30]!r} and holds {content_type[:40]}, not a page's text. "
            "Use the crawl's WET files, or extract the text first."
        )
    return True


def _read_content(stream: IO[bytes], header: dict[str, str]) -> bytes:
    given = header.get("content-length", "")
    if not given.isdecimal():
        raise ValueError("it has no Content-Length. Use the file as it was published.")
    length = int(given[:20])
    if length > MAX_RECORD_BYTES:
        raise ValueError(TOO_LONG)
    content = stream.read(length)
    if len(content) < length:
        raise ValueError("the file ends inside it. Copy the file again.")
    if stream.read(1).strip():
        raise ValueError(
            "it does not end where its Content-Length says. Use the file as it was published."
        )
    return content


def _cells(content: bytes, encoding: str) -> list[str] | Malformed:
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        return Malformed(undecodable(content[error.start], encoding))
    return [text.removeprefix("\ufeff").replace("\r\n", "\n").strip("\n").rstrip()]
