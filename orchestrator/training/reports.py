"""What workers tell the driver, which alone writes the journal and commits checkpoints."""

from dataclasses import dataclass
from typing import Any, Protocol

Row = dict[str, Any]
"""A line of the journal, from rank 0."""


@dataclass(frozen=True)
class Saved:
    """A rank's part of a checkpoint is stored."""

    step: int
    ranks: int
    files: dict[str, int]  # each one's CRC-32, by name
    best: dict[str, Any]


@dataclass(frozen=True)
class Evaluated:
    """A step that was saved before its evaluation has had it. From rank 0."""

    step: int
    best: dict[str, Any]


@dataclass(frozen=True)
class Ended:
    """A rank has saved all that it did, and has nothing more to say."""

    finished: bool  # or else paused


Report = Row | Saved | Evaluated | Ended


class Link(Protocol):
    def post(self, report: Report) -> None:
        """From any thread. A rank's reports arrive in order."""

    def wants_pause(self) -> bool:
        """Whether the workers are to save and return. Raises if the driver is gone."""
