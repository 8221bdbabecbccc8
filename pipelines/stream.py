"""A stream of examples: some of a corpus over and over, shuffled anew in each epoch.

An epoch is shuffled in two levels, so that only one *window* of it need be in memory: segments are
dealt to windows, and the examples of a window are shuffled together.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from math import ceil
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from pipelines.cache import Corpus
from pipelines.draws import mix
from pipelines.ragged import Ragged
from pipelines.recipes import Examples
from pipelines.segments import Edges

WINDOW_TOKENS = 1 << 26

Unit = Literal["tokens", "examples"]


class Taken(NamedTuple):
    """Each array has an entry for each example."""

    examples: Examples
    keys: np.ndarray  # of its draws
    sources: np.ndarray  # the number of its source
    steps: np.ndarray  # which of the steps that were asked for it is in, from 0

    @classmethod
    def joined(cls, parts: Sequence["Taken"]) -> "Taken":
        examples, *arrays = zip(*parts, strict=True)
        return cls(pa.concat_batches(examples), *map(np.concatenate, arrays))


@dataclass(frozen=True)
class Stream:
    corpus: Corpus
    turns: tuple[range, ...]  # the sources of an epoch, of the next, and so on round
    unit: Unit
    seed: int | None  # None is evaluation: one pass in file order, with fixed draws
    number: int = 0  # which sets its draws apart from those of the other streams
    window_tokens: int = WINDOW_TOKENS

    @cached_property
    def ends(self) -> list[int]:
        """Where each turn ends, in the first round."""
        return list(accumulate(self._size(turn, self.unit) for turn in self.turns))

    @cached_property
    def tokens_per_unit(self) -> float:
        return sum(self._size(turn, "tokens") for turn in self.turns) / self.ends[-1]

    def size_of(self, epochs: float) -> float:
        rounds, rest = divmod(epochs, len(self.turns))
        return rounds * self.ends[-1] + np.interp(rest, range(len(self.ends) + 1), [0, *self.ends])

    def take(self, edges: Sequence[int], held: dict[int, "Window"]) -> Iterator[Taken]:
        """The examples that start between each edge and the next. `held` keeps the last window."""
        last = edges[-1] if self.seed is not None else min(edges[-1], self.ends[-1])
        position = edges[0]
        while position < last:
            window = held.get(self.number)
            if not (window and position in window.span):
                window = held[self.number] = self._window_at(position, held)
            first, stop = window.span.start, window.span.stop
            rows = np.searchsorted(window.starts, [min(max(e, first), stop) - first for e in edges])
            chosen = window.shuffled[rows[0] : rows[-1]]
            steps = np.repeat(np.arange(len(edges) - 1), np.diff(rows))
            yield Taken(
                window.examples.take(chosen), window.keys[chosen], window.sources[chosen], steps
            )
            position, window = stop, None

    def _size(self, turn: range, unit: Unit) -> int:
        return int(self.corpus.sizes(unit)[self.corpus.blocks_of(turn)].sum())

    def _window_at(self, position: int, held: dict[int, "Window"]) -> "Window":
        rounds, within = divmod(position, self.ends[-1])
        turn = bisect_right(self.ends, within)
        epoch, within = rounds * len(self.turns) + turn, within - [0, *self.ends][turn]
        windows, edges = _layout(self, epoch)
        index = bisect_right(edges, within) - 1
        segments, start = windows[index], position - within + edges[index]
        bounds = _segments(self.corpus, self.turns[turn]).examples
        starts, stops = bounds[segments], bounds[segments + 1]
        firsts = self.corpus.first_examples
        runs = np.stack([starts, stops]) + (first := firsts[self.turns[turn].start])

        # A small corpus is one window, whose examples serve every epoch.
        earlier = held.pop(self.number, None)
        examples = earlier.examples if earlier and np.array_equal(earlier.runs, runs) else None
        del earlier
        examples = self.corpus.read_runs(*runs) if examples is None else examples

        each = Ragged.from_lengths(np.empty(0), stops - starts)
        numbers = starts[each.rows] + each.positions
        sources = np.searchsorted(firsts, first + starts, side="right").astype(np.int32) - 1
        if self.seed is None:
            keys, shuffled = mix("evaluation", self.number, numbers), np.arange(len(numbers))
        else:
            keys = mix(self.seed, self.number, epoch, numbers)
            shuffled = np.argsort(mix(keys, "order"))
        lengths = examples["length"].to_numpy()
        sizes = lengths[shuffled] if self.unit == "tokens" else np.ones_like(shuffled)
        return Window(
            range(start, start + edges[index + 1] - edges[index]),
            runs,
            examples,
            keys,
            sources[each.rows],
            shuffled,
            np.cumsum(sizes, dtype=np.int64) - sizes,
        )


@dataclass(frozen=True)
class Window:
    span: range  # of the stream
    runs: np.ndarray  # [2, segments]: where each starts and stops among the corpus's examples
    examples: Examples  # in file order, as are the next two
    keys: np.ndarray
    sources: np.ndarray
    shuffled: np.ndarray  # rows, in stream order
    starts: np.ndarray  # where each of those starts in the window


@lru_cache(maxsize=4)
def _segments(corpus: Corpus, sources: range) -> Edges:
    return corpus.segments(sources)


@lru_cache(maxsize=4)
def _layout(stream: Stream, epoch: int) -> tuple[list[np.ndarray], list[int]]:
    """Each window's segments, and where the windows begin and end in the epoch."""
    own = _segments(stream.corpus, stream.turns[epoch % len(stream.turns)])
    tokens = np.diff(own.tokens)
    count = min(ceil(tokens.sum() / stream.window_tokens), len(tokens))
    if stream.seed is None:
        windows = np.array_split(np.arange(len(tokens)), count)
    else:
        # A stratum is `count` neighbouring segments, and gives one to each window. So every window
        # draws on the whole length of the corpus, however that is sorted.
        grid = np.arange(ceil(len(tokens) / count) * count).reshape(-1, count)  # [strata, windows]
        lots = mix(stream.seed, stream.number, epoch, "segments", grid)
        dealt = np.take_along_axis(grid, np.argsort(lots, axis=1), axis=1)
        windows = [segments[segments < len(tokens)] for segments in dealt.T]
    sizes = np.diff(getattr(own, stream.unit))
    return windows, [0, *accumulate(int(sizes[segments].sum()) for segments in windows)]
