"""Which examples make up a step: computed from the seed and the step, never iterated.

Step s owns the examples that start in its s-th stretch of a stream, measured in tokens or in
examples. A mixture has a stream for each source, and every step takes its share of each.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from itertools import count
from math import ceil, floor
from typing import Any, Self

import numpy as np

from pipelines.cache import Corpus
from pipelines.stream import WINDOW_TOKENS, Stream, Taken, Unit, Window

_LEAST_WINDOW_SHARE = 1 / 16

Bookmark = dict[str, Any]
"""An order as plain data, from which another can go on without its corpus."""


@dataclass(frozen=True)
class Order:
    size: int  # of a step, in the streams' unit
    streams: tuple[Stream, ...]
    shares: tuple[float, ...] = (1.0,)  # of a step, for each stream
    shifts: tuple[int, ...] = (0,)  # by which a branch finds each stream where its parent left it

    @classmethod
    def of(
        cls,
        corpus: Corpus,
        size: int,
        unit: Unit,
        seed: int | None,
        window_tokens: int = WINDOW_TOKENS,
        *,
        weights: Sequence[float] = (),
        rotate: bool = False,
    ) -> Self:
        """The sources are one corpus, or are mixed by `weights` of tokens, or take turns."""
        each = [range(source, source + 1) for source in range(len(corpus.sources))]
        if not weights:
            turns = tuple(each) if rotate else (range(len(each)),)
            return cls(size, (Stream(corpus, turns, unit, seed, 0, window_tokens),))
        # The windows share the memory that one would have.
        rooms = (max(share, _LEAST_WINDOW_SHARE) * window_tokens for share in _shares(weights))
        streams = tuple(
            Stream(corpus, (turn,), unit, seed, turn.start, ceil(room))
            for turn, room in zip(each, rooms, strict=True)
        )
        shares = _shares(w / s.tokens_per_unit for w, s in zip(weights, streams, strict=True))
        return cls(size, streams, shares, (0,) * len(streams))

    @property
    def corpus(self) -> Corpus:
        return self.streams[0].corpus

    @property
    def step_tokens(self) -> float:
        pairs = zip(self.shares, self.streams, strict=True)
        return self.size * sum(share * stream.tokens_per_unit for share, stream in pairs)

    @property
    def window_tokens(self) -> int:
        return sum(stream.window_tokens for stream in self.streams)

    def steps_in(self, epochs: float) -> int:
        """An epoch of a mixture is as long as all its sources together."""
        return ceil(sum(stream.size_of(epochs) for stream in self.streams) / self.size)

    def select(self, steps: range) -> Taken:
        """The examples of consecutive steps, which count from 1."""
        ends = (self._positions(step) for step in range(steps.start - 1, steps.stop))
        streams = zip(self.streams, zip(*ends, strict=True), strict=True)
        parts = [part for stream, edges in streams for part in stream.take(edges, _held(self))]
        taken = Taken.joined(parts)
        if len(self.streams) == 1:
            return taken
        by_step = np.argsort(taken.steps, kind="stable")
        return Taken(taken.examples.take(by_step), *(array[by_step] for array in taken[1:]))

    def repeats(self, steps: int) -> list[float]:
        """How often each source has been gone through after so many steps."""
        repeats = []
        for stream, position in zip(self.streams, self._positions(steps), strict=True):
            rounds, rest = divmod(position, stream.ends[-1])
            for turn, start, end in zip(stream.turns, [0, *stream.ends], stream.ends, strict=False):
                repeats += [rounds + min(max(rest - start, 0) / (end - start), 1)] * len(turn)
        return repeats

    def bookmark(self) -> Bookmark:
        streams = [
            {
                "known_by": _names(stream),
                "number": stream.number,
                "window_tokens": stream.window_tokens,
                "round": stream.ends[-1],
            }
            for stream in self.streams
        ]
        return {"size": self.size, "shares": self.shares, "shifts": self.shifts, "streams": streams}

    def going_on(self, bookmark: Bookmark, step: int) -> tuple[Self, list[int]]:
        """This order from where that one was after `step`; and the sources that it did not have.

        Where a source is cut into other examples, or measured in another unit, it goes on at the
        same share of its epoch.
        """
        reached = _positions(bookmark["size"] * step, bookmark["shares"], bookmark["shifts"])
        earlier = list(zip(bookmark["streams"], reached, strict=True))
        unused = count(max(stream["number"] for stream, _ in earlier) + 1)
        streams, shifts, new = [], [], []
        from_zero = _positions(self.size * step, self.shares, [0] * len(self.shares))
        for stream, due in zip(self.streams, from_zero, strict=True):
            same = (one for one in earlier if set(one[0]["known_by"]) & set(_names(stream)))
            if found := next(same, None):
                earlier.remove(found)
                old, position = found
                stream = replace(stream, number=old["number"], window_tokens=old["window_tokens"])
                position = position * stream.ends[-1] // old["round"]
            else:
                stream, position = replace(stream, number=next(unused)), 0
                new += [source for turn in stream.turns for source in turn]
            streams.append(stream)
            shifts.append(position - due)
        return replace(self, streams=tuple(streams), shifts=tuple(shifts)), new

    def _positions(self, step: int) -> list[int]:
        return _positions(self.size * step, self.shares, self.shifts)


def _positions(total: int, shares: Sequence[float], shifts: Sequence[int]) -> list[int]:
    """Divides `total` exactly, and so that no part shrinks as it grows."""
    positions = []
    for part, shift in zip(_of_the_rest(tuple(shares)), shifts, strict=True):
        positions.append((own := floor(total * part)) + shift)
        total -= own
    return positions


@lru_cache
def _of_the_rest(shares: tuple[float, ...]) -> list[Fraction]:
    """Each one's part of what those before it have left."""
    exact = list(map(Fraction, shares))
    return [share / sum(exact[index:]) for index, share in enumerate(exact)]


def _shares(weights: Iterable[float]) -> tuple[float, ...]:
    exact = list(map(Fraction, weights))
    return tuple(float(weight / sum(exact)) for weight in exact)


def _names(stream: Stream) -> list[str]:
    return stream.corpus.names_of(stream.turns)


@lru_cache(maxsize=4)
def _held(order: Order) -> dict[int, Window]:
    """Outside the order itself, so that a process keeps it from one task to the next."""
    return {}
