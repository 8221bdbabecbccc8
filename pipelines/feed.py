"""From a step's examples to each rank's share of them.

The feed is made in *stretches* of consecutive steps. A stretch is an Arrow table with one row for
each (step, rank), all of rank 0's rows first, so that cutting it evenly gives each rank its own.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np
import pyarrow as pa

from pipelines.draws import mix
from pipelines.order import Order
from pipelines.ragged import Ragged
from pipelines.recipes import Examples, Recipe

_STRETCH_TOKENS = 1 << 20
_MAX_STRETCH_STEPS = 128
_FILLER = 0  # The step of the rows that fill the last stretch: Ray drops an uneven remainder.


@dataclass(frozen=True)
class Batch:
    """One rank's share of a step, longest example first. It may be empty."""

    step: int
    examples: Examples


@dataclass(frozen=True)
class Feed:
    order: Order
    recipe: Recipe
    steps: range
    ranks: int = 1

    @property
    def stretch_steps(self) -> int:
        step_tokens = (
            self.order.size * self.order.corpus.sizes("tokens").sum() / self.order.epoch_size
        )
        return max(1, min(int(_STRETCH_TOKENS / step_tokens), _MAX_STRETCH_STEPS, len(self.steps)))

    @property
    def stretches(self) -> int:
        return ceil(len(self.steps) / self.stretch_steps)

    def global_batch(self, step: int) -> Examples:
        return self.recipe.collate(*self.order.select(step))

    def stretch(self, index: int) -> pa.Table:
        size = self.stretch_steps
        steps = list(self.steps[index * size : (index + 1) * size])
        dealt = [deal(self.global_batch(step), self.ranks) for step in steps]
        filler = size - len(steps)
        dealt += [[dealt[0][0].slice(0, 0)] * self.ranks] * filler
        shares = [shares[rank] for rank in range(self.ranks) for shares in dealt]
        offsets = pa.array(np.cumsum([0, *map(len, shares)]), pa.int32())
        return pa.table(
            {
                "step": np.tile(steps + [_FILLER] * filler, self.ranks),
                "rank": np.repeat(np.arange(self.ranks), size),
                "examples": pa.ListArray.from_arrays(
                    offsets, pa.concat_batches(shares).to_struct_array()
                ),
            }
        )

    def receive(self, rows: Iterable[pa.Table], rank: int) -> Iterator[Batch]:
        """Unpacks a rank's rows. Ray promises no order, so each must prove to be the one due."""
        due = iter(self.steps)
        for table in rows:
            for step, owner, examples in zip(
                *table.select(["step", "rank", "examples"]).columns, strict=True
            ):
                if step.as_py() == _FILLER:
                    continue
                if (step.as_py(), owner.as_py()) != (expected := next(due, None), rank):
                    raise RuntimeError(
                        f"Rank {rank} expected step {expected}, but got rank {owner}'s step {step}."
                    )
                yield Batch(step.as_py(), pa.RecordBatch.from_struct_array(examples.values))
        if (missing := next(due, None)) is not None:
            raise RuntimeError(f"The feed of rank {rank} ended before step {missing}.")

    def local(self, rank: int = 0) -> Iterator[Batch]:
        """A rank's batches, made in this process."""
        size = self.stretch_steps
        rows = (self.stretch(index).slice(rank * size, size) for index in range(self.stretches))
        return self.receive(rows, rank)


def deal(examples: Examples, ranks: int) -> list[Examples]:
    """Gives each example, longest first, to the rank that has the fewest tokens so far."""
    lengths = examples["length"].to_numpy()
    longest_first = np.argsort(-lengths, kind="stable")
    loads = [(0, rank) for rank in range(ranks)]
    hands: list[list[int]] = [[] for _ in range(ranks)]
    for row, length in zip(longest_first.tolist(), lengths[longest_first].tolist(), strict=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + length, rank))
        hands[rank].append(row)
    return [examples.take(np.array(hand, np.int64)) for hand in hands]


def micro_batches(examples: Examples, tokens: int) -> Iterator[Examples]:
    """Runs of consecutive examples, each of at most `tokens` or else a single example."""
    while len(examples):
        count = max(1, int(np.searchsorted(np.cumsum(examples["length"]), tokens, side="right")))
        yield examples.slice(0, count)
        examples = examples.slice(count)


def checksum(examples: Examples) -> int:
    """32 bits that add up, modulo 2**32, over any division of a step among ranks."""
    hashes = np.zeros(len(examples), np.uint64)
    for column in examples.columns:
        if pa.types.is_list(column.type):
            ragged = Ragged.from_arrow(column)
            running = np.cumsum(np.insert(mix(ragged.values, ragged.positions), 0, 0))
            hashes = mix(hashes, np.diff(running[ragged.offsets]))
        elif pa.types.is_integer(column.type):
            hashes = mix(hashes, column.to_numpy())
    return int(hashes.sum()) % 2**32
