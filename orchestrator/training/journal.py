"""A run's `metrics.jsonl`: rank 0 appends to it, and the driver reads it as it grows.

Every row has a `step`, and `train` (that step's result), `metrics` with `details`, or a `note`.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]


@dataclass
class Journal:
    path: Path
    _read_bytes: int = 0

    def append(self, step: int, **content: Any) -> None:
        with self.path.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps({"step": step, **content}) + "\n")

    def sync(self) -> None:
        with self.path.open("ab") as stream:
            os.fsync(stream.fileno())

    def new_rows(self) -> Iterator[Row]:
        """The whole rows that this object has not given yet."""
        with self.path.open("rb") as stream:
            stream.seek(self._read_bytes)
            while (line := stream.readline()).endswith(b"\n"):
                self._read_bytes += len(line)
                yield json.loads(line)

    def rewind(self, step: int) -> None:
        """Forgets what came after the checkpoint of `step`, as it will be done again."""
        self.path.touch()
        kept = 0
        with self.path.open("r+b") as stream:
            for line in stream if step else ():
                # After a power cut, the unsynced end of a file may hold anything.
                try:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                except ValueError:
                    break
                kept += len(line)
            stream.truncate(kept)
