"""The `train` section of a spec, and the timetable that follows from it."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pipelines.section import Section, bad_key

_DECAY_SHARE = 0.3

Beta = Annotated[float, Field(ge=0, lt=1)]


class Training(Section):
    steps: int | None = Field(None, ge=0, le=10**12)
    epochs: float | None = Field(None, ge=0, le=10**6)
    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: float | None = Field(None, gt=0)
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    weight_decay: float = Field(0.01, ge=0)
    clip: float = Field(1.0, ge=0)
    schedule: Literal["wsd", "linear", "cosine", "constant"] = "wsd"
    warmup_steps: int | None = Field(None, ge=0)
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    activation_checkpointing: bool = False
    compile: bool | None = None
    checkpoint_every: int = Field(500, ge=1)
    keep_checkpoints: int = Field(3, ge=1)
    evaluate_every: int = Field(500, ge=1)
    keep_best: str | None = Field(None, min_length=1)
    patience: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise bad_key("epochs", "give either this key or train.steps.")
        return self


@dataclass(frozen=True)
class Schedule:
    """What happens at each step. Made from options whose defaults have been filled in."""

    options: Training
    steps: int
    peak_lr: float
    warmup_steps: int

    @classmethod
    def of(cls, options: Training) -> Self:
        assert options.steps is not None and options.lr and options.warmup_steps is not None
        return cls(options, options.steps, options.lr, options.warmup_steps)

    def lr(self, step: int) -> float:
        """Never zero, so that no step is wasted."""
        left = self.steps - step + 1
        after_warmup = min(1, left / max(1, self.steps - self.warmup_steps))
        decay = {
            "constant": 1,
            "wsd": left / max(1, round(_DECAY_SHARE * self.steps)),
            "linear": after_warmup,
            "cosine": math.sin(after_warmup * math.pi / 2) ** 2,
        }[self.options.schedule]
        return self.peak_lr * min(1, step / max(1, self.warmup_steps), decay)

    def evaluates_at(self, step: int) -> bool:
        return step % self.options.evaluate_every == 0 or step == self.steps

    def saves_at(self, step: int) -> bool:
        return step % self.options.checkpoint_every == 0 or step == self.steps


def default_warmup(steps: int, *, fresh: bool) -> int:
    """Fresh weights take a high rate. Reached in much under 100 steps, it makes the loss spike."""
    return max(min(steps // 10, 2000), min(steps // 2, 100) if fresh else 0)
