"""A run's `metrics.jsonl`, which the driver appends to.

Every row has a `step`, and one of: `train` (that step's result), `metrics` with `details`,
`samples` and `seconds`, a `note` (with a `profile`, the name of its trace), the `baselines`, the
`system`'s load, the `best` step's scores, or `totals`. Metrics marked `exported` are those of the
exported model, whichever step that is from. A row of `totals` sums up all the rows before it, so
that a restart need not read those.
"""

import json
import mmap
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.training.reports import Row
from pipelines.places import Place
from pipelines.storage import remove, write_bytes

TOTALS = "totals"


@dataclass
class JournalReader:
    path: Place
    offset: int = 0  # of the next row, in bytes

    def new_rows(self) -> Iterator[Row]:
        """Yield the whole rows that this object has not given yet."""
        with self.path.open("rb") as stream:
            stream.seek(self.offset)
            while (line := stream.readline()).endswith(b"\n"):
                self.offset += len(line)
                if row := _parse(line):
                    yield row


@dataclass
class Journal:
    path: Path
    undone: Place  # Rows that a rewind has cut wait here, in case their checkpoint comes back.
    rewinds: int = 0  # When this changes, a reader must start again.
    lock: threading.Lock = field(default_factory=threading.Lock)  # of a reader in another thread
    _undone_through: int | None = None  # the last step in `undone`

    def reader(self, step: int = 0) -> JournalReader:
        """Return a reader from the last row of totals up to `step`, or else from the first row."""
        with self._mapped() as content:
            totals = _rows_with(content, TOTALS) if step else ()
            offsets = (offset for offset, row in totals if row["step"] <= step)
            return JournalReader(self.path, next(offsets, 0))

    def newest_first(self, key: str) -> Iterator[Row]:
        """Yield the rows that have `key`, without parsing the others."""
        with self._mapped() as content:
            for _, row in _rows_with(content, key):
                yield row

    def append(self, row: Row) -> None:
        self.extend([row])

    def extend(self, rows: Iterable[Row]) -> None:
        with self.path.open("a", encoding="utf-8") as stream:
            stream.writelines(json.dumps(row) + "\n" for row in rows)

    def rewind(self, step: int) -> int:
        """End the journal at the checkpoint of `step`. Return how many damaged lines it met."""
        with self.lock:
            kept, last_step, damaged = self._end_of(step)
            with self.path.open("r+b") as stream:
                stream.seek(kept)
                waiting = self._set_aside(stream.readlines())
                stream.truncate(kept)
                stream.seek(kept)
                stream.writelines(line for at, line in waiting if last_step < at <= step)
            self.rewinds += 1
        return damaged

    def forget_undone(self, step: int | None = None) -> None:
        """Delete the rows that were cut, once a checkpoint of `step` has passed them all."""
        if self._undone_through is not None and (step is None or step >= self._undone_through):
            remove(self.undone)
            self._undone_through = None

    def _end_of(self, step: int) -> tuple[int, int, int]:
        """Return the offset after the rows up to `step`, their last step, and the damaged lines."""
        kept = read = self.reader(step).offset
        last_step = damaged = skipped = 0
        with self.path.open("rb") as stream:
            stream.seek(read)
            for line in stream if step else ():
                read += len(line)
                if not (row := _parse(line)):  # After a power cut, the end may hold anything.
                    skipped += 1
                    continue
                if row["step"] > step:
                    break
                kept = read
                last_step = row["step"]
                damaged = skipped
        return kept, last_step, damaged

    def _set_aside(self, cut: list[bytes]) -> list[tuple[int, bytes]]:
        """Store lines beside those that were cut before. Return them all, with their steps."""
        newer = _with_steps(cut)
        older = []
        with suppress(FileNotFoundError):
            older = _with_steps(self.undone.read_bytes().splitlines(keepends=True))
        reached = newer[-1][0] if newer else -1
        waiting = newer + [(step, line) for step, line in older if step > reached]
        if newer:
            write_bytes(self.undone, b"".join(line for _, line in waiting))
        self._undone_through = waiting[-1][0] if waiting else None
        return waiting

    @contextmanager
    def _mapped(self) -> Iterator[bytes | mmap.mmap]:
        if not self.path.stat().st_size:  # An empty file cannot be mapped.
            yield b""
            return
        with (
            self.path.open("rb") as stream,
            mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            yield content


def _rows_with(content: bytes | mmap.mmap, key: str) -> Iterator[tuple[int, Row]]:
    """Yield each row that has `key` with its offset, from the last to the first."""
    stop = len(content)
    while (found := content.rfind(f'"{key}": '.encode(), 0, stop)) >= 0:
        stop = content.rfind(b"\n", 0, found) + 1
        row = _parse(content[stop : content.find(b"\n", found) + 1])
        if row and key in row:
            yield stop, row


def _with_steps(lines: Iterable[bytes]) -> list[tuple[int, bytes]]:
    parsed = ((_parse(line), line) for line in lines)
    return [(row["step"], line) for row, line in parsed if row]


def _parse(line: bytes) -> Row | None:
    with suppress(ValueError):
        match json.loads(line):
            case {"step": int()} as row if line.endswith(b"\n"):
                return row
    return None
