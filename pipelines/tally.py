"""What encoding did to some records, in counts that add up."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from pipelines.sources.records import Records
from pipelines.tokenization import Tokenizer


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)  # examples of each length
    malformed: list[str] = field(default_factory=list)  # for each that was skipped, where and why

    @classmethod
    def of(cls, lengths: np.ndarray, text: np.ndarray, tokenizer: Tokenizer, **counts: Any) -> Self:
        """From the examples' lengths, the ids of their text, and counts of records."""
        counts |= {"text_tokens": len(text), "unknown": tokenizer.count_unknown(text)}
        return cls(Counter({name: int(n) for name, n in counts.items()}), Counter(lengths.tolist()))

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> Self:
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(Counter(stored["counts"]), Counter(dict(stored["lengths"])), stored["malformed"])

    @property
    def has_text(self) -> bool:
        return bool(self.lengths and self.counts["text_tokens"])

    @property
    def tokens(self) -> int:
        return sum(length * examples for length, examples in self.lengths.items())

    def to_json(self) -> dict[str, Any]:
        lengths = sorted(self.lengths.items())
        return {"counts": dict(self.counts), "lengths": lengths, "malformed": self.malformed}

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.lengths.update(other.lengths)
        self.malformed += other.malformed

    def add_unread(self, records: Records) -> None:
        """Count the records that their reader gave as empty ones, by its reason."""
        self.malformed += records.malformed
        if count := records.unlabelled_count:
            self.counts["unlabelled"] += count

    def report(self) -> dict[str, Any]:
        """The statistics that users see. There must be some text."""
        lengths, examples = np.array(sorted(self.lengths.items())).T
        seen = np.cumsum(examples)
        quantiles = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
        unlabelled = self.counts["unlabelled"]
        return {
            "records": self.counts["records"],
            "examples": int(seen[-1]),
            "tokens": self.tokens,
            "skipped": self.counts["skipped"],
            "too_long": self.counts["too_long"],
            "malformed": len(self.malformed),
            **({"unlabelled": unlabelled} if unlabelled else {}),
            "truncated": self.counts["truncated"],
            "split": self.counts["split"],
            "truncated_rate": self.counts["truncated"] / int(seen[-1]),
            # A pair has that of its worse side, which the other must not hide.
            "unknown_rate": max(
                self.counts["unknown"] / self.counts["text_tokens"],
                self.counts["target_unknown"] / max(1, self.counts["target_tokens"]),
            ),
            **{
                f"length_{name}": int(lengths[np.searchsorted(seen, share * seen[-1])])
                for name, share in quantiles.items()
            },
            **({"malformed_records": self.malformed} if self.malformed else {}),
        }
