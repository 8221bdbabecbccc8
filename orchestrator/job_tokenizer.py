"""A job's tokenizer, or one for each side: opened, trained, or taken from its model or its data."""

from collections.abc import Callable, Iterable, Sequence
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
from pipelines.cache import FORMAT
from pipelines.dataset import Dataset
from pipelines.errors import InputError, one_line
from pipelines.places import Place
from pipelines.sources.records import Records
from pipelines.storage import digest
from pipelines.tokenizer_sample import SAMPLE_BYTES, texts_of, tokenizer_sample
from pipelines.tokenizer_training import TrainedTokenizer


@dataclass(frozen=True)
class TokenizerWish:
    """A tokenizer that the job wants trained."""

    key: str  # the job's
    spec: TrainedTokenizer
    data: Dataset
    field: str | None  # which it is trained on; None for all
    weights: Sequence[float]  # of the data's sources, if they are mixed

    def cached_at(self, cache: Place) -> Place:
        shares = [round(weight / sum(self.weights), 12) for weight in self.weights]
        mixture = list(zip(shares, self.data.file_counts, strict=False))
        sample = {"bytes": SAMPLE_BYTES, "field": self.field, "mixture": mixture}
        key = digest(FORMAT, self.spec.model_dump(), self.data.key, sample)
        return cache / "tokenizers" / f"{key}.json"

    def fit(self) -> str:
        """Train on a sample of all the data, and return the text of a tokenizer.json."""
        return self._fit(tokenizer_sample(self.data, self.weights, self.field))

    def fit_to(self, chunks: Iterable[Records]) -> str:
        """Train on those records alone, and return the text of a tokenizer.json."""
        return self._fit([text for records in chunks for text in texts_of(records, self.field)])

    def stored(self, job: Job) -> str | None:
        """Return the run's own copy or else the cache's, or None if it has to be trained.

        A run's copy outlives the cache and the version of the tokenizers library.
        """
        folder = RunFolder(job.folder)
        keepers = [folder] if folder.has_results else []
        if job.branch and RunFolder(job.branch.run).record():
            keepers.append(RunFolder(job.branch.run))
        now = {k: v for k, v in flatten(job.to_plain()).items() if k.startswith(self.key)}
        for keeper in keepers:
            path = keeper.trained_tokenizer(self.key)
            if now.items() <= keeper.settings().items() and path.exists():
                return _read_definition(path)
        cached = self.cached_at(job.cache)
        try:
            return _read_definition(cached) if cached.exists() else None
        except InputError:
            return None

    def _fit(self, texts: Sequence[str]) -> str:
        if not texts:
            raise InputError(
                "data.train: there is no text to train a tokenizer on. Check the source."
            )
        return self.spec.fit(texts).to_str()


def _read_definition(path: Place) -> str:
    content = path.read_bytes()
    try:
        definition = content.decode()
        tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # tokenizers raises nothing more specific
        raise InputError(
            f"{path} is damaged: {one_line(error)}. Restore it; or delete it, and the run goes on "
            "if training the tokenizer again gives the same one."
        ) from None
    return definition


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
        wish = TokenizerWish(key, spec, data, field, job.data.weights)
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
