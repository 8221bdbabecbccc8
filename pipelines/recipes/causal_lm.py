"""Causal language modelling: a record is a document, which ends with the end-of-text token."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from pipelines.draws import Draws
from pipelines.masking import NO_TARGET
from pipelines.overflow import Overflow, fit
from pipelines.ragged import Ragged
from pipelines.recipes import Examples, Recipe, TaskOptions
from pipelines.sources.columns import TEXT
from pipelines.sources.records import Records
from pipelines.tally import Tally
from pipelines.tokenization import Tokenizer


class CausalLMOptions(TaskOptions):
    max_new_tokens: int = Field(64, ge=1, le=1 << 20)
    """The longest completion."""


@dataclass(frozen=True)
class CausalLMRecipe(Recipe):
    tokenizer: Tokenizer
    max_length: int
    overflow: Overflow

    @property
    def encoding(self) -> dict[str, Any]:
        return {
            "recipe": "causal_lm",
            "tokenizer": self.tokenizer.digest,
            "end": self.tokenizer.end,
            "max_length": self.max_length,
            "overflow": self.overflow,
        }

    def encode(self, records: Records) -> tuple[Examples, Tally]:
        text = self.tokenizer.encode([text for text in records[TEXT] if text.strip()])
        # Framed before it is cut, so that a piece opens or ends only where its document does.
        documents = text.take(text.lengths > 0).framed(self.tokenizer.opening, [self.tokenizer.end])
        ids = documents.spans(*fit(documents, self.max_length, self.overflow))
        too_long = (documents.lengths > self.max_length).sum()
        counts = {
            "records": len(records),
            "skipped": len(records) - len(documents),
            "split" if self.overflow == "split" else "truncated": too_long,
        }
        examples = {"length": ids.lengths.astype(np.int32), "input_ids": ids.to_arrow()}
        return pa.record_batch(examples), Tally.of(
            ids.lengths, text.values, self.tokenizer, **counts
        )

    def collate(self, examples: Examples, draws: Draws) -> Examples:
        """As in transformers, a label lies at its own token, and is predicted from those before."""
        ids = Ragged.from_arrow(examples["input_ids"])
        labels = ids.with_values(np.where(ids.positions > 0, ids.values, NO_TARGET))
        return examples.append_column("labels", labels.to_arrow())
