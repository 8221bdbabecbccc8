"""Segments: the runs of a source's examples that a shuffle deals to its windows.

A block ends where its file happens to be cut into pieces, which other line ends or compression
would move. A segment ends with the example that takes its source to a multiple of
`SEGMENT_TOKENS`, or with the source. So it depends on the examples alone, and the order does too.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from pipelines.ragged import Ragged

SEGMENT_TOKENS = 1 << 19

Ends = tuple[np.ndarray, np.ndarray]
"""How many of a block's examples, and of its tokens, lie before each segment's end in it."""

_COLUMNS = {"examples": "examples_to_ends", "tokens": "tokens_to_ends"}


class Edges(NamedTuple):
    """Where segments begin and end, counted from the start of the first."""

    examples: np.ndarray  # [segments + 1], as is the next
    tokens: np.ndarray

    @classmethod
    def of(cls, blocks: pa.Table, counts: Sequence[int]) -> Self:
        """From the manifest's rows of some sources, and how many of those each has."""

        def edges(unit: str) -> np.ndarray:
            starts = np.insert(np.cumsum(blocks[unit].to_numpy()), 0, 0)
            ends = Ragged.from_arrow(blocks[_COLUMNS[unit]].combine_chunks())
            return np.append(starts[np.cumsum([0, *counts])], starts[ends.rows] + ends.values)

        examples, firsts = np.unique(edges("examples"), return_index=True)
        return cls(examples, edges("tokens")[firsts])


def holding_an_end(sizes: np.ndarray, before: int = 0) -> np.ndarray:
    """Which of these blocks or examples do, if their source has `before` tokens ahead of them."""
    reached = (before + np.cumsum(sizes, dtype=np.int64)) // SEGMENT_TOKENS
    return np.flatnonzero(np.diff(reached, prepend=before // SEGMENT_TOKENS))


def ends_in(lengths: np.ndarray, before: int) -> Ends:
    """For a block whose examples have these lengths."""
    last = holding_an_end(lengths, before)
    return last + 1, np.cumsum(lengths)[last]


def with_ends(blocks: pa.RecordBatch, ends: Mapping[int, Ends]) -> pa.RecordBatch:
    """`ends` goes by block, in ascending order, and lacks those that hold none."""
    counts = np.zeros(len(blocks), np.int64)
    counts[list(ends)] = [len(examples) for examples, _ in ends.values()]
    for unit, name in enumerate(_COLUMNS.values()):
        values = np.fromiter((count for one in ends.values() for count in one[unit]), np.int32)
        blocks = blocks.append_column(name, Ragged.from_lengths(values, counts).to_arrow())
    return blocks
