"""Lines of UTF-8. Only a line feed ends one, and a byte range owns those that start in it."""

from collections.abc import Iterator

from pipelines.errors import InputError
from pipelines.places import Place
from pipelines.sources.records import CHUNK_BYTES, MAX_RECORD_BYTES, TOO_LONG, File, Span


def cut(file: File, size: int) -> Iterator[Span]:
    total = file.path.stat().st_size
    return ((start, min(start + size, total)) for start in range(0, total, size))


def read_lines(path: Place, start: int, stop: int) -> Iterator[tuple[int, str]]:
    """Each line's offset and its text, without a byte-order mark or a line ending."""
    with path.open("rb") as stream:
        if start:
            stream.seek(start - 1)
            if not stream.readline(stop - start + 1).endswith(b"\n"):
                return
        offset = stream.tell()
        while offset < stop and (raw := stream.readline(MAX_RECORD_BYTES + 1)):
            yield offset, _decode(path, offset, raw)
            offset += len(raw)


def read_whole(path: Place, start: int = 0) -> Iterator[str]:
    return (line for _, line in read_lines(path, start, path.stat().st_size))


def line_at(path: Place, offset: int) -> str:
    """Names the line at `offset`. A range cannot know it, so it is counted only for an error."""
    with path.open("rb") as stream:
        sizes = (min(CHUNK_BYTES, offset - done) for done in range(0, offset, CHUNK_BYTES))
        before = sum(stream.read(size).count(b"\n") for size in sizes)
    return f"line {before + 1}"


def _decode(path: Place, offset: int, raw: bytes) -> str:
    if len(raw) > MAX_RECORD_BYTES:
        problem = TOO_LONG
    elif b"\0" in raw:
        problem = "it holds NUL bytes, as UTF-16 and binary files do. Save the file as UTF-8 text."
    elif offset == 0 and not raw.endswith(b"\n") and b"\r" in raw.rstrip(b"\r"):
        problem = "the lines end in a bare carriage return. Save the file with LF or CRLF endings."
    else:
        try:
            return raw.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError as error:
            problem = (
                f"byte 0x{error.object[error.start]:02x} is not UTF-8. Save the file as UTF-8."
            )
    raise InputError(f"{path}, {line_at(path, offset)}: {problem}")
