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
    open_every_piece: bool = True
    """Whether every piece of a long document starts with the tokenizer's opening token, as a
    pretrained model expects. With `false`, only the document's start has it."""


@dataclass(frozen=True)
class CausalLMRecipe(Recipe):
    tokenizer: Tokenizer
    max_length: int
    overflow: Overflow

    @property
    def encoding(self) -> dict[str, Any]:
        encoding = {
            "recipe": "causal_lm",
            "tokenizer": self.tokenizer.digest,
            "end": self.tokenizer.end,
            "max_length": self.max_length,
            "overflow": self.overflow,
        }
        if self.piece_opening and self.overflow != "keep_start":
            encoding["piece_opening"] = self.piece_opening
        return encoding

    @property
    def piece_opening(self) -> tuple[int, ...]:
        """The ids that start every example, wherever it lies in its document."""
        return self.tokenizer.opening if self.tokenizer.opens_every_piece else ()

    def encode(self, records: Records) -> tuple[Examples, Tally]:
        text = self.tokenizer.encode([text for text in records[TEXT] if text.strip()])
        bodies = without_opening(text.take(text.lengths > 0), self.tokenizer)
        piece_opening = self.piece_opening
        # Framed before it is cut, so that a piece ends only where its document does.
        document_opening = () if piece_opening else self.tokenizer.opening
        documents = bodies.framed(document_opening, [self.tokenizer.end])
        room = self.max_length - len(piece_opening)
        ids = documents.spans(*fit(documents, room, self.overflow))
        if piece_opening:
            ids = ids.framed(piece_opening, ())
        too_long = (documents.lengths > room).sum()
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


def without_opening(texts: Ragged, tokenizer: Tokenizer) -> Ragged:
    """Drop the opening ids from each text that spells them itself, as a rendered chat may."""
    opening = tokenizer.opening
    if not opening or not set(opening) <= set(tokenizer.recognized):
        return texts
    heads = texts.head(len(opening)).to_arrow().to_pylist()
    dropped = np.array([len(opening) if tuple(head) == opening else 0 for head in heads], np.int64)
    return texts.spans(texts.offsets[:-1] + dropped, texts.lengths - dropped)
