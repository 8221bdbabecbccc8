"""A run's `metrics.jsonl`, which the driver appends to.

Every row has a `step`, and one of: `train` (that step's result), `metrics` with `details`,
`samples` and `seconds`, a `note` (with a `profile`, the name of its trace), the `baselines`, the
`system`'s load, or the `best` step's scores. Metrics marked `exported` are those of the exported
model, whichever step that is from.
"""

import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.training.reports import Row
from pipelines.places import Place


@dataclass
class JournalReader:
    path: Place
    _read_bytes: int = 0

    def new_rows(self) -> Iterator[Row]:
        """The whole rows that this object has not given yet."""
        with self.path.open("rb") as stream:
            stream.seek(self._read_bytes)
            while (line := stream.readline()).endswith(b"\n"):
                self._read_bytes += len(line)
                if row := _parse(line):
                    yield row


@dataclass
class Journal:
    path: Path
    rewinds: int = 0  # When this changes, a reader must start again.
    lock: threading.Lock = field(default_factory=threading.Lock)  # of a reader in another thread

    def reader(self) -> JournalReader:
        return JournalReader(self.path)

    def append(self, row: Row) -> None:
        self.extend([row])

    def extend(self, rows: Iterable[Row]) -> None:
        with self.path.open("a", encoding="utf-8") as stream:
            stream.writelines(json.dumps(row) + "\n" for row in rows)

    def rewind(self, step: int) -> int:
        """Forgets what came after the checkpoint of `step`. Counts the damaged lines before it."""
        kept = read = damaged = skipped = 0
        with self.lock, self.path.open("r+b") as stream:
            for line in stream if step else ():
                read += len(line)
                if not (row := _parse(line)):  # After a power cut, the end may hold anything.
                    skipped += 1
                elif row["step"] > step:
                    break
                else:
                    kept, damaged = read, skipped
            stream.truncate(kept)
            self.rewinds += 1
        return damaged


def _parse(line: bytes) -> Row | None:
    with suppress(ValueError):
        match json.loads(line):
            case {"step": int()} as row if line.endswith(b"\n"):
                return row
    return None
