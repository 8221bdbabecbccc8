"""Sequences of different lengths, held as one flat array and offsets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray  # [tokens]
    offsets: np.ndarray  # [sequences + 1], from 0

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: np.ndarray) -> Self:
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[int]]) -> Self:
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        return cls.from_lengths(np.fromiter(chain.from_iterable(lists), np.int32), lengths)

    @classmethod
    def from_arrow(cls, column: pa.ListArray) -> Self:
        offsets = column.offsets.to_numpy().astype(np.int64)
        return cls(column.flatten().to_numpy(zero_copy_only=False), offsets - offsets[0])

    def to_arrow(self) -> pa.ListArray:
        return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), self.values)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def rows(self) -> np.ndarray:
        """For each value, the sequence that holds it."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def positions(self) -> np.ndarray:
        """For each value, its place in its sequence."""
        return np.arange(self.offsets[-1]) - np.repeat(self.offsets[:-1], self.lengths)

    def with_values(self, values: np.ndarray) -> "Ragged":
        return Ragged(values, self.offsets)

    def spans(self, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        """New sequences, each `lengths[i]` flat values from `starts[i]` on."""
        shape = Ragged.from_lengths(self.values[:0], lengths)
        shifts = np.repeat(starts - shape.offsets[:-1], lengths)
        return shape.with_values(self.values[shifts + np.arange(len(shifts))])

    def take(self, rows: np.ndarray | slice) -> "Ragged":
        """The sequences that `rows` picks from an array."""
        return self.spans(self.offsets[:-1][rows], self.lengths[rows])

    def head(self, length: int) -> "Ragged":
        """The start of every sequence."""
        return self.spans(self.offsets[:-1], self.lengths.clip(max=length))

    def framed(self, opening: Sequence[int], closing: Sequence[int]) -> "Ragged":
        """Every sequence between the same opening and closing values."""
        lengths = self.lengths + len(opening) + len(closing)
        framed = Ragged.from_lengths(np.empty(lengths.sum(), self.values.dtype), lengths)
        starts, stops = framed.offsets[:-1], framed.offsets[1:]
        framed.values[starts[self.rows] + len(opening) + self.positions] = self.values
        framed.values[starts[:, None] + np.arange(len(opening))] = opening
        framed.values[stops[:, None] + np.arange(-len(closing), 0)] = closing
        return framed
