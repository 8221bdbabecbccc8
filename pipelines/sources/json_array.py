"""The items of a JSON array that need not fit in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pipelines.errors import InputError
from pipelines.sources.lines import TextFile
from pipelines.sources.records import MAX_RECORD_BYTES, TOO_LONG

_SPACE = re.compile(r"[ \t\r\n]*")
_LONGEST_LITERAL = 16  # An error this near the end of what is held may be no more than the cut.


def array_items(text: TextFile) -> Iterator[tuple[Any, str]]:
    """Each, and the text that it was read from."""
    reader = _Reader(text)
    reader.take("[")
    if reader.peek() != "]":
        yield reader.value()
        while reader.peek() == ",":
            reader.take(",")
            yield reader.value()
    reader.take("]")
    if reader.peek():
        raise reader.error("there is more after the array's end. Write one array a file.")


class _Reader:
    def __init__(self, text: TextFile) -> None:
        self._path, self._chunks, self._decoder = text.path, text.chunks(), json.JSONDecoder()
        self._held, self._at, self._lines_before = "", 0, 0

    def peek(self) -> str:
        """The next character that is no space, or none at the file's end."""
        while True:
            self._at = _SPACE.match(self._held, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._read_on():
                return self._held[self._at : self._at + 1]

    def take(self, character: str) -> None:
        if (found := self.peek()) != character:
            problem = (
                "a comma is missing before this" if found else "the file ends inside its array"
            )
            raise self.error(f"{problem}. Fix the JSON, or copy the file again.")
        self._at += 1

    def value(self) -> tuple[Any, str]:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._held, self._at)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                may_be_cut = is_open or error.pos > len(self._held) - _LONGEST_LITERAL
                if may_be_cut and len(self._held) - self._at > MAX_RECORD_BYTES:
                    raise self.error(TOO_LONG) from None
                if may_be_cut and self._read_on():
                    continue
                self._at = error.pos
                problem = error.msg.removesuffix(" at").removesuffix(" starting")
                raise self.error(f"not JSON: {problem}. Fix it, or copy the file again.") from None
            except (RecursionError, ValueError):
                raise self.error("it is nested too deeply, or a number is too long.") from None
            raw, self._at = self._held[self._at : end], end
            return value, raw

    def error(self, problem: str) -> InputError:
        line = self._lines_before + self._held.count("\n", 0, self._at) + 1
        return InputError(f"{self._path}, line {line}: {problem}")

    def _read_on(self) -> bool:
        if not (chunk := next(self._chunks, "")):
            return False
        self._lines_before += self._held.count("\n", 0, self._at)
        self._held, self._at = self._held[self._at :] + chunk, 0
        return True
