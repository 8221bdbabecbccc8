"""Recipes: how a task turns records into examples. One module for each task."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias

import pyarrow as pa

from pipelines.dataset import Dataset
from pipelines.draws import Draws
from pipelines.errors import InputError
from pipelines.section import Section
from pipelines.sources.columns import TEXT, Fields
from pipelines.sources.records import LABEL, Records
from pipelines.sources.source import Source
from pipelines.storage import content_digest
from pipelines.tally import Tally

Examples: TypeAlias = pa.RecordBatch
"""A row for each example, with whatever columns the recipe needs, and `length`.

`length` is the number of tokens that the model will see, on all its sides. It is all that the
order, the feed and the loop know of an example.
"""


class TaskOptions(Section):
    """The `task` section of a spec. Each recipe adds its own keys."""

    type: str
    file: str | None = None  # of a user's own task

    answers: ClassVar[tuple[str, ...]] = (LABEL,)  # the fields that `predict` does not read
    sides: ClassVar[Mapping[str, str]] = {}  # the fields that may have a tokenizer of their own

    def fields(self, source: Source) -> Fields:
        """What the task reads from each record of the source."""
        if isinstance(source.text, tuple):
            raise InputError(f"{source.path}: {self.type} reads one text, not a pair. Name one.")
        return {TEXT: source.text}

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
        return self.encoding | ({"code": code} if code else {})

    @abstractmethod
    def encode(self, records: Records) -> tuple[Examples, Tally]:
        """The costly part, done once and cached. A record may give any number of examples."""

    @abstractmethod
    def collate(self, examples: Examples, draws: Draws) -> Examples:
        """The random part, done at every step. It keeps the rows and their `length`."""
