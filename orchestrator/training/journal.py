"""A run's `metrics.jsonl`, which the driver appends to.

Every row has a `step`, and one of: `train` (that step's result), `metrics` with `details`, a
`note`, the `baselines`, or the `best` step's scores.
"""

import json
import threading
from collections.abc import Iterator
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
                yield json.loads(line)


@dataclass
class Journal:
    path: Path
    rewinds: int = 0  # When this changes, a reader must start again.
    lock: threading.Lock = field(default_factory=threading.Lock)  # of a reader in another thread

    def reader(self) -> JournalReader:
        return JournalReader(self.path)

    def append(self, row: Row) -> None:
        with self.path.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(row) + "\n")

    def rewind(self, step: int) -> None:
        """Forgets what came after the checkpoint of `step`, as it will be done again."""
        kept = 0
        with self.lock, self.path.open("r+b") as stream:
            for line in stream if step else ():
                # After a power cut, the unsynced end of a file may hold anything.
                try:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                except ValueError:
                    break
                kept += len(line)
            stream.truncate(kept)
            self.rewinds += 1
