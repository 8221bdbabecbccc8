"""Recipes: how a task turns records into examples. One module for each task."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, SupportsIndex, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from pipelines.dataset import Dataset
from pipelines.draws import Draws, mix
from pipelines.errors import InputError
from pipelines.own_code import OwnCode, code_for, imports_of
from pipelines.section import Section
from pipelines.sources.columns import TEXT, Fields
from pipelines.sources.records import LABEL, Records
from pipelines.sources.source import Source
from pipelines.storage import content_digest
from pipelines.tally import Tally

_TRIAL_EXAMPLES = 16

Collate = TypeVar("Collate")

Examples: TypeAlias = pa.RecordBatch
"""A row for each example, with whatever columns the recipe needs, and `length`.

`length` is the number of tokens that the model will see, on all its sides. It is all that the
order, the feed and the loop know of an example.
"""


def by_example(collate: Collate) -> Collate:
    """Marks a `collate` in which no example affects another. It may get several steps at once."""
    vars(collate)["by_example"] = True
    return collate


class TaskOptions(Section):
    """The `task` section of a spec. Each recipe adds its own keys."""

    type: str
    """`masked_lm`, [`classification`](classification.md), [`prompt`](prompts.md),
    [`translation`](translation.md), [`causal_lm`](causal-lm.md) or
    [`module:Class`](own-tasks.md)."""
    file: str | None = None
    """The file that holds a `module:Class`. By default `module.py` beside the job."""

    answers: ClassVar[tuple[str, ...]] = (LABEL,)  # the fields that `predict` does not read
    sides: ClassVar[Mapping[str, str]] = {}  # the fields that may have a tokenizer of their own
    evaluation_cost: ClassVar[float] = 1 / 3  # of an example, where training on it costs 1

    def fields(self, source: Source) -> Fields:
        """What the task reads from each record of the source."""
        if isinstance(source.text, tuple):
            raise InputError(f"{source.path}: {self.type} reads one text, not a pair. Name one.")
        return {TEXT: source.text}

    def questions(self, source: Source) -> Fields:
        """The fields that `predict` reads."""
        fields = self.fields(source).items()
        return {name: column for name, column in fields if name not in self.answers}

    def completed(self, train: Dataset) -> Self:
        """With the defaults that come from the training data filled in."""
        return self


class Recipe(ABC):
    """Travels to the data tasks, so it must pickle and must not import torch."""

    @property
    @abstractmethod
    def encoding(self) -> dict[str, Any]:
        """All that the result of `encode` depends on, as plain data. It is in the cache key."""

    @property
    def key(self) -> dict[str, Any]:
        """The encoding; and for a user's recipe its code, so that no edit meets old shards."""
        theirs = (
            kind for kind in type(self).__mro__[:-2] if not kind.__module__.startswith(__name__)
        )
        code = [content_digest(Path(inspect.getfile(kind))) for kind in theirs]
        parts = {"code": code, "imports": imports_of(type(self)).digest}
        return self.encoding | {name: part for name, part in parts.items() if part}

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Send the user's own modules ahead, since unpickling the recipe may import them."""
        reduced: Any = super().__reduce_ex__(protocol)
        code = code_for(type(self))
        if not code.modules:
            return reduced
        make, arguments, *state = reduced
        return _after, (code, make, arguments), *state

    @abstractmethod
    def encode(self, records: Records) -> tuple[Examples, Tally]:
        """The costly part, done once and cached. A record may give any number of examples."""

    @abstractmethod
    def collate(self, examples: Examples, draws: Draws) -> Examples:
        """The random part, done at every step. It keeps the rows and their `length`."""

    def trial(self, records: Records) -> Tally:
        """Encodes, collates a few examples, and names any promise above that was broken."""
        name = type(self).__name__
        match self.encode(records):
            case pa.RecordBatch() as examples, Tally() as tally if (
                "length" in examples.schema.names
            ):
                few = examples.slice(0, _TRIAL_EXAMPLES)
            case _:
                raise InputError(
                    f"{name}.encode must return a RecordBatch with a column `length`, and a Tally."
                )
        if len(few):
            batch = self.collate(few, Draws(mix("trial", np.arange(len(few)))))
            has_length = isinstance(batch, pa.RecordBatch) and "length" in batch.schema.names
            if not has_length or batch["length"].to_pylist() != few["length"].to_pylist():
                raise InputError(
                    f"{name}.collate must return a RecordBatch with the same `length`."
                )
        return tally


def _after(_: OwnCode, make: Callable[..., Recipe], arguments: tuple[Any, ...]) -> Recipe:
    return make(*arguments)
