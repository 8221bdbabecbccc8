"""Lines of text. Only a line feed ends one, and a byte range owns those that start in it."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from io import TextIOWrapper
from itertools import islice
from typing import Self

from pipelines.errors import InputError
from pipelines.places import Place
from pipelines.sources.compression import codec_of, unpacked
from pipelines.sources.records import (
    CHUNK_BYTES,
    MAX_RECORD_BYTES,
    MAX_RECORD_LINES,
    TOO_LONG,
    File,
    Malformed,
    Span,
)
from pipelines.sources.signatures import OPENING_BYTES, require_text

_COUNTED_BYTES = 16 << 20
_MARKED = re.compile("[\udc00-\udcff]")


def _mark(error: UnicodeError) -> tuple[str, int]:
    """As surrogateescape, but for bytes below 128 too, which UTF-16 needs."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("samestep.mark", _mark)


class DamagedLine(str):
    """What is left of a line that is not text, where its source may skip some."""

    problem: str


@dataclass(frozen=True)
class TextFile:
    """A line's *position* is its offset if the file `splits`, and otherwise its number from 0."""

    path: Place
    encoding: str | None = None  # None for a file that is no source, and so must be UTF-8
    is_lenient: bool = False  # whether it gives a `DamagedLine` where it would raise

    @classmethod
    def of(cls, file: File) -> Self:
        return cls(file.path, file.encoding, bool(file.allowance))

    @property
    def splits(self) -> bool:
        """Whether reading can start anywhere."""
        return self.encoding in (None, "utf-8") and not codec_of(self.path)

    def lines(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, str]]:
        """Each line's position and its text, without a byte-order mark or a line ending."""
        if not self.splits:
            with self._decoding() as stream:
                every = enumerate(iter(lambda: stream.readline(MAX_RECORD_BYTES + 1), ""))
                for number, line in islice(every, start, stop):
                    yield number, self._checked(number, line, len(line))
            return
        with unpacked(self.path) as raw:
            if start:
                raw.seek(start - 1)
                reach = MAX_RECORD_BYTES if stop is None else stop - start
                if not raw.readline(reach + 1).endswith(b"\n"):
                    return
            else:
                require_text(self.path, self.encoding, raw.read(OPENING_BYTES))
                raw.seek(0)
            offset = raw.tell()
            while (stop is None or offset < stop) and (one := raw.readline(MAX_RECORD_BYTES + 1)):
                yield offset, self._checked(offset, one.decode(errors="samestep.mark"), len(one))
                offset += len(one)

    def read(self, start: int = 0) -> Iterator[str]:
        return (line for _, line in self.lines(start))

    def first_lines(self, characters: int, start: int = 0) -> Iterator[str]:
        """Yield lines up to the one that passes that many characters."""
        size = 0
        for line in self.read(start):
            yield line
            size += len(line) + 1
            if size > characters:
                return

    def opening(self) -> str:
        """Its first characters, unchecked."""
        with self._decoding() as stream:
            return stream.read(OPENING_BYTES).removeprefix("\ufeff")

    def chunks(self, size: int = CHUNK_BYTES) -> Iterator[str]:
        """All of its text, for a format in which a line may be of any length."""
        with self._decoding() as stream:
            line = 1
            for number, chunk in enumerate(iter(lambda: stream.read(size), "")):
                if problem := self._flaw(chunk):
                    line += chunk.count("\n", 0, problem[0])
                    raise InputError(f"{self.path}, line {line}: {problem[1]}")
                line += chunk.count("\n")
                yield chunk if number else chunk.removeprefix("\ufeff")

    def whole(self, limit: int, fix: str) -> str:
        parts, size = [], 0
        for chunk in self.chunks():
            if (size := size + len(chunk)) > limit:
                raise InputError(f"{self.path} is over {limit >> 20} MiB. {fix}")
            parts.append(chunk)
        return "".join(parts).replace("\r\n", "\n")

    def runs(
        self, start: int, stop: int | None, opens: Callable[[str], object]
    ) -> Iterator[tuple[int, list[str]]]:
        """The runs that start in a range: from the first line, or one that `opens`, to the next."""
        first, run, size = 0, list[str](), 0
        for position, line in self.lines(start):
            is_beyond = stop is not None and position >= stop
            if opens(line) or not position:
                if run:
                    yield first, run
                if is_beyond:
                    return
                first, run, size = position, [line], len(line)
            elif run:
                size += len(line) + 1
                if size > MAX_RECORD_BYTES or len(run) > MAX_RECORD_LINES:
                    raise InputError(f"{self.path}, {self.name(first)}: {TOO_LONG}")
                run.append(line)
            elif is_beyond:
                return
        if run:
            yield first, run

    def name(self, position: int, later: int = 0) -> str:
        """Of the line there, or so many after. A range cannot know it, so it is counted now."""
        if self.splits:
            starts, changed = range(0, position, _COUNTED_BYTES), self.path.stat().st_mtime_ns
            spans = [(start, min(_COUNTED_BYTES, position - start)) for start in starts]
            position = sum(_line_feeds(self.path, changed, *span) for span in spans)
        return f"line {position + later + 1}"

    @contextmanager
    def _decoding(self) -> Iterator[TextIOWrapper]:
        with unpacked(self.path) as raw:
            require_text(self.path, self.encoding, raw.read(OPENING_BYTES))
        with unpacked(self.path) as raw:
            stream = TextIOWrapper(raw, self.encoding or "utf-8", "samestep.mark", newline="\n")
            yield stream

    def _checked(self, position: int, line: str, size: int) -> str:
        text = line.rstrip("\r\n").removeprefix("\ufeff")
        if size > MAX_RECORD_BYTES:
            problem = TOO_LONG
        elif not position and not line.endswith("\n") and "\r" in text:
            problem = "the lines end in a bare carriage return. Save it with LF or CRLF endings."
        elif not (flaw := self._flaw(text)):
            return text
        elif self.is_lenient:
            damaged = DamagedLine(_MARKED.sub("?", text).replace("\0", "?"))
            damaged.problem = flaw[1]
            return damaged
        else:
            problem = flaw[1]
        raise InputError(f"{self.path}, {self.name(position)}: {problem}")

    def _flaw(self, text: str) -> tuple[int, str] | None:
        """Where the first is, and what."""
        if "\0" in text:
            return text.index("\0"), "it holds NUL bytes, as binary data does. Remove them."
        try:
            text.isascii() or text.encode()
        except UnicodeEncodeError as error:
            return error.start, undecodable(ord(text[error.start]) & 0xFF, self.encoding)
        return None


def cut(file: File, size: int) -> Iterator[Span]:
    if not TextFile.of(file).splits:
        return iter([(0, None)])
    return ((start, min(start + size, file.size)) for start in range(0, file.size, size))


def cells_of(lines: Iterable[str], cells: Sequence[str]) -> Sequence[str] | Malformed:
    """Those of a record that was read from these lines."""
    for line in lines:
        if isinstance(line, DamagedLine):
            return Malformed(line.problem)
    return cells


def undecodable(byte: int, encoding: str | None) -> str:
    other = ", or set the source's encoding, as in {path: ..., encoding: cp1252}" * bool(encoding)
    return f"byte 0x{byte:02x} is not {(encoding or 'utf-8').upper()}. Save it as UTF-8{other}."


@lru_cache(maxsize=1 << 14)
def _line_feeds(path: Place, changed: int, start: int, size: int) -> int:
    with unpacked(path) as stream:
        stream.seek(start)
        return stream.read(size).count(b"\n")
