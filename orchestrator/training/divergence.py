"""Telling when a run has diverged: by a value that is not finite, or by a loss that stays high."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from orchestrator.training.reports import Row
from pipelines.errors import JobError

# A block of steps has so many steps and targets that its mean loss is hardly noise.
_BLOCK_STEPS = 10
_BLOCK_TARGETS = 256
_TARGET_NOISE = 8.0  # the most by which one target's loss is thought to be under the mean
_DRIFT = 0.001  # for each block, so that one easy stretch of data does not set the level for good
_STEPS_TO_RECOVER = 500  # from a spike
_STEPS_WORSE_THAN_UNTRAINED = 50


class Diverged(JobError):
    """Training has gone wrong. The driver adds where to go on from."""


def require_finite(step: int, values: dict[str, float]) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise Diverged(f"Step {step}: the {name} is {value}")


def _margin(loss: float) -> float:
    """Return how far above `loss` another one counts as high."""
    return max(1.0, abs(loss) / 2)


@dataclass
class LossTrend:
    """The mean training loss of each block of steps, against the lowest so far."""

    first: float  # the first step's loss
    untrained: float  # that, and as much as its noise may hide
    lowest: float
    level: float  # the lowest of late
    sound_through: int  # the last step at which the loss was near that level
    is_sound: bool = True  # of the last whole block, as is the next
    latest: float = 0.0
    high_steps: int = 0  # in a row
    steps: int = 0  # of the open block, as are the next two
    targets: int = 0
    total: float = 0.0

    @classmethod
    def starting_at(cls, step: int, loss: float, targets: int) -> Self:
        untrained = loss + max(1, _TARGET_NOISE / math.sqrt(targets))
        return cls(loss, untrained, lowest=untrained, level=untrained, sound_through=step)

    def add(self, step: int, loss: float, targets: int) -> None:
        self.steps += 1
        self.targets += targets
        self.total += loss * targets
        if self.steps >= _BLOCK_STEPS and self.targets >= _BLOCK_TARGETS:
            self._close_block()
        if not self.is_rising:
            self.sound_through = step

    def _close_block(self) -> None:
        self.latest = self.total / self.targets
        self.lowest = min(self.lowest, self.latest)
        self.high_steps = self.high_steps + self.steps if self._is_high(self.latest) else 0
        self.level = min(self.level + _DRIFT, self.latest)
        noise = _TARGET_NOISE / math.sqrt(self.targets)
        self.is_sound = self.latest <= self.level + max(noise, _margin(self.level) / 10)
        self.steps = self.targets = 0
        self.total = 0.0

    @property
    def is_rising(self) -> bool:
        return not self.is_sound or self.is_high

    @property
    def is_high(self) -> bool:
        """Whether the last whole block was high, or the open one is so far."""
        is_open_high = bool(self.targets) and self._is_high(self.total / self.targets)
        return bool(self.high_steps) or is_open_high

    def has_diverged(self, *, exports_now: bool) -> bool:
        """A spike gets time to pass, unless the model is about to be exported."""
        is_worse_than_untrained = self.latest > self.untrained + _margin(self.untrained)
        if exports_now and self.high_steps:
            return is_worse_than_untrained or self.high_steps >= _STEPS_WORSE_THAN_UNTRAINED
        if is_worse_than_untrained:
            return self.high_steps >= _STEPS_WORSE_THAN_UNTRAINED
        return self.high_steps >= _STEPS_TO_RECOVER

    def _is_high(self, loss: float) -> bool:
        return loss > self.lowest + _margin(self.lowest)


@dataclass
class DivergenceWatch:
    """Follows the journal. Sources that take turns have losses of their own, so each a trend."""

    first_step: int  # A branch does not count its parent's steps, whose data may differ.
    by_source: bool
    _trends: dict[str, LossTrend] = field(default_factory=dict)
    _source: str = ""
    _step: int = 0

    def add(self, row: Row) -> None:
        result = row.get("train")
        if not result or result["loss"] is None or row["step"] < self.first_step:
            return
        self._step = row["step"]
        if self.by_source:
            self._source = max(result["sources"], key=result["sources"].get)
        point = self._step, result["loss"], result["targets"]
        if self._source not in self._trends:
            self._trends[self._source] = LossTrend.starting_at(*point)
        self._trends[self._source].add(*point)

    @property
    def is_rising(self) -> bool:
        return any(trend.is_rising for trend in self._trends.values())

    @property
    def is_high(self) -> bool:
        return any(trend.is_high for trend in self._trends.values())

    @property
    def sound_through(self) -> int:
        """The last step at which the loss was near its lowest."""
        rising = (trend.sound_through for trend in self._trends.values() if trend.is_rising)
        return min(rising, default=self._step)

    def require_convergence(self, *, exports_now: bool) -> None:
        trend = self._trends.get(self._source)
        if trend and trend.has_diverged(exports_now=exports_now):
            lowest = min(trend.lowest, trend.first)
            raise Diverged(
                f"Step {self._step}: the loss has risen from {lowest:.3g} to {trend.latest:.3g}, "
                f"and has been high for {trend.high_steps:,} steps"
            )

    def state(self) -> dict[str, Any]:
        trends = {source: asdict(trend) for source, trend in self._trends.items()}
        return {"trends": trends, "source": self._source, "step": self._step}

    def load_state(self, state: dict[str, Any]) -> None:
        self._trends = {source: LossTrend(**trend) for source, trend in state["trends"].items()}
        self._source = state["source"]
        self._step = state["step"]
