"""Classification, and what it shares with every task that gives each record a label."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from rich.text import Text
from torch.nn.functional import cross_entropy

from orchestrator import confusion
from orchestrator.models.blueprint import Blueprint
from orchestrator.models.classifier import Classifier
from orchestrator.models.configs import text_config
from orchestrator.models.encoders import Encoder, token_types
from orchestrator.spec import Job
from orchestrator.tasks import Loss, Statistics, Task
from orchestrator.terminal import MASK, TARGET, marked
from orchestrator.tokenizer import StockTokenizer, for_data, require_roles
from pipelines.errors import InputError, listing
from pipelines.feed import micro_batches
from pipelines.frame import Frame
from pipelines.labels import fold
from pipelines.ragged import Ragged
from pipelines.recipes import Examples
from pipelines.recipes.classification import ClassificationOptions, ClassificationRecipe
from pipelines.sources.records import Records
from pipelines.tokenization import Tokenizer


class Labelling(Task):
    """Its model takes ids and token types, and gives logits [examples, labels]."""

    overflows = ("keep_start", "keep_end", "cyclic")
    metric_signs: ClassVar = {"loss": -1, "accuracy": 1, "macro_f1": 1, "matthews": 1}
    headline = "accuracy"
    prediction: ClassVar = {"label": str, "scores": dict[str, float]}
    blueprint: Blueprint
    training_recipe: ClassificationRecipe

    def __init__(self, job: Job, tokenizer: StockTokenizer) -> None:
        super().__init__(job, tokenizer)
        self.vocabulary = for_data(tokenizer)

    @property
    def default_lr(self) -> float:
        """A step has one target an example, and so a far noisier gradient than in pretraining."""
        return float(f"{self.blueprint.default_lr / 5:.2g}")

    @property
    def notes(self) -> list[str]:
        labels = self.training_recipe.labels
        return [f"The {len(labels):,} labels are {listing(labels)}."]

    def recipe(self, *, training: bool) -> ClassificationRecipe:
        if training:
            return self.training_recipe
        return replace(self.training_recipe, overflow=self.evaluation_overflow, noise=0.0)

    def loss(self, model: Encoder, examples: Examples) -> Loss:
        ids, types = _inputs(examples)
        total = cross_entropy(model(ids, types), _labels(model, examples), reduction="sum")
        return Loss(total, len(examples), model.padding(ids))

    def statistics(self, model: Encoder, examples: Examples) -> Statistics:
        logits, labels = model(*_inputs(examples)), _labels(model, examples)
        return {
            "loss": cross_entropy(logits, labels, reduction="none").double().sum().item(),
            "confusion": Counter(zip(labels.tolist(), logits.argmax(1).tolist(), strict=True)),
        }

    def metrics(self, statistics: Statistics) -> dict[str, float]:
        counts = statistics["confusion"]
        return {"loss": statistics["loss"] / counts.total(), **confusion.scores(counts)}

    def details(self, statistics: Statistics) -> Any:
        return sorted([*cell, count] for cell, count in statistics["confusion"].items())

    def artifacts(self, details: Any) -> dict[str, Any]:
        labels = self.training_recipe.labels
        counts = {(label, guess): count for label, guess, count in details}
        cells = [{"true": labels[a], "predicted": labels[b], "count": n} for a, b, n in details]
        return {
            "confusion_matrix.png": confusion.draw(counts, labels),
            "confusion_matrix.json": {"labels": labels, "cells": cells},
        }

    def predict(self, model: Encoder, records: Records) -> Iterator[dict[str, Any]]:
        recipe = self.recipe(training=False)
        examples, has_text, _ = recipe.encode_texts(records)
        longest_first = np.argsort(-examples["length"].to_numpy(), kind="stable")
        parts = micro_batches(examples.take(longest_first), self.job.micro_tokens)
        scores = [row for part in parts for row in model(*_inputs(part)).softmax(1).cpu().numpy()]
        in_file_order = (scores[rank] for rank in np.argsort(longest_first))
        for is_example in has_text:
            if not is_example:
                yield {"label": None, "scores": {}}
                continue
            row = next(in_file_order)
            by_label = dict(zip(recipe.labels, row.tolist(), strict=True))
            yield {"label": recipe.labels[row.argmax()], "scores": by_label}

    def samples(self, model: Encoder, examples: Examples) -> list[dict[str, Any]]:
        rows, labels = [], self.training_recipe.labels
        for index, example in enumerate(examples.to_pylist()):
            score, guess = model(*_inputs(examples[index : index + 1]))[0].softmax(0).max(0)
            rows.append(
                {
                    "input": self._tokens(example).plain,
                    "label": labels[example["labels"][0]],
                    "predicted": labels[guess],
                    "score": round(score.item(), 4),
                }
            )
        return rows

    def show(self, example: dict[str, Any]) -> Text:
        label = self.training_recipe.labels[example["labels"][0]]
        return self._tokens(example) + marked(" → ", (label, TARGET))

    def _tokens(self, example: dict[str, Any]) -> Text:
        first_soft, mask = self.vocabulary.size, self.vocabulary.roles.get("mask")
        return Text(" ").join(
            marked((self.tokenizer.convert_ids_to_tokens(one), MASK if one == mask else ""))
            if one < first_soft
            else marked((f"{{soft {one - first_soft + 1}}}", MASK))
            for one in example["input_ids"]
        )


class Classification(Labelling):
    Options = ClassificationOptions

    def __init__(self, job: Job, tokenizer: StockTokenizer) -> None:
        super().__init__(job, tokenizer)
        assert isinstance(job.task, ClassificationOptions) and job.task.labels
        if job.task.noise:
            require_roles(self.vocabulary, ["mask"], "task.noise")
        labels, length = job.task.labels, job.data.max_length
        self.blueprint = Blueprint.of(
            "AutoModelForSequenceClassification",
            job,
            self.vocabulary,
            id2label=dict(enumerate(labels)),
            label2id={label: index for index, label in enumerate(labels)},
            problem_type="single_label_classification",
        )
        self._pad_id = _pad_id(self.blueprint.config, self.vocabulary)
        self.blueprint = self.blueprint.with_padding(self._pad_id)
        if isinstance(job.data.train[0].text, tuple):
            frame = Frame.pair(self.vocabulary, token_types(self.blueprint.config))
        else:
            frame = Frame.single(self.vocabulary)
        if frame.least_length > length:
            raise InputError(
                "data.max_length: the special tokens leave no room for text. Raise it."
            )
        self.training_recipe = ClassificationRecipe(
            self.vocabulary, frame, labels, length, self.overflow, job.task.noise
        )

    @property
    def default_lr(self) -> float:
        return self.blueprint.default_lr if self.blueprint.pretrained else super().default_lr

    def build(self, device: torch.device) -> tuple[Classifier, list[str]]:
        stock, notes = self.blueprint.build()
        model, labels = Classifier(stock).to(device), self.training_recipe.labels
        if len(earlier := self.blueprint.trained_labels) == len(labels):
            rows = {fold(label): row for row, label in enumerate(earlier)}
            if len(rows) == len(labels) and rows.keys() == set(map(fold, labels)):
                model.reorder_labels([rows[fold(label)] for label in labels])
            elif earlier != labels:
                notes.append(
                    f"The labels take over the pretrained head's {listing(earlier)}, in turn."
                )
        return model, [*notes, model.choose_path(self.vocabulary, self.job.data.max_length)]

    def export(self, model: Classifier, folder: Path) -> None:
        """With `truncation=True`, a stock pipeline then cuts a long text as evaluation did."""
        reads_the_last_column = getattr(self.blueprint.config, "summary_type", None) == "last"
        padding = {"padding_side": "left" if reads_the_last_column else "right"}
        if "pad" not in self.vocabulary.roles:
            padding["pad_token"] = self.tokenizer.convert_ids_to_tokens(self._pad_id)
        self.blueprint.save(
            model.stock,
            self.tokenizer,
            folder,
            model_max_length=self.job.data.max_length,
            truncation_side="left" if self.overflow == "keep_end" else "right",
            **padding,
        )


def _pad_id(config: Any, tokenizer: Tokenizer) -> int:
    """Return the token that the model and the exported tokenizer both take as padding.

    A decoder classifies by the last token that is not this one.
    """
    own = getattr(text_config(config), "pad_token_id", None)
    roles = [tokenizer.roles.get(role) for role in ("pad", "eos", "sep", "unk")]
    candidates = [roles[0], own, *roles, *tokenizer.special_ids]
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        candidates.insert(0, own)  # Some encoders number their positions from it.
    for candidate in candidates:
        if candidate in tokenizer.special_ids:
            return candidate
    raise InputError(
        "tokenizer: it has no special token, and a classifier needs one to pad with. "
        "Use one with [PAD] or <pad>."
    )


def _inputs(examples: Examples) -> tuple[Ragged, np.ndarray]:
    ids, types = (Ragged.from_arrow(examples[name]) for name in ("input_ids", "token_type_ids"))
    return ids, types.values


def _labels(model: Encoder, examples: Examples) -> torch.Tensor:
    return model.tensor(Ragged.from_arrow(examples["labels"]).values)


TASK = Classification
