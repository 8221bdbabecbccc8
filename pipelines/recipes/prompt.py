"""Prompts: a record's fields set in a template, whose mask stands for the label.

Soft tokens have the ids that follow the tokenizer's, in the order of the template.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from itertools import count, islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import field_validator, model_validator

from pipelines.frame import Fixed, Frame, Slot
from pipelines.labels import as_labels, in_order
from pipelines.ragged import Ragged
from pipelines.recipes import Examples, TaskOptions
from pipelines.recipes.classification import ClassificationRecipe
from pipelines.section import bad_key
from pipelines.sources.columns import Fields
from pipelines.sources.records import LABEL, Records
from pipelines.sources.source import Source
from pipelines.template import Field, Run, Template
from pipelines.tokenization import Tokenizer

_UNCUT = 1 << 30


class PromptOptions(TaskOptions):
    template: str
    """Such as `"{text} It was {mask}."`."""
    verbalizer: Mapping[str, tuple[str, ...]]
    """A word, or a list of words, for each label."""
    freeze_backbone: bool = False
    """Only the soft tokens learn."""

    @field_validator("template", mode="before")
    @classmethod
    def _parses(cls, given: Any) -> str:
        if not isinstance(given, str):
            raise ValueError('give text in quotes, as in "{text} It was {mask}."')
        Template.parse(given)
        return given

    @field_validator("verbalizer", mode="before", json_schema_input_type=dict[str, str | list[str]])
    @classmethod
    def _words_by_label(cls, given: Any) -> dict[str, list[str]]:
        if not isinstance(given, dict):
            raise ValueError("give a word for each label, as in {0: terrible, 1: great}.")
        words = {}
        for label, listed in zip(as_labels(given), given.values(), strict=True):
            listed = listed if isinstance(listed, list | tuple) else [listed]
            if not listed or not all(isinstance(word, str) and word.strip() for word in listed):
                raise ValueError(
                    f'give the label "{label}" a word or a list of words, as in {{0: terrible}}. '
                    "A word that is a number needs quotes."
                )
            words[label] = list(dict.fromkeys(word.strip() for word in listed))
        return {label: words[label] for label in in_order(words)}

    @model_validator(mode="after")
    def _something_learns(self) -> Self:
        if self.freeze_backbone and not Template.parse(self.template).count("soft"):
            raise bad_key("freeze_backbone", "nothing would learn. Add {soft:N} to the template.")
        return self

    def fields(self, source: Source) -> Fields:
        """A field is its column's name, unless it is the only one and the source names another."""
        names = Template.parse(self.template).fields
        column = source.text if len(names) == 1 and isinstance(source.text, str) else None
        return dict.fromkeys(names, column) | {LABEL: source.label}


@dataclass(frozen=True)
class PromptRecipe(ClassificationRecipe):
    """Where an example fits whole, the text between two markers is encoded as one string. Where it
    must be cut, it is put together from `frame` and its fields, each encoded alone."""

    template: Template

    labels_key = "task.verbalizer"

    @property
    def encoding(self) -> dict[str, Any]:
        return super().encoding | {"recipe": "prompt", "template": astuple(self.template)}

    def _texts(self, records: Records) -> list[list[str]]:
        return [
            [text and " " * before.endswith(" ") + text for text in _stripped(records, field)]
            for run in self.template.runs
            for before, field in zip(run.texts, run.fields, strict=False)
        ]

    def _fill(self, records: Records, fields: list[Ragged]) -> tuple[Examples, np.ndarray]:
        self._refuse_masks(records, fields)
        by_parts, cut = super()._fill(records, fields)
        second_type = max(part.type for part in self.frame.parts)
        markers = _lay_out(self.template, self.tokenizer, second_type, lambda run: [Slot()])
        short = records.filter(~cut)
        runs = [self.tokenizer.encode(_render(run, short)) for run in self.template.runs]
        whole, _ = markers.fill(runs, _UNCUT, self.overflow)
        # A join can cost a token, and so take an example that just fitted over the limit.
        fits = whole["length"].to_numpy() <= self.max_length
        rows = np.arange(len(records))
        rows[np.flatnonzero(~cut)[fits]] = len(records) + np.flatnonzero(fits)
        return pa.concat_batches([by_parts, whole]).take(rows), cut

    def _refuse_masks(self, records: Records, fields: list[Ragged]) -> None:
        """A second mask would leave it open where the answer is."""
        for field in fields:
            if len(found := np.flatnonzero(field.values == self.tokenizer.roles["mask"])):
                raise records.error(
                    field.rows[found[0]],
                    "it holds the mask token, which only the template may. Remove it, or set the "
                    "source's special_tokens to none.",
                )


def prompt_frame(template: Template, tokenizer: Tokenizer, token_types: int) -> Frame:
    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode([text]).values.tolist())

    def encode_after_word(text: str) -> tuple[int, ...]:
        """Some tokenizers put a space before whatever opens their input."""
        word, joined = encode("a"), encode(f"a{text}")
        return joined[len(word) :] if joined[: len(word)] == word else encode(text)

    def parts_of(run: Run) -> Iterator[Fixed | Slot]:
        # The space before a field is encoded with the field's first word.
        first, *rest = *(t.removesuffix(" ") for t in run.texts[:-1]), run.trim(run.texts[-1])
        yield Fixed(encode(first))
        for field, text in zip(run.fields, rest, strict=True):
            yield Slot(limit=field.limit)
            yield Fixed(encode_after_word(text))

    second_type = max(part.type for part in Frame.pair(tokenizer, token_types).parts)
    return _lay_out(template, tokenizer, second_type, parts_of)


def _lay_out(
    template: Template,
    tokenizer: Tokenizer,
    second_type: int,
    parts_of: Callable[[Run], Iterable[Fixed | Slot]],
) -> Frame:
    parts: list[Fixed | Slot] = [Fixed(tokenizer.opening)]
    kind, soft_ids = 0, count(tokenizer.size)
    for run in template.runs:
        parts += [replace(part, type=kind) for part in parts_of(run)]
        if run.marker is None:
            parts.append(Fixed(tokenizer.closing, kind))
        elif run.marker.kind == "soft":
            parts.append(Fixed(tuple(islice(soft_ids, run.marker.count)), kind))
        else:
            parts.append(Fixed((tokenizer.roles[run.marker.kind],), kind))
            kind = second_type - kind if run.marker.kind == "sep" else kind
    return Frame(tuple(parts))


def _render(run: Run, records: Records) -> list[str]:
    texts = [run.texts[0]] * len(records)
    for field, after in zip(run.fields, run.texts[1:], strict=True):
        texts = [a + b + after for a, b in zip(texts, _stripped(records, field), strict=True)]
    return list(map(run.trim, texts))


def _stripped(records: Records, field: Field) -> list[str]:
    return [text.strip() for text in records[field.name]]
