"""Classification: one example for each record, from a text or a pair of texts, with its label."""

from dataclasses import astuple, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, field_validator

from pipelines.dataset import Dataset
from pipelines.draws import Draws
from pipelines.frame import Frame
from pipelines.labels import as_labels, find_labels, label_ids
from pipelines.masking import add_noise
from pipelines.overflow import Overflow, draw_windows
from pipelines.ragged import Ragged
from pipelines.recipes import Examples, Recipe, TaskOptions
from pipelines.sources.columns import PAIR, TEXT, Fields
from pipelines.sources.records import LABEL, Records
from pipelines.sources.source import Source
from pipelines.tally import Tally
from pipelines.tokenization import Tokenizer


class ClassificationOptions(TaskOptions):
    labels: tuple[str, ...] | None = None
    """The labels, in order. By default those in `data.train`."""
    noise: float = Field(0.0, ge=0, lt=1)
    """The chance that a training token is corrupted."""

    @field_validator("labels", mode="before", json_schema_input_type=list[str | float | bool])
    @classmethod
    def _as_text(cls, given: Any) -> tuple[str, ...]:
        if not isinstance(given, list | tuple):
            raise ValueError("give a list, as in [negative, positive].")
        return as_labels(given)

    def fields(self, source: Source) -> Fields:
        if isinstance(source.text, tuple):
            return {TEXT: source.text[0], PAIR: source.text[1], LABEL: source.label}
        return {TEXT: source.text, LABEL: source.label}

    def completed(self, train: Dataset) -> Self:
        if self.labels:
            return self
        # A rare label may fall wholly into a share that is held out, which is no mistake.
        return self.model_copy(update={"labels": find_labels(replace(train, share=None))})


@dataclass(frozen=True)
class ClassificationRecipe(Recipe):
    tokenizer: Tokenizer
    frame: Frame
    labels: tuple[str, ...]
    max_length: int
    overflow: Overflow
    noise: float

    labels_key: ClassVar[str] = "task.labels"

    @property
    def encoding(self) -> dict[str, Any]:
        return {
            "recipe": "classification",
            "tokenizer": self.tokenizer.digest,
            "frame": astuple(self.frame),
            "labels": self.labels,
            "max_length": self.max_length,
            "overflow": self.overflow,
        }

    def encode(self, records: Records) -> tuple[Examples, Tally]:
        examples, has_text, tally = self.encode_texts(records)
        ids = label_ids(records.filter(has_text), self.labels, self.labels_key)
        labels = Ragged.from_lengths(ids, np.ones_like(ids))
        return examples.append_column("labels", labels.to_arrow()), tally

    def encode_texts(self, records: Records) -> tuple[Examples, np.ndarray, Tally]:
        """Examples without labels, which of the records gave one, and the tally."""
        fields = [self.tokenizer.encode(texts) for texts in self._texts(records)]
        has_text = np.any([field.lengths for field in fields], axis=0)
        examples, cut = self._fill(records, fields)
        examples = examples.filter(pa.array(has_text))
        tally = Tally.of(
            examples["length"].to_numpy(),
            np.concatenate([field.values for field in fields]),
            self.tokenizer,
            records=len(records),
            skipped=len(records) - len(examples),
            truncated=cut.sum(),
        )
        return examples, has_text, tally

    def collate(self, examples: Examples, draws: Draws) -> Examples:
        examples = draw_windows(examples, draws, ["input_ids", "token_type_ids"])
        if not self.noise:
            return examples
        ids = add_noise(Ragged.from_arrow(examples["input_ids"]), self.tokenizer, self.noise, draws)
        return examples.set_column(
            examples.column_names.index("input_ids"), "input_ids", ids.to_arrow()
        )

    def _texts(self, records: Records) -> list[list[str]]:
        """For each slot of the frame."""
        fields = (TEXT, PAIR)[: len(self.frame.slots)]
        return [["" if text.isspace() else text for text in records[field]] for field in fields]

    def _fill(self, records: Records, fields: list[Ragged]) -> tuple[Examples, np.ndarray]:
        return self.frame.fill(fields, self.max_length, self.overflow)
