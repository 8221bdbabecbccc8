"""Masked language modelling: cache framed pieces of text, and mask them afresh at each step."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from pipelines.draws import Draws
from pipelines.masking import Masking
from pipelines.overflow import Overflow, draw_windows, fit, window_columns
from pipelines.ragged import Ragged
from pipelines.recipes import Examples, Recipe, TaskOptions, by_example
from pipelines.section import bad_key
from pipelines.sources.records import Records
from pipelines.tally import Tally
from pipelines.tokenization import Tokenizer


class MaskedLMOptions(TaskOptions):
    mask_prob: float = Field(0.15, gt=0, le=1)
    """The share of tokens that are targets."""
    leave_unmasked_prob: float = Field(0.1, ge=0, le=1)
    """The share of targets left as they are."""
    random_token_prob: float = Field(0.1, ge=0, le=1)
    """The share of targets replaced by a random token."""
    whole_word: bool = False
    """Choose and hide whole words."""

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.leave_unmasked_prob + self.random_token_prob > 1:
            raise bad_key("random_token_prob", "with leave_unmasked_prob it is over 1. Lower one.")
        return self


@dataclass(frozen=True)
class MaskedLMRecipe(Recipe):
    options: MaskedLMOptions
    tokenizer: Tokenizer
    max_length: int
    overflow: Overflow = "split"

    @property
    def encoding(self) -> dict[str, Any]:
        return {
            "recipe": "masked_lm",
            "tokenizer": self.tokenizer.digest,
            "max_length": self.max_length,
            "overflow": self.overflow,
            "word_starts": self.options.whole_word,
        }

    @property
    def room(self) -> int:
        """How many tokens of text fit in an example."""
        return self.tokenizer.room(self.max_length)

    @property
    def masking(self) -> Masking:
        options = self.options
        return Masking(
            self.tokenizer,
            options.mask_prob,
            options.leave_unmasked_prob,
            options.random_token_prob,
        )

    def encode(self, records: Records) -> tuple[Examples, Tally]:
        texts = [text for text in records["text"] if text.strip()]
        if self.options.whole_word:
            ids, word_starts = self.tokenizer.encode_words(texts)
        else:
            ids, word_starts = self.tokenizer.encode(texts), None

        opening, closing = self.tokenizer.opening, self.tokenizer.closing
        spans = fit(ids, self.room, self.overflow)
        kept = ids.spans(*spans)
        framed = kept.framed(opening, closing)
        lengths = framed.lengths.clip(max=self.max_length).astype(np.int32)
        columns = {"length": lengths, "input_ids": framed.to_arrow()}
        if self.overflow == "cyclic":
            whole = np.stack(np.broadcast_arrays(len(opening), kept.lengths, len(closing)), 1)
            shown = np.minimum(whole, [len(opening), self.room, len(closing)])
            columns |= window_columns(whole, shown)
        if word_starts is not None:
            starts = word_starts.spans(*spans).framed([1] * len(opening), [1] * len(closing))
            columns["word_starts"] = starts.to_arrow()

        counts = {
            "records": len(records),
            "skipped": len(records) - np.count_nonzero(ids.lengths),
            "split" if self.overflow == "split" else "truncated": (ids.lengths > self.room).sum(),
        }
        return pa.record_batch(columns), Tally.of(lengths, kept.values, self.tokenizer, **counts)

    def encode_queries(self, records: Records) -> tuple[Examples, list[int]]:
        """Examples of text in which the user wrote the masks, and each record's number of masks."""
        mask = self.tokenizer.roles["mask"]
        ids = self.tokenizer.encode(records["text"], recognize=(mask,))
        pieces = ids.spans(*fit(ids, self.room, "split"))
        framed = pieces.framed(self.tokenizer.opening, self.tokenizer.closing)
        examples = pa.record_batch({"length": framed.lengths, "input_ids": framed.to_arrow()})
        return examples, np.bincount(ids.rows[ids.values == mask], minlength=len(ids)).tolist()

    @by_example
    def collate(self, examples: Examples, draws: Draws) -> Examples:
        whole_word = self.options.whole_word
        examples = draw_windows(examples, draws, ["input_ids", *["word_starts"] * whole_word])
        word_starts = Ragged.from_arrow(examples["word_starts"]).values if whole_word else None
        inputs, labels = self.masking.apply(
            Ragged.from_arrow(examples["input_ids"]), draws, word_starts
        )
        return pa.record_batch(
            {
                "length": examples["length"],
                "input_ids": inputs.to_arrow(),
                "labels": labels.to_arrow(),
            }
        )
