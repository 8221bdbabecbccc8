"""Causal language modelling."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from rich.text import Text

from orchestrator.models.blueprint import Blueprint
from orchestrator.models.causal import CausalModel
from orchestrator.models.decoders import Sequences
from orchestrator.spec import Job
from orchestrator.tasks import Loss, Statistics, Task, loss_and_perplexity
from orchestrator.terminal import TARGET, marked
from orchestrator.tokenizer import StockTokenizer, for_data, require_roles, without_closing
from pipelines.errors import InputError
from pipelines.masking import NO_TARGET
from pipelines.ragged import Ragged
from pipelines.recipes import Examples, Recipe
from pipelines.recipes.causal_lm import CausalLMOptions, CausalLMRecipe, without_opening
from pipelines.sources.columns import TEXT
from pipelines.sources.records import Records

_SAMPLE_TOKENS = 16


class CausalLM(Task):
    Options = CausalLMOptions
    overflows = ("split", "keep_start", "keep_end")
    metric_signs: ClassVar = {"loss": -1, "perplexity": -1}
    prediction: ClassVar = {"completion": str}

    def __init__(self, job: Job, tokenizer: StockTokenizer) -> None:
        super().__init__(job, tokenizer)
        assert isinstance(job.task, CausalLMOptions)
        self.options = job.task
        self.vocabulary = replace(for_data(tokenizer), opens_every_piece=job.task.open_every_piece)
        require_roles(self.vocabulary, ["end"], "causal_lm")
        if job.data.max_length < len(self.vocabulary.opening) + 2:
            raise InputError("data.max_length: it leaves no token to predict. Raise it.")
        self.blueprint = Blueprint.of("AutoModelForCausalLM", job, self.vocabulary)
        # A model is no good at positions that it never trained on, even if it has them.
        trained = max(
            job.data.max_length, tokenizer.model_max_length if job.model.pretrained else 0
        )
        self.context = min(trained, self.blueprint.positions or trained)

    @property
    def default_lr(self) -> float:
        return self.blueprint.default_lr

    def recipe(self, *, training: bool) -> Recipe:
        return CausalLMRecipe(self.vocabulary, self.job.data.max_length, self.overflow)

    def build(self, device: torch.device) -> tuple[CausalModel, list[str]]:
        stock, notes = self.blueprint.build()
        model = CausalModel(stock).to(device)
        return model, [*notes, model.choose_path(self.vocabulary, self.job.data.max_length)]

    def loss(self, model: CausalModel, examples: Examples) -> Loss:
        ids, labels = (Ragged.from_arrow(examples[name]) for name in ("input_ids", "labels"))
        if not np.array_equal(ids.offsets, labels.offsets):
            raise InputError("The recipe must give each example as many labels as input_ids.")
        answers = np.roll(labels.values, -1)
        answers[labels.offsets[1:] - 1] = NO_TARGET  # What follows there is another document.
        batch = Sequences(ids, ids.with_values(answers))
        return Loss(model.loss(batch), len(batch.targets), model.padding(batch))

    def statistics(self, model: CausalModel, examples: Examples) -> Statistics:
        loss = self.loss(model, examples)
        return {"loss": loss.total.item(), "targets": loss.count}

    def metrics(self, statistics: Statistics) -> dict[str, float]:
        return loss_and_perplexity(statistics)

    def predict(self, model: CausalModel, records: Records) -> Iterator[dict[str, Any]]:
        vocabulary, wanted = self.vocabulary, self.options.max_new_tokens
        texts = without_opening(vocabulary.encode(records[TEXT]), vocabulary)
        texts = texts.framed(vocabulary.opening, ())
        room = self.context - min(wanted, self.context // 2)
        prompts = [self._prompt(ids, room) for ids in texts.to_arrow().to_pylist()]
        lengths, added = np.array(list(map(len, prompts))), dict[int, list[int]]()
        for length in np.unique(lengths).tolist():
            rows, tokens = np.flatnonzero(lengths == length), min(wanted, self.context - length)
            each = max(1, self.job.micro_tokens // (length + tokens))
            for part in np.split(rows, range(each, len(rows), each)):
                grid = np.array([prompts[row] for row in part])
                added |= zip(
                    part.tolist(), model.complete(grid, tokens, vocabulary.end), strict=True
                )
        for row, prompt in enumerate(prompts):
            # Decoded alone, the new tokens would lose the space that joins them to the prompt.
            before, after = vocabulary.decode(prompt), vocabulary.decode(prompt + added[row])
            cut = {"truncated": True} if texts.lengths[row] > room else {}
            yield {"completion": after[len(before) :]} | cut

    def _prompt(self, ids: list[int], room: int) -> list[int]:
        """Return the end of a text, which starts as a piece of a document does in training."""
        if len(ids) <= room:
            # With no opening token, as in GPT-2, a document starts where another has ended.
            return ids or [self.vocabulary.end]
        opening = self.vocabulary.opening if self.options.open_every_piece else ()
        return [*opening, *ids[len(ids) - room + len(opening) :]]

    def samples(self, model: CausalModel, examples: Examples) -> list[dict[str, Any]]:
        """A prompt runs up to the first target, or else to the middle."""
        rows, decode = [], self.vocabulary.decode
        for example in examples.to_pylist():
            ids, first = example["input_ids"], np.argmax(np.not_equal(example["labels"], NO_TARGET))
            cut = first if first > 1 else max(1, len(ids) // 2)
            if truth := ids[cut : cut + _SAMPLE_TOKENS]:
                (written,) = model.complete(np.array([ids[:cut]]), len(truth), self.vocabulary.end)
                texts = {"prompt": ids[:cut], "continues": truth, "predicted": written}
                rows.append({name: decode(some) for name, some in texts.items()})
        return rows

    def show(self, example: dict[str, Any]) -> Text:
        """A token that is no target stands in brackets, but for the first, which never is one."""
        first, *rest = self.tokenizer.convert_ids_to_tokens(example["input_ids"])
        later = zip(rest, example["labels"][1:], strict=False)
        tokens = (f"({t})" if label == NO_TARGET else (t, TARGET) for t, label in later)
        return Text(" ").join(map(marked, [first, *tokens]))

    def export(self, model: CausalModel, folder: Path) -> None:
        end = self.tokenizer.convert_ids_to_tokens(self.vocabulary.end)
        tokenizer = self.tokenizer
        if self.vocabulary.closing:
            # A stock pipeline would close its prompt, and so ask for the next document.
            tokenizer = without_closing(tokenizer, self.vocabulary.opening)
        self.blueprint.save(
            model.stock, tokenizer, folder, model_max_length=self.context, eos_token=end
        )


TASK = CausalLM
