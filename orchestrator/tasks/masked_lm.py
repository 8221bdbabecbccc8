"""Masked language modelling."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from rich.text import Text
from torch.nn.functional import cross_entropy

from orchestrator.models.blueprint import Blueprint
from orchestrator.models.masked import MaskedLanguageModel
from orchestrator.spec import Job
from orchestrator.tasks import Loss, Statistics, Task
from orchestrator.terminal import MASK, TARGET, marked
from orchestrator.tokenizer import StockTokenizer, for_data, require_roles
from pipelines.baselines import masked_baselines
from pipelines.cache import Corpus
from pipelines.errors import InputError
from pipelines.feed import micro_batches
from pipelines.masking import NO_TARGET, require_targets
from pipelines.ragged import Ragged
from pipelines.recipes import Examples
from pipelines.recipes.masked_lm import MaskedLMOptions, MaskedLMRecipe
from pipelines.sources.records import Records

_FILLS = 5


class MaskedLM(Task):
    Options = MaskedLMOptions
    metric_signs: ClassVar = {"loss": -1, "accuracy": 1}
    prediction: ClassVar = {"fills": [[{"token": str, "score": float}]]}

    def __init__(self, job: Job, tokenizer: StockTokenizer) -> None:
        super().__init__(job, tokenizer)
        assert isinstance(job.task, MaskedLMOptions)
        self.vocabulary = for_data(tokenizer)
        require_roles(self.vocabulary, ["mask", "pad"], "masked_lm")
        self._recipe = MaskedLMRecipe(job.task, self.vocabulary, job.data.max_length, self.overflow)
        if self._recipe.room < 1:
            raise InputError(
                "data.max_length: the special tokens leave no room for text. Raise it."
            )
        self.blueprint = Blueprint.of("AutoModelForMaskedLM", job, self.vocabulary)

    @property
    def default_lr(self) -> float:
        return self.blueprint.default_lr

    def recipe(self, *, training: bool) -> MaskedLMRecipe:
        return replace(
            self._recipe, overflow=self.overflow if training else self.evaluation_overflow
        )

    def build(self, device: torch.device) -> tuple[MaskedLanguageModel, list[str]]:
        stock, notes = self.blueprint.build()
        model = MaskedLanguageModel(stock).to(device)
        return model, [*notes, model.choose_path(self.vocabulary, self.job.data.max_length)]

    def loss(self, model: MaskedLanguageModel, examples: Examples) -> Loss:
        ids, targets, labels = _unpack(model, examples)
        return Loss(model.loss(ids, targets, labels), len(labels), model.padding(ids))

    def statistics(self, model: MaskedLanguageModel, examples: Examples) -> Statistics:
        ids, targets, labels = _unpack(model, examples)
        logits = model(ids, targets)
        return {
            "loss": cross_entropy(logits, labels, reduction="none").double().sum().item(),
            "correct": (logits.argmax(1) == labels).sum().item(),
            "targets": len(labels),
        }

    def metrics(self, statistics: Statistics) -> dict[str, float]:
        require_targets(targets := statistics["targets"])
        return {"loss": statistics["loss"] / targets, "accuracy": statistics["correct"] / targets}

    def baselines(self, train: Corpus, valid: Iterable[Examples]) -> dict[str, float]:
        return masked_baselines(self._recipe.masking, train, valid)

    def predict(self, model: MaskedLanguageModel, records: Records) -> Iterator[dict[str, Any]]:
        examples, masks = self._recipe.encode_queries(records)
        parts = micro_batches(examples, self.job.micro_tokens)
        fills = (fill for part in parts for fill in self._fill(model, part))
        return ({"fills": list(islice(fills, count))} for count in masks)

    def _fill(self, model: MaskedLanguageModel, examples: Examples) -> Iterator[list[Any]]:
        ids = Ragged.from_arrow(examples["input_ids"])
        logits = model(ids, np.flatnonzero(ids.values == self.vocabulary.roles["mask"]))
        # A pretrained model may have more rows than its tokenizer has tokens.
        best = logits.softmax(1)[:, : self.vocabulary.size].topk(_FILLS)
        for scores, tokens in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            yield [
                {"token": self.vocabulary.decode([token]).strip(), "score": score}
                for token, score in zip(tokens, scores, strict=True)
            ]

    def samples(self, model: MaskedLanguageModel, examples: Examples) -> list[dict[str, Any]]:
        rows, token = [], self.tokenizer.convert_ids_to_tokens
        for index, example in enumerate(examples.to_pylist()):
            ids, targets, labels = _unpack(model, examples[index : index + 1])
            if len(targets):
                guesses = model(ids, targets)[:, : self.vocabulary.size].argmax(1)
                rows.append(
                    {
                        "input": " ".join(token(example["input_ids"])),
                        "answers": " ".join(token(labels.tolist())),
                        "predicted": " ".join(token(guesses.tolist())),
                    }
                )
        return rows

    def show(self, example: dict[str, Any]) -> Text:
        token = self.tokenizer.convert_ids_to_tokens
        return Text(" ").join(
            marked(token(seen))
            if label == NO_TARGET
            else marked("{", (token(seen), MASK), " → ", (token(label), TARGET), "}")
            for seen, label in zip(example["input_ids"], example["labels"], strict=True)
        )

    def export(self, model: MaskedLanguageModel, folder: Path) -> None:
        self.blueprint.save(model.stock, self.tokenizer, folder)


def _unpack(
    model: MaskedLanguageModel, examples: Examples
) -> tuple[Ragged, np.ndarray, torch.Tensor]:
    """The inputs, the flat places of the targets, and their labels."""
    labels = Ragged.from_arrow(examples["labels"]).values
    targets = np.flatnonzero(labels != NO_TARGET)
    return Ragged.from_arrow(examples["input_ids"]), targets, model.tensor(labels[targets])


TASK = MaskedLM
