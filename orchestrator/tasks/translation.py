"""Translation, with a stock encoder-decoder or the LSTM."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from rich.text import Text

from orchestrator import translation_scores
from orchestrator.models.beam_search import BeamSearch
from orchestrator.models.blueprint import Blueprint
from orchestrator.models.decoders import Sequences
from orchestrator.models.driver import rectangles
from orchestrator.models.lstm import LstmTranslator, LstmWeights
from orchestrator.models.seq2seq import Seq2Seq, vocabulary_settings
from orchestrator.spec import Job
from orchestrator.tasks import Loss, Statistics, Table, Task, loss_and_perplexity
from orchestrator.terminal import TARGET, marked
from orchestrator.tokenizer import StockTokenizer, TokenizerPair, for_data, require_roles
from orchestrator.translation_scores import Translated
from pipelines.errors import InputError
from pipelines.ragged import Ragged
from pipelines.recipes import Examples
from pipelines.recipes.translation import TranslationOptions, TranslationRecipe
from pipelines.sources.columns import SOURCE
from pipelines.sources.records import Records
from pipelines.subwords import SubwordMarks, join_reference, join_subwords
from pipelines.tokenization import Tokenizer

Translator = Seq2Seq | LstmTranslator

_LONGEST_SOURCE = 1024  # outside training, for a model that has no limit of its own
_TOKENS_PER_SOURCE_TOKEN, _SPARE_TOKENS = 3, 16  # in a translation, at most


class Translation(Task):
    Options = TranslationOptions
    overflows = ("skip", "keep_start")
    metric_signs: ClassVar = {"loss": -1, "perplexity": -1, "bleu": 1, "chrf": 1}
    headline = "bleu"
    prediction: ClassVar = {"translation": str}

    def __init__(self, job: Job, tokenizer: StockTokenizer | TokenizerPair) -> None:
        super().__init__(job, tokenizer)
        assert isinstance(job.task, TranslationOptions)
        self.options, self.sides = job.task, TokenizerPair.of(tokenizer)
        source = _checked(self.sides.source)
        target = source if self.sides.target is self.sides.source else _checked(self.sides.target)
        fresh = job.model.architecture
        settings = vocabulary_settings(fresh, source, target) if fresh else {}
        self.blueprint = Blueprint.of("AutoModelForSeq2SeqLM", job, source, **settings)
        start, length = _start(self.blueprint.config, target), job.data.max_length
        self._recipe = TranslationRecipe(
            source, target, job.task.prefix, start, length, self.overflow
        )
        if min(self._recipe.room, length - len(start) - 1) < 1:
            raise InputError(
                "data.max_length: the special tokens leave no room for text. Raise it."
            )
        self._longest = self.blueprint.positions or max(length, _LONGEST_SOURCE)
        banned = set(target.special_ids) - {target.end, target.roles.get("unk")}
        banned -= set(target.recognized)  # The targets may hold these.
        marks = job.task.subword_marks
        self._marks: SubwordMarks = "none" if marks == "auto" else marks
        self.search = BeamSearch(
            job.task.beam,
            job.task.length_penalty,
            start,
            target.end,
            target.size,
            (*sorted(banned),),
        )

    @property
    def default_lr(self) -> float:
        return self.blueprint.default_lr

    @property
    def notes(self) -> list[str]:
        if type(self.sides.target.backend_tokenizer.model).__name__ != "WordPiece":
            return []
        return [
            "WordPiece does not record the spaces round punctuation, so translations will have "
            "other spacing than their references. {train: bpe} keeps the text exactly."
        ]

    @property
    def signatures(self) -> dict[str, str]:
        return translation_scores.signatures(self.options.bleu_tokenize)

    def recipe(self, *, training: bool) -> TranslationRecipe:
        if training:
            return self._recipe
        return replace(
            self._recipe, max_length=self._longest, overflow="keep_start", evaluates=True
        )

    def build(self, device: torch.device) -> tuple[Translator, list[str]]:
        (stock, notes), recipe = self.blueprint.build(), self._recipe
        model = (LstmTranslator if isinstance(stock, LstmWeights) else Seq2Seq)(stock).to(device)
        return model, [*notes, model.choose_path(recipe.source, recipe.target, recipe.max_length)]

    def loss(self, model: Translator, examples: Examples) -> Loss:
        batch = _sequences(examples)
        total = model.loss(batch, self.options.label_smoothing)
        return Loss(total, len(batch.targets), model.padding(batch))

    def statistics(self, model: Translator, examples: Examples) -> Statistics:
        batch = _sequences(examples)
        sources = examples["source_text"].to_pylist()
        references = [join_reference(one, self._marks) for one in examples["reference"].to_pylist()]
        translations = self.translate(model, Ragged.from_arrow(examples["input_ids"]))
        return {
            "loss": model.loss(batch).item(),
            "targets": len(batch.targets),
            "rows": list(map(Translated, sources, references, translations)),
        }

    def metrics(self, statistics: Statistics) -> dict[str, float]:
        scores = translation_scores.scores(statistics["rows"], self.options.bleu_tokenize)
        return loss_and_perplexity(statistics) | scores

    def details(self, statistics: Statistics) -> Any:
        return list(map(list, translation_scores.sample(statistics["rows"])))

    def artifacts(self, details: Any) -> dict[str, Any]:
        return {"translations.json": Table(Translated._fields, details)}

    def predict(self, model: Translator, records: Records) -> Iterator[dict[str, Any]]:
        texts = [text.strip() for text in records[SOURCE]]
        ids, _, cut = self.recipe(training=False).encode_sources(texts)
        for translation, is_cut in zip(self.translate(model, ids), cut, strict=True):
            yield {"translation": translation} | ({"truncated": True} if is_cut else {})

    def translate(self, model: Translator, sources: Ragged) -> list[str]:
        """A source that is only its special tokens has an empty translation."""
        source, target, search = self._recipe.source, self._recipe.target, self.search
        rows = np.argsort(-sources.lengths, kind="stable")
        rows = rows[sources.lengths[rows] > len(source.opening) + len(source.closing)]
        limits = _TOKENS_PER_SOURCE_TOKEN * sources.lengths + _SPARE_TOKENS
        limits = limits.clip(max=self._longest - len(search.start))
        translations = [""] * len(sources)
        with model.as_stock():
            for run in rectangles(
                sources.lengths[rows], tokens=self.job.micro_tokens / search.beam
            ):
                part = rows[run]
                found = search.run(model.decoding(sources.take(part)), model.tensor(limits[part]))
                for row, ids in zip(part, found, strict=True):
                    translations[row] = join_subwords(target.decode(ids).strip(), self._marks)
        return translations

    def samples(self, model: Translator, examples: Examples) -> list[dict[str, Any]]:
        return [row._asdict() for row in self.statistics(model, examples)["rows"]]

    def show(self, example: dict[str, Any]) -> Text:
        source = self.sides.source.convert_ids_to_tokens(example["input_ids"])
        ids = [example["decoder_input_ids"][0], *example["labels"]]
        first, *target = self.sides.target.convert_ids_to_tokens(ids)
        return marked(" ".join(source), f"\n→ {first} ", (" ".join(target), TARGET))

    def export(self, model: Translator, folder: Path) -> None:
        """A stock `generate` then searches as the run did."""
        search, (first, *forced) = self.search, self.search.start
        beams = {"length_penalty": search.length_penalty, "early_stopping": True}
        model.stock.generation_config = transformers.GenerationConfig(
            decoder_start_token_id=first,
            forced_bos_token_id=next(iter(forced), None),
            eos_token_id=search.end,
            pad_token_id=self._recipe.target.roles["pad"],
            suppress_tokens=[token for token in search.banned if token not in forced],
            max_length=self._longest,
            num_beams=search.beam,
            **(beams if search.beam > 1 else {}),
        )
        self.blueprint.save(model.stock, self.tokenizer, folder)


def _checked(stock: StockTokenizer) -> Tokenizer:
    if hasattr(stock, "src_lang"):
        raise InputError(
            "tokenizer: it marks each language with a code, as mBART-50's and NLLB's do, and "
            "Samestep cannot set those. Use another model, such as T5, or a fresh one."
        )
    require_roles(tokenizer := for_data(stock), ["pad", "end"], "translation")
    if not tokenizer.closing:
        raise InputError(
            "tokenizer: it puts no token at the end of a text, which translation needs. "
            "Use another, such as {train: bpe}."
        )
    return tokenizer


def _start(config: Any, target: Tokenizer) -> tuple[int, ...]:
    """BART's decoder starts from </s> and must say <s>; a fresh one starts from the <s>."""
    if (first := getattr(config, "decoder_start_token_id", None)) is None:
        raise InputError("model.pretrained: its config.json has no decoder_start_token_id. Add it.")
    return target.opening if target.opening[:1] == (first,) else (first, *target.opening)


def _sequences(examples: Examples) -> Sequences:
    columns = ("decoder_input_ids", "labels", "input_ids")
    return Sequences(*(Ragged.from_arrow(examples[name]) for name in columns))


TASK = Translation
