"""Tasks: what a model learns from examples. `task.type` names a module here, which sets `TASK`."""

from __future__ import annotations

import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pipelines.errors import InputError

if TYPE_CHECKING:
    import torch
    from rich.text import Text

    from orchestrator.spec import Job
    from orchestrator.tokenizer import StockTokenizer
    from pipelines.cache import Corpus
    from pipelines.overflow import Overflow
    from pipelines.recipes import Examples, Recipe, TaskOptions
    from pipelines.sources.records import Records

Statistics = Mapping[str, Any]
"""Numbers, arrays or lists, which `+` combines over micro-batches and ranks."""


@dataclass(frozen=True)
class Loss:
    total: torch.Tensor  # a sum, never a mean: only the loop knows the count of the whole step
    count: int
    padding: int = 0  # tokens computed beyond the examples' own


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]]) -> Self:
        columns = list(dict.fromkeys(column for row in rows for column in row))
        return cls(columns, [[row.get(column) for column in columns] for row in rows])


class Task(ABC):
    """Made in the driver, where it refuses a bad spec, and pickled to the workers."""

    Options: ClassVar[type[TaskOptions]]
    # The first is the default.
    overflows: ClassVar[tuple[Overflow, ...]] = ("split", "keep_start", "keep_end", "cyclic")
    metric_signs: ClassVar[Mapping[str, int]]  # for each metric, 1 if more is better, or -1
    headline: ClassVar[str] = "loss"  # the metric by which a sweep's runs are ranked
    # For MLflow's signature: a prediction, with a type in place of each value.
    prediction: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, job: Job, tokenizer: StockTokenizer) -> None:
        self.job, self.tokenizer = job, tokenizer
        self.overflow = job.data.overflow or self.overflows[0]
        if self.overflow not in self.overflows:
            raise InputError(
                f"data.overflow: {job.task.type} has no {self.overflow}. "
                f"Choose from {', '.join(self.overflows)}."
            )
        self.evaluation_overflow = "keep_start" if self.overflow == "cyclic" else self.overflow

    def resolved(self, job: Job) -> Self:
        """This task, holding `job`: its own, with the defaults written out."""
        task = copy(self)
        task.job = job
        return task

    @property
    @abstractmethod
    def default_lr(self) -> float: ...

    @property
    def notes(self) -> list[str]:
        """What the user should know of the task before it runs."""
        return []

    @property
    def signatures(self) -> dict[str, str]:
        """For each metric that can be computed in several ways, which this is."""
        return {}

    @abstractmethod
    def recipe(self, *, training: bool) -> Recipe: ...

    @abstractmethod
    def build(self, device: torch.device) -> tuple[torch.nn.Module, list[str]]:
        """The model with its first weights, and what the user should be told about it."""

    def load(self, device: torch.device) -> torch.nn.Module:
        """The model that this task exported, when `job.model.pretrained` is that folder."""
        return self.build(device)[0]

    @abstractmethod
    def loss(self, model: Any, examples: Examples) -> Loss:
        """`examples` is a micro-batch: never empty, and longest first."""

    @abstractmethod
    def statistics(self, model: Any, examples: Examples) -> Statistics: ...

    @abstractmethod
    def metrics(self, statistics: Statistics) -> dict[str, float]:
        """From the statistics of a whole validation set."""

    def details(self, statistics: Statistics) -> Any:
        """What `artifacts` needs of those statistics, as plain data."""
        return None

    def artifacts(self, details: Any) -> dict[str, Any]:
        """For MLflow, by file name: matplotlib figures, tables, or plain data."""
        return {}

    def samples(self, model: Any, examples: Examples) -> list[dict[str, Any]]:
        """What the model makes of a few validation examples, as rows for people to read."""
        return []

    def baselines(self, train: Corpus, valid: Iterable[Examples]) -> dict[str, float]:
        """By name, the validation losses that take no model to reach."""
        return {}

    @abstractmethod
    def predict(self, model: Any, records: Records) -> Iterator[dict[str, Any]]:
        """One result for each record, an empty record included."""

    @abstractmethod
    def show(self, example: dict[str, Any]) -> str | Text:
        """A collated example, for people to read. `terminal.marked` gives it colours."""

    @abstractmethod
    def export(self, model: Any, folder: Path) -> None:
        """Writes a folder that stock transformers loads."""

    def export_outline(self, folder: Path) -> None:
        """Enough of an export for a later stage to be checked against, before there is a model."""
        import torch

        if blueprint := getattr(self, "blueprint", None):
            self.export(_Hollow(blueprint.meta_model()), folder)
        else:
            self.export(self.build(torch.device("cpu"))[0], folder)


class _Hollow:
    """In place of a driver and of its stock model, of which it saves only the config."""

    soft = None

    def __init__(self, meta_model: Any) -> None:
        meta_model.config.architectures = [type(meta_model).__name__]
        self.stock = self
        self.config = meta_model.config
        self.save_pretrained = meta_model.config.save_pretrained


def loss_and_perplexity(statistics: Statistics) -> dict[str, float]:
    """From a summed "loss" and its number of "targets"."""
    if not statistics["targets"]:
        raise InputError("The validation data has no token to predict. Use more.")
    loss = statistics["loss"] / statistics["targets"]
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}  # Beyond that a float overflows.


def task_types() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def find_task(kind: str, file: str | None = None) -> type[Task]:
    from orchestrator.user_task import load_task

    return load_task(kind, file) if ":" in kind else import_module(f"{__name__}.{kind}").TASK
