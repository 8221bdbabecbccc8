"""Which examples make up a step: computed from the seed and the step, never iterated.

The *stream* is the corpus over and over, shuffled anew in each epoch. Step s owns the examples
that start in its s-th stretch, measured in tokens or in examples. An epoch is shuffled in two
levels, so that only one *window* of it need be in memory: blocks are dealt to windows, and the
examples of a window are shuffled together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import Literal

import numpy as np
import pyarrow as pa

from pipelines.cache import Corpus
from pipelines.draws import Draws, mix
from pipelines.ragged import Ragged
from pipelines.recipes import Examples

WINDOW_TOKENS = 1 << 26
_SOURCE = 0  # All of a job's sources are one corpus.


@dataclass(frozen=True)
class Order:
    corpus: Corpus
    size: int  # of a step, in `unit`
    unit: Literal["tokens", "examples"]
    seed: int | None  # None is evaluation: one pass in file order, with fixed draws
    window_tokens: int = WINDOW_TOKENS

    @property
    def epoch_size(self) -> int:
        return int(self.corpus.sizes(self.unit).sum())

    def steps_in(self, epochs: float) -> int:
        return ceil(epochs * self.epoch_size / self.size)

    def select(self, step: int) -> tuple[Examples, Draws]:
        """The examples of a step, counted from 1, and their randomness."""
        return self.select_all(range(step, step + 1))[:2]

    def select_all(self, steps: range) -> tuple[Examples, Draws, list[int]]:
        """Those of consecutive steps, and the row at which each step ends."""
        parts, keys, ends = [], [], np.zeros(len(steps), np.int64)
        first, last = (steps.start - 1) * self.size, steps[-1] * self.size
        due = np.arange(1, len(steps) + 1) * self.size  # how far each step still reaches
        for epoch, index, start, stop in self._stretches(first, last):
            window = _window(self, epoch, index)
            low, *highs = np.searchsorted(window.starts, [start, *(start + due).clip(start, stop)])
            rows = window.shuffled[low : highs[-1]]
            parts.append(window.examples.take(rows))
            keys.append(window.keys[rows])
            ends += np.subtract(highs, low)
            due -= stop - start
        return pa.concat_batches(parts), Draws(np.concatenate(keys)), ends.tolist()

    def _stretches(self, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
        """Cuts a range of the stream into (epoch, window, start, stop), relative to the window."""
        epoch_size = self.epoch_size
        if self.seed is None:
            stop = min(stop, epoch_size)
        while start < stop:
            epoch, within = divmod(start, epoch_size)
            _, edges = _layout(self, epoch)
            index = int(np.searchsorted(edges, within, side="right")) - 1
            length = min(stop - start, int(edges[index + 1]) - within)
            offset = within - int(edges[index])
            yield epoch, index, offset, offset + length
            start += length


@dataclass(frozen=True)
class _Window:
    examples: Examples  # in file order
    keys: np.ndarray  # of each example's draws
    shuffled: np.ndarray  # rows, in stream order
    starts: np.ndarray  # where each of those starts in the window


@lru_cache(maxsize=4)
def _layout(order: Order, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Each window's blocks, and where the windows begin and end in the epoch."""
    tokens = order.corpus.sizes("tokens")
    count = min(ceil(tokens.sum() / order.window_tokens), len(tokens))
    if order.seed is None:
        windows = np.array_split(np.arange(len(tokens)), count)
    else:
        # A stratum is `count` neighbouring blocks, and gives one to each window. So every window
        # draws on the whole length of the corpus, however that is sorted.
        grid = np.arange(ceil(len(tokens) / count) * count).reshape(-1, count)  # [strata, windows]
        lots = mix(order.seed, _SOURCE, epoch, "blocks", grid)
        dealt = np.take_along_axis(grid, np.argsort(lots, axis=1), axis=1)
        windows = [blocks[blocks < len(tokens)] for blocks in dealt.T]
    sizes = order.corpus.sizes(order.unit)
    return windows, np.cumsum([0, *(sizes[blocks].sum() for blocks in windows)])


@lru_cache(maxsize=2)
def _window(order: Order, epoch: int, index: int) -> _Window:
    blocks = _layout(order, epoch)[0][index]
    examples, numbers = _load(order.corpus, tuple(blocks.tolist()))
    if order.seed is None:
        keys, shuffled = mix("evaluation", _SOURCE, numbers), np.arange(len(numbers))
    else:
        keys = mix(order.seed, _SOURCE, epoch, numbers)
        shuffled = np.argsort(mix(keys, "order"))
    sizes = (
        examples["length"].to_numpy()[shuffled]
        if order.unit == "tokens"
        else np.ones_like(shuffled)
    )
    return _Window(examples, keys, shuffled, np.cumsum(sizes, dtype=np.int64) - sizes)


@lru_cache(maxsize=2)
def _load(corpus: Corpus, blocks: tuple[int, ...]) -> tuple[Examples, np.ndarray]:
    """The blocks' examples, and each one's number in the corpus."""
    counts = corpus.sizes("examples")
    firsts = (np.cumsum(counts) - counts)[list(blocks)]
    each = Ragged.from_lengths(np.empty(0), counts[list(blocks)])
    return corpus.read(blocks), firsts[each.rows] + each.positions
