"""A job's tokenizer, or one for each side: opened, trained, or taken from its model or its data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import tokenizers

from orchestrator.pretrained import model_files, tokenizer_files
from orchestrator.run_folder import RunFolder
from orchestrator.spec import Job, Model, TwoTokenizers, flatten
from orchestrator.tokenizer import (
    StockTokenizer,
    TokenizerPair,
    as_stock,
    open_tokenizer,
    synthetic_tokenizer,
)
from pipelines.dataset import Dataset
from pipelines.errors import InputError
from pipelines.places import Place
from pipelines.sources.records import Records
from pipelines.tokenizer_training import TrainedTokenizer


@dataclass(frozen=True)
class TokenizerWish:
    """A tokenizer that the job wants trained."""

    key: str  # the job's
    spec: TrainedTokenizer
    data: Dataset
    field: str | None  # which it is trained on; None for all

    def cached_at(self, cache: Place) -> Place:
        return self.spec.stored_at(cache, self.data, self.field)

    def fit(self, sample: Iterable[Records]) -> str:
        """The text of a tokenizer.json."""
        chunks = ([one[self.field]] if self.field else one.texts for one in sample)
        texts = [text for chunk in chunks for column in chunk for text in column if text.strip()]
        if not texts:
            raise InputError(
                "data.train: there is no text to train a tokenizer on. Check the source."
            )
        return self.spec.fit(texts).to_str()

    def stored(self, job: Job) -> str | None:
        """A run keeps its own, which outlives the cache and the tokenizers library's version."""
        keepers = [folder] if (folder := RunFolder(job.folder)).has_results else []
        if job.branch and (parent := RunFolder(job.branch.run)).record():
            keepers.append(parent)
        now = {k: v for k, v in flatten(job.to_plain()).items() if k.startswith(self.key)}
        for keeper in keepers:
            if now.items() <= keeper.settings().items():
                return keeper.trained_tokenizer(self.key).read_text("utf-8")
        cached = self.cached_at(job.cache)
        return cached.read_text("utf-8") if cached.exists() else None


def tokenizer_of(
    job: Job, data: Dataset, train: Callable[[TokenizerWish], str]
) -> tuple[StockTokenizer, dict[str, str]]:
    """And by the job's key, the text of each that is a trained one."""
    trained: dict[str, str] = {}

    def one(spec: str | TrainedTokenizer, key: str, field: str | None = None) -> StockTokenizer:
        if isinstance(spec, str):
            return open_tokenizer(str(tokenizer_files(job, key, spec)), key)
        if job.task.sides and spec.lowercase is None:  # A translation needs its case and accents.
            spec = spec.model_copy(update={"lowercase": False})
        wish = TokenizerWish(key, spec, data, field)
        trained[key] = wish.stored(job) or train(wish)
        return as_stock(tokenizers.Tokenizer.from_str(trained[key]))

    def side(name: str) -> StockTokenizer:
        opened = one(getattr(job.tokenizer, name), f"tokenizer.{name}", job.task.sides.get(name))
        return getattr(TokenizerPair.of(opened), name)

    if synthetic := job.data.synthetic:
        tokenizer = synthetic_tokenizer(synthetic.words)
    elif isinstance(job.tokenizer, TwoTokenizers):
        tokenizer = TokenizerPair(side("source"), side("target"))
    elif job.tokenizer:
        tokenizer = one(job.tokenizer, "tokenizer")
    else:
        tokenizer = open_tokenizer(str(model_files(job.model)), "model.pretrained")
    if isinstance(tokenizer, TokenizerPair) and not job.task.sides:
        raise InputError(f"tokenizer: there is one for each side, but {job.task.type} takes one.")
    if job.tokenizer and job.model.pretrained:
        _require_same_ids(tokenizer, job.model)
    return tokenizer, trained


def _require_same_ids(tokenizer: StockTokenizer, model: Model) -> None:
    try:
        own = TokenizerPair.of(open_tokenizer(str(model_files(model)))).get_vocab()
    except InputError:
        return  # It has none, which is a good reason to name one.
    if not TokenizerPair.of(tokenizer).get_vocab().items() <= own.items():
        raise InputError(
            f"tokenizer: its ids are not those that {model.pretrained} was trained with. "
            "Remove the key, to use the model's own."
        )
