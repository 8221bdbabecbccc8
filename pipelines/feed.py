"""From a step's examples to each rank's share of them.

The feed is made in *stretches* of consecutive steps. For each rank, a stretch is an Arrow table
with a row for each step.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil

import numpy as np
import pyarrow as pa

from pipelines.draws import Draws, mix
from pipelines.order import Order
from pipelines.ragged import Ragged
from pipelines.recipes import Examples, Recipe

_STRETCH_TOKENS, _STRETCH_TOKENS_PER_RANK = 1 << 20, 1 << 17  # whichever is more
_MAX_STRETCH_STEPS, _COLLATED_TOKENS = 128, 1 << 15
_USUAL_TASKS, _MAX_TASKS = 2048, 16384  # Ray keeps each in the driver.


@dataclass(frozen=True)
class Batch:
    """One rank's share of a step, longest example first. It may be empty."""

    step: int
    examples: Examples
    source_tokens: Sequence[int] = ()  # of the whole step, where there are several sources


@dataclass(frozen=True)
class Feed:
    order: Order
    recipe: Recipe
    steps: range
    ranks: int = 1

    @property
    def step_tokens(self) -> float:
        return self.order.step_tokens

    @property
    def stretch_steps(self) -> int:
        tokens = max(_STRETCH_TOKENS, self.ranks * _STRETCH_TOKENS_PER_RANK)
        return max(1, min(int(tokens / self.step_tokens), _MAX_STRETCH_STEPS, len(self.steps)))

    @property
    def stretches(self) -> int:
        return ceil(len(self.steps) / self.stretch_steps)

    @property
    def tasks(self) -> list[range]:
        """The stretches that each task makes: few tasks, but none much longer than a window."""
        in_a_window = ceil(self.order.window_tokens / self.step_tokens / self.stretch_steps)
        each = min(ceil(self.stretches / _USUAL_TASKS), in_a_window)
        every = range(self.stretches)
        return [every[start : start + each] for start in every[::each]]

    def after(self, step: int) -> "Feed":
        """From the next step on, as far as one group of workers is fed: a trillion tokens."""
        most = max(_MAX_TASKS, int(_MAX_TASKS * self.order.window_tokens / self.step_tokens))
        return replace(self, steps=range(step + 1, self.steps.stop)[:most])

    def global_batch(self, step: int) -> Examples:
        return next(self._global_batches(range(step, step + 1)))[0]

    def stretch(self, index: int) -> list[pa.Table]:
        """By rank."""
        steps = self.steps[index * self.stretch_steps : (index + 1) * self.stretch_steps]
        dealt, source_tokens = [], []
        for batch, tokens in self._global_batches(steps):
            dealt.append(deal(batch, self.ranks))
            source_tokens.append(tokens)
        by_rank = enumerate(zip(*dealt, strict=True))
        return [_rows(steps, rank, shares, source_tokens) for rank, shares in by_rank]

    def receive(self, rows: Iterable[pa.Table], rank: int) -> Iterator[Batch]:
        """Unpacks a rank's rows. Ray promises no order, so each must prove to be the one due."""
        due = iter(self.steps)
        for table in rows:
            for step, owner, examples, source_tokens in zip(*table.columns, strict=True):
                if (step.as_py(), owner.as_py()) != (expected := next(due, None), rank):
                    raise RuntimeError(
                        f"Rank {rank} expected step {expected}, but got rank {owner}'s step {step}."
                    )
                share = pa.RecordBatch.from_struct_array(examples.values)
                yield Batch(step.as_py(), share, source_tokens.as_py())
        if (missing := next(due, None)) is not None:
            raise RuntimeError(f"The feed of rank {rank} ended before step {missing}.")

    def local(self, rank: int = 0) -> Iterator[Batch]:
        """A rank's batches, made in this process."""
        return self.receive((self.stretch(index)[rank] for index in range(self.stretches)), rank)

    def _global_batches(self, steps: range) -> Iterator[tuple[Examples, list[int]]]:
        """Each with its tokens by source.

        NumPy's calls cost more than a small step's work, so such steps share them where safe.
        """
        may_share = hasattr(self.recipe.collate, "by_example")
        each = max(1, int(_COLLATED_TOKENS / self.step_tokens) * may_share)
        sources = len(self.order.corpus.sources)
        for start in range(0, len(steps), each):
            taken = self.order.select(some := steps[start : start + each])
            collated = self.recipe.collate(taken.examples, Draws(taken.keys))
            lengths = taken.examples["length"].to_numpy()
            for first, end in pairwise(np.searchsorted(taken.steps, range(len(some) + 1)).tolist()):
                tokens = np.bincount(taken.sources[first:end], lengths[first:end], sources)
                yield collated[first:end], tokens.astype(int).tolist() if sources > 1 else []


def _rows(
    steps: range, rank: int, shares: Sequence[Examples], source_tokens: list[list[int]]
) -> pa.Table:
    offsets = pa.array(np.cumsum([0, *map(len, shares)]), pa.int32())
    examples = pa.ListArray.from_arrays(offsets, pa.concat_batches(shares).to_struct_array())
    columns = {"step": list(steps), "rank": [rank] * len(steps), "examples": examples}
    return pa.table(columns | {"source_tokens": source_tokens})


def deal(examples: Examples, ranks: int) -> list[Examples]:
    """Gives each example, longest first, to the rank that has the fewest tokens so far."""
    lengths = examples["length"].to_numpy()
    longest_first = np.argsort(-lengths, kind="stable")
    if ranks == 1:
        return [examples.take(longest_first)]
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
