"""From a spec to its data sets, tokenizer and task. None of this needs Ray."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from orchestrator.data_notes import likely_copies, overlap_note, reading_notes
from orchestrator.job_tokenizer import TokenizerWish, tokenizer_of
from orchestrator.mending import mending_the_cache
from orchestrator.run_folder import RunFolder
from orchestrator.spec import Job
from orchestrator.tasks import Task, find_task
from orchestrator.terminal import Terminal
from orchestrator.tokenizer import StockTokenizer, require_exportable
from orchestrator.training.evaluation import SAMPLE
from pipelines.cache import Corpus, Mapper, prepare, require_examples
from pipelines.dataset import PIECE_BYTES, Dataset, Share
from pipelines.draws import Draws, mix
from pipelines.errors import InputError
from pipelines.feed import Feed
from pipelines.order import Order
from pipelines.overlap import sampled_overlap, whole_overlap
from pipelines.places import Place
from pipelines.recipes import Examples, Recipe
from pipelines.sources.records import Records
from pipelines.sources.source import Source
from pipelines.special_tokens import spelling, widest
from pipelines.storage import write_text
from pipelines.tally import Tally

_EVALUATION_STEP_TOKENS = 1 << 16
_READ_BY_THE_DRIVER = 4 * PIECE_BYTES  # in less time than Ray takes to start its tasks
_HIGH_UNKNOWN_RATE, _USELESS_UNKNOWN_RATE = 0.1, 0.95


@dataclass(frozen=True)
class Inputs:
    job: Job
    datasets: dict[str, Dataset]  # "train", and perhaps "valid" or each "valid/NAME"
    task: Task
    trained_tokenizers: dict[str, str]  # by the job's key, the text of each tokenizer.json
    work: Counter[str] = field(default_factory=Counter)  # that filling the cache has taken
    is_sampled: bool = False  # whether the command reads only the start of the data
    compared: set[str] = field(default_factory=set)  # the sets whose overlap has been reported

    @classmethod
    def of(cls, job: Job, terminal: Terminal) -> Self:
        """Trains the tokenizer, if the job asks for that and it is not stored yet."""

        def train_and_store(job: Job, wish: TokenizerWish) -> str:
            cls.sampled(job)  # A mistake in the model should not cost a tokenizer's training.
            terminal.say(f"Training a {wish.spec.train} {wish.key} of {wish.spec.size:,} tokens.")
            definition = wish.fit()
            write_text(wish.cached_at(job.cache), definition)
            return definition

        return cls._of(job, train_and_store)

    @classmethod
    def sampled(cls, job: Job) -> Self:
        """Quick, and writes nothing: a tokenizer that is still to be trained sees a sample."""
        inputs = cls._of(job, lambda _, wish: wish.fit_to(wish.data.glance()))
        return replace(inputs, is_sampled=True)

    @classmethod
    def _of(cls, job: Job, train: Callable[[Job, TokenizerWish], str]) -> Self:
        """`train` gets the completed job, so that it need not read the labels again."""
        datasets = {"train": _find_dataset(job, "train", job.data.train)}
        datasets |= validation_sets(job, datasets["train"].columns)
        job = job.model_copy(update={"task": job.task.completed(datasets["train"])})
        tokenizer, trained = tokenizer_of(job, datasets["train"], partial(train, job))
        task = make_task(job, tokenizer)
        if job.model.architecture and not job.data.synthetic:
            # A causal model may export only its text config, which has a type of its own.
            blueprint = getattr(task, "blueprint", None)
            exported = blueprint.meta_model().config.model_type if blueprint else None
            require_exportable(tokenizer, exported or job.model.architecture)
        return cls(job, datasets, task, trained)

    @property
    def first_files(self) -> dict[str, Place]:
        """Of each data set, by its key."""
        sets = (data for data in self.datasets.values() if data.files[0].paths)
        return {data.name: data.files[0].path for data in sets}

    @property
    def preparation(self) -> dict[str, float]:
        """The metrics of filling the cache."""
        seconds, new = self.work["milliseconds"] / 1000, self.work["new"]
        return {
            "prepare/seconds": seconds,
            "prepare/tokens": self.work["tokens"],
            "prepare/tokens_per_second": new / max(seconds, 0.001),
            "prepare/cached_share": 1 - new / self.work["tokens"],
        }

    def shared_with(self, job: Job) -> Self:
        """For a job that reads the same data into the same model."""
        job = job.model_copy(update={"task": self.job.task})
        return replace(self, job=job, task=self.task.resolved(job), work=Counter())

    def recipe(self, split: str) -> Recipe:
        return self.task.recipe(training=split == "train")

    def glance(self, terminal: Terminal) -> dict[str, Any]:
        """The statistics of the start of each data set. Says what looks wrong in them."""
        statistics = {}
        sources = {"train": self.job.data.train} | self.job.data.validation
        for split, data in self.datasets.items():
            statistics[split] = _tally(data, self.recipe(split)).report()
            unknown = statistics[split]["unknown_rate"]
            misfit = f"{data.name}: the tokenizer does not know {unknown:.0%} of its tokens."
            if unknown > _USELESS_UNKNOWN_RATE:
                raise InputError(f"{misfit} Use one that was made for this text.")
            if unknown > _HIGH_UNKNOWN_RATE:
                terminal.say(misfit)
            if split == "train" or not data.share:
                for note in reading_notes(data, sources[split]):
                    terminal.say(note)
        if self.is_sampled:
            for valid in self._may_overlap():
                overlap = sampled_overlap(valid, likely_copies(self.datasets["train"], valid))
                if overlap.copies:
                    terminal.say(overlap_note(valid.name, overlap, is_sampled=True))
        return statistics

    def corpus(self, split: str, mapper: Mapper, terminal: Terminal) -> Corpus:
        """From the cache, into which `mapper` tokenizes what is missing."""
        data, started = self.datasets[split], time.monotonic()

        def tracked(work: str, function: Callable[[Any], Any], items: Any) -> Iterable[Any]:
            nonlocal started
            asked, results = time.monotonic(), mapper(function, items)
            started += time.monotonic() - asked  # Ray's start is no part of it.
            return terminal.track(f"{work} {data.name}", results, len(items))

        arguments = self.job.cache, data, self.recipe(split), lambda work: partial(tracked, work)
        corpus, new = mending_the_cache(partial(prepare, *arguments), terminal)
        took = round((time.monotonic() - started) * 1000)
        self.work.update(milliseconds=took, tokens=corpus.tally.tokens, new=new)
        if split == "train" and (self.job.data.weights or self.job.data.rotate):
            for name, source in zip(self.job.data.source_names, corpus.sources, strict=True):
                if not source.tally.has_text:
                    raise InputError(f"data.train: its source {name} gives no example. Remove it.")
        return corpus

    def corpora(self, mapper: Mapper, terminal: Terminal) -> dict[str, Corpus]:
        corpora = {split: self.corpus(split, mapper, terminal) for split in self.datasets}
        if not RunFolder(self.job.folder).has_results:  # or else its first start has said it
            self._point_out_overlaps(mapper, terminal)
        return corpora

    def _may_overlap(self) -> list[Dataset]:
        """Return the validation sets that can hold copies of what the model is trained on."""
        data = self.job.data
        is_split_apart = isinstance(data.valid, float) and data.split_by == "normalized"
        if is_split_apart or data.synthetic or self.job.train.steps == 0:
            return []
        return [self.datasets[split] for split in data.validation]

    def _point_out_overlaps(self, mapper: Mapper, terminal: Terminal) -> None:
        train = self.datasets["train"]

        def search(function: Callable[[Any], Any], tasks: Any) -> Iterable[Any]:
            if sum(file.size for file in train.files) <= _READ_BY_THE_DRIVER:
                return map(function, tasks)
            results = mapper(function, tasks)
            return terminal.track("Looking for validation records", results, len(tasks))

        for valid in self._may_overlap():
            if valid.name in self.compared:
                continue
            self.compared.add(valid.name)
            overlap = whole_overlap(self.job.cache, valid, train, search)
            if overlap.copies:
                terminal.say(overlap_note(valid.name, overlap, is_sampled=False))


def make_task(job: Job, tokenizer: StockTokenizer) -> Task:
    """Return the job's task, which reads text that has no source as the training data is read."""
    with spelling(widest(source.special_tokens for source in job.data.train)):
        return find_task(job.task.type, job.task.file)(job, tokenizer)


def validation_sets(job: Job, columns: Mapping[str, str]) -> dict[str, Dataset]:
    """`columns` are those of the training data."""
    sets = job.data.validation.items()
    return {split: _find_dataset(job, split, sources, columns) for split, sources in sets}


def training_order(job: Job, corpus: Corpus) -> Order:
    data = job.data
    return Order.of(corpus, *job.step_size, job.seed, weights=data.weights, rotate=data.rotate)


def evaluation_feed(task: Task, corpus: Corpus) -> Feed:
    order = Order.of(corpus, _EVALUATION_STEP_TOKENS, "tokens", seed=None)
    return Feed(order, task.recipe(training=False), range(1, order.steps_in(1) + 1))


def evaluation_feeds(task: Task, corpora: Mapping[str, Corpus]) -> dict[str, Feed]:
    """For each validation set; and for its sample, which is the same whatever the job's seed."""
    sets = {split: corpora[split] for split in task.job.data.validation}
    feeds = {split: evaluation_feed(task, corpus) for split, corpus in sets.items()}
    sizes = {split: int(corpus.sizes("examples").sum()) for split, corpus in sets.items()}
    most = task.job.train.evaluate_examples
    if isinstance(most, int) and most < max(sizes.values(), default=0):
        for split, corpus in sets.items():
            order = Order.of(corpus, min(most, sizes[split]), "examples", seed=0)
            feeds[SAMPLE + split] = replace(feeds[split], order=order, steps=range(1, 2))
    return feeds


def few_examples(corpus: Corpus, recipe: Recipe, count: int) -> Examples:
    """Collated, and the same each time. They cost one block, where a step costs a window."""
    block = corpus.read([0])
    rows = np.unique(np.linspace(0, len(block), count + 2)[1:-1].astype(int))
    return recipe.collate(block.take(rows), Draws(mix("shown", rows)))


def _find_dataset(
    job: Job, split: str, sources: Iterable[Source], columns: Mapping[str, str] | None = None
) -> Dataset:
    data = Dataset.of(f"data.{split.replace('/', '.')}", sources, job.task.fields, columns)
    if isinstance(held_out := job.data.valid, float):
        share = Share(held_out, take_held_out=split != "train", by=job.data.split_by)
        return replace(data, share=share)
    return data


def _tally(data: Dataset, recipe: Recipe) -> Tally:
    tally = Tally()

    def try_on(records: Records) -> None:
        with spelling(records.file.special_tokens):
            tally.add(recipe.trial(records))

    for chunk in data.glance():
        try_on(chunk)
        tally.add_unread(chunk)
    # The start of the files may be blank, or hold none of a small share.
    rest = data.records()
    while not tally.has_text and (records := next(rest, None)) is not None:
        try_on(records)
    require_examples(data, tally)
    return tally
