"""The `train` section of a spec, and the timetable that follows from it."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from pipelines.section import Section, bad_key

_DECAY_SHARE = 0.3
_MOST_PROFILED_STEPS = 100
_A_WINDOW = f"give the first and the last of up to {_MOST_PROFILED_STEPS} steps, as in [20, 23]."

Beta = Annotated[float, Field(ge=0, lt=1)]
Step = Annotated[int, Field(ge=1)]
# A tag in angle brackets picks one side of a union, and is left out of messages.
SampleSize = Annotated[
    Annotated[int, Field(ge=1, le=1 << 20), Tag("<count>")]
    | Annotated[Literal["all"], Tag("<all>")],
    Discriminator(lambda given: "<all>" if given == "all" else "<count>"),
    BeforeValidator(lambda given: given.lower() if isinstance(given, str) else given),
]


class Training(Section):
    steps: int | None = Field(None, ge=0, le=10**12)
    """Updates. 0 only evaluates and exports."""
    epochs: float | None = Field(None, ge=0, le=10**6)
    """Or passes over the data, rounded up to a whole step. By default 1."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` takes the hidden matrices, and leaves the rest to AdamW."""
    lr: float | None = Field(None, gt=0)
    """The peak learning rate. By default it goes [by width](training.md#learning-rate)."""
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    """AdamW's."""
    weight_decay: float = Field(0.01, ge=0)
    """Not applied to biases and norms."""
    clip: float = Field(1.0, ge=0)
    """The largest norm of the gradient. 0 turns clipping off."""
    aux_loss: bool = True
    """Whether a mixture of experts trains with its balancing loss, weighted as its config says."""
    schedule: Literal["wsd", "linear", "cosine", "constant"] = "wsd"
    """Of the [learning rate](training.md#learning-rate)."""
    warmup_steps: int | None = Field(None, ge=0)
    """By default a tenth of the steps, up to 2,000; with fresh weights at least 100, or half of a
    shorter run."""
    decay_steps: int | None = Field(None, ge=1)
    """The last steps, over which `wsd` falls. By default 30% of all, and no more than a branch
    takes itself."""
    stop_on_divergence: bool = True
    """Whether a training loss that [stays far above its lowest](faults.md#divergence) fails the
    run."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the [hardware has it](training.md#precision)."""
    activation_checkpointing: bool = False
    """[Saves memory](training.md#memory) by running each layer again for its gradient."""
    compile: bool | None = None
    """Whether the layers and the loss go through [`torch.compile`](training.md#on-a-gpu). By
    default they do for an unpadded model on a GPU in bf16, unless the run is very short."""
    checkpoint_every: int = Field(500, ge=1)
    """And at the last step."""
    keep_checkpoints: int = Field(3, ge=1)
    """The newest are kept."""
    keep_steps: tuple[Step, ...] = ()
    """Steps that are saved and never removed, to [branch](studies.md#branches) from."""
    evaluate_every: int = Field(500, ge=1)
    """And at the last step."""
    evaluate_examples: SampleSize | None = None
    """While training runs, evaluate on a [fixed sample](training.md#evaluating-on-a-sample) of this
    many examples, or on `all`. Default: `all`, unless that would take over 6% of the run. The last
    evaluation is always whole."""
    keep_best: str | None = Field(None, min_length=1)
    """A validation metric. The [best model](training.md#keeping-the-best-model) by it is
    exported."""
    patience: int | None = Field(None, ge=1)
    """Stop after this many evaluations in a row that are not the best."""
    profile: tuple[Step, Step] | None = None
    """The first and the last of up to 100 steps to [profile](training.md#profiling), as in
    `[20, 23]`."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise bad_key("epochs", "give either this key or train.steps.")
        if self.decay_steps and self.schedule != "wsd":
            raise bad_key("decay_steps", "only the schedule wsd has them. Remove the key.")
        return self

    @field_validator("profile", mode="before")
    @classmethod
    def _is_a_pair(cls, given: Any) -> Any:
        if given is not None and not (isinstance(given, list | tuple) and len(given) == 2):
            raise ValueError(_A_WINDOW)
        return given

    @model_validator(mode="after")
    def _profiles_a_few_steps(self) -> Self:
        if self.profile and not 0 <= self.profile[1] - self.profile[0] < _MOST_PROFILED_STEPS:
            raise bad_key("profile", _A_WINDOW)
        return self


@dataclass(frozen=True)
class Schedule:
    """What happens at each step. Made from options whose defaults have been filled in."""

    options: Training
    steps: int
    peak_lr: float
    warmup_steps: int
    decay_steps: int

    @classmethod
    def of(cls, options: Training, branched_at: int = 0) -> Self:
        assert options.steps is not None and options.lr and options.warmup_steps is not None
        usual = min(round(_DECAY_SHARE * options.steps), options.steps - branched_at)
        decay = options.decay_steps or max(1, usual)
        return cls(options, options.steps, options.lr, options.warmup_steps, decay)

    def lr(self, step: int) -> float:
        """Never zero, so that no step is wasted."""
        left = self.steps - step + 1
        after_warmup = min(1, left / max(1, self.steps - self.warmup_steps))
        decay = {
            "constant": 1,
            "wsd": left / self.decay_steps,
            "linear": after_warmup,
            "cosine": math.sin(after_warmup * math.pi / 2) ** 2,
        }[self.options.schedule]
        return self.peak_lr * min(1, step / max(1, self.warmup_steps), decay)

    def evaluates_at(self, step: int) -> bool:
        return step % self.options.evaluate_every == 0 or step == self.steps

    def saves_at(self, step: int) -> bool:
        options = self.options
        return step % options.checkpoint_every == 0 or step in (self.steps, *options.keep_steps)


def default_warmup(steps: int, *, fresh: bool) -> int:
    """Fresh weights take a high rate. Reached in much under 100 steps, it makes the loss spike."""
    return max(min(steps // 10, 2000), min(steps // 2, 100) if fresh else 0)
