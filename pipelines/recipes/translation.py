"""Translation: a record is a source and its target, and so is an example."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field

from pipelines.dataset import Dataset
from pipelines.draws import Draws
from pipelines.errors import InputError
from pipelines.ragged import Ragged
from pipelines.recipes import Examples, Recipe, TaskOptions
from pipelines.sources.columns import SOURCE, TARGET, Fields
from pipelines.sources.records import Records
from pipelines.sources.source import Source
from pipelines.subwords import SubwordMarks, find_marks
from pipelines.tally import Tally
from pipelines.tokenization import Tokenizer


class TranslationOptions(TaskOptions):
    beam: int = Field(4, ge=1, le=256)
    """Hypotheses in the search. 1 is greedy."""
    length_penalty: float = Field(1.0, ge=0, le=10)
    """Higher favours longer translations."""
    label_smoothing: float = Field(0.1, ge=0, lt=1)
    """In training only."""
    prefix: str = Field("", max_length=10_000)
    """Text before each source."""
    bleu_tokenize: Literal["13a", "none", "intl", "zh", "char"] = "13a"
    """sacrebleu's tokenizer."""
    subword_marks: Literal["auto", SubwordMarks] = "auto"
    """The tool that cut the targets into [subwords](translation.md#text-in-subwords), which are
    joined in scores and translations. `auto` goes by the marks in `data.train`."""

    answers: ClassVar = (TARGET,)
    sides: ClassVar = {"source": SOURCE, "target": TARGET}
    evaluation_cost: ClassVar = 4  # with the beam search

    def fields(self, source: Source) -> Fields:
        if isinstance(source.text, tuple):
            raise InputError(
                f"{source.path}: name its columns with source: COLUMN, target: COLUMN, not text."
            )
        return {SOURCE: source.source or source.text, TARGET: source.target}

    def completed(self, train: Dataset) -> Self:
        if self.subword_marks != "auto":
            return self
        sample = replace(train, share=None).glance()
        marks = find_marks([text for records in sample for text in records[TARGET]])
        return self.model_copy(update={"subword_marks": marks})


@dataclass(frozen=True)
class TranslationRecipe(Recipe):
    """`max_length` bounds each side, with its special tokens."""

    source: Tokenizer
    target: Tokenizer
    prefix: str  # before each source's text
    start: tuple[int, ...]  # before each target's ids; the decoder is given the first
    max_length: int
    overflow: str  # skip or keep_start
    evaluates: bool = False  # Then no pair is dropped, and each keeps its text.

    @property
    def encoding(self) -> dict[str, Any]:
        return {
            "recipe": "translation",
            "tokenizers": [self.source.digest, self.target.digest],
            "prefix": self.prefix,
            "frame": [self.start, self.target.end],
            "max_length": self.max_length,
            "overflow": self.overflow,
            "evaluates": self.evaluates,
        }

    @property
    def room(self) -> int:
        """How many tokens of a source's text fit, the prefix included."""
        return self.source.room(self.max_length)

    def encode(self, records: Records) -> tuple[Examples, Tally]:
        sources, targets = ([text.strip() for text in records[side]] for side in (SOURCE, TARGET))
        source_ids, source_text, is_long = self.encode_sources(sources)
        target_text = self.target.encode(targets)
        # Cutting a framed target takes its end token, which would teach the model to stop short.
        framed = target_text.framed(self.start, [self.target.end])
        target_ids = framed.head(self.max_length)
        is_long |= framed.lengths > self.max_length

        lengths = (source_ids.lengths + target_ids.lengths - 1).astype(np.int32)
        columns = {
            "length": lengths,
            "source": source_ids.to_arrow(),
            "target": target_ids.to_arrow(),
        }
        is_whole = (source_text.lengths > 0) & (target_text.lengths > 0)
        if self.evaluates:
            columns |= {"source_text": pa.array(sources, "string")}
            columns |= {"reference": pa.array(targets, "string")}
            kept = np.ones_like(is_whole)
        else:
            kept = is_whole & ~is_long if self.overflow == "skip" else is_whole

        counts = {
            "records": len(kept),
            "skipped": (~kept).sum(),
            "truncated": (kept & is_long).sum(),
        }
        counts["too_long"] = (is_whole & ~kept).sum()
        words = target_text.take(kept).values
        counts |= {"target_tokens": len(words), "target_unknown": self.target.count_unknown(words)}
        tally = Tally.of(lengths[kept], source_text.take(kept).values, self.source, **counts)
        return pa.record_batch(columns).filter(kept), tally

    def encode_sources(self, texts: list[str]) -> tuple[Ragged, Ragged, np.ndarray]:
        """What the encoder is given, the ids of the whole texts, and which of them were cut."""
        ids = self.source.encode([text and self.prefix + text for text in texts])
        framed = ids.head(self.room).framed(self.source.opening, self.source.closing)
        return framed, ids, ids.lengths > self.room

    def collate(self, examples: Examples, draws: Draws) -> Examples:
        target = Ragged.from_arrow(examples["target"])
        starts, lengths = target.offsets[:-1], target.lengths - 1
        return pa.record_batch(
            {
                "length": examples["length"],
                "input_ids": examples["source"],
                "decoder_input_ids": target.spans(starts, lengths).to_arrow(),
                "labels": target.spans(starts + 1, lengths).to_arrow(),
                **{name: examples[name] for name in ("source_text", "reference") if self.evaluates},
            }
        )
