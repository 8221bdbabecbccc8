import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import orchestrator
from pipelines.cache import build, prepare
from pipelines.dataset import Dataset
from pipelines.errors import InputError
from pipelines.order import Order
from pipelines.sources.source import Source
from tests.support import (
    MASKED,
    batch_of,
    folder_of,
    mlflow_client,
    recipe,
    run_until,
    steps_of,
    write_lines,
)

COUNTS = {"short": 900, "long": 70, "few": 5}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Each record spells its number. A long one has up to 500 tokens."""
    folder, fill = tmp_path_factory.mktemp("mixing"), {"short": 1, "long": 7, "few": 3}
    return {
        name: str(
            write_lines(
                folder / f"{name}.txt",
                [
                    " ".join(f"{n:03}") + " a" * (n % 71 * fill[name] // 3 ** (name == "short"))
                    for n in range(count)
                ],
            )
        )
        for name, count in COUNTS.items()
    }


@pytest.fixture(scope="module")
def corpus(paths, tokenizer, tmp_path_factory):
    data = Dataset.of("data.train", [Source(path=path) for path in paths.values()], MASKED.fields)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipelines.cache.BLOCK_TOKENS", 400)
        patch.setattr("pipelines.segments.SEGMENT_TOKENS", 600)
        return build(tmp_path_factory.mktemp("cache"), data, recipe(tokenizer, 512))


def stream_of(order, steps, stock_tokenizer):
    """Each example's source and number."""
    taken = order.select(steps)
    ids = (row[1:4] for row in taken.examples["input_ids"].to_pylist())
    numbers = (int("".join(stock_tokenizer.convert_ids_to_tokens(one))) for one in ids)
    return list(zip(taken.sources.tolist(), numbers, strict=True))


def test_a_batch_has_each_sources_share_of_tokens(job, paths, samestep, tmp_path):
    sources = [{"path": paths["short"], "weight": 3}, {"path": paths["long"], "weight": 1}]
    job |= {"data": {"train": sources, "max_length": 512}, "batch": {"tokens": 40_000}}
    file = write_lines(tmp_path / "job.yaml", [json.dumps(job)])
    for step in (1, 2, 3, 77, 10**9):
        batch, tokens = json.loads(samestep("inspect", file, "--step", step, "--json")), Counter()
        for example, source in zip(batch["examples"], batch["sources"], strict=True):
            tokens[source] += len(example["input_ids"])
        assert tokens["short"] / tokens.total() == pytest.approx(0.75, abs=512 / 40_000)

    printed = samestep("prepare", file, "train.steps=10").splitlines()[-2:]
    sizes = json.loads(samestep("prepare", file, "--json"))["train"]["sources"]
    for line, (name, share) in zip(printed, {"short": 0.75, "long": 0.25}.items(), strict=True):
        size = sizes[name]["tokens"]
        assert line.split() == [name, f"{size:,}", f"{share:.1%}", f"{400_000 * share / size:.2f}"]


@pytest.mark.parametrize(("size", "unit"), [(1000, "tokens"), (31, "examples")])
def test_each_source_goes_through_its_own_epochs(corpus, stock_tokenizer, size, unit):
    order = Order.of(corpus, size, unit, 1, window_tokens=8000, weights=[5, 4, 1])
    stream = stream_of(order, steps := range(1, 160), stock_tokenizer)
    for source, count in enumerate(COUNTS.values()):
        own = [number for origin, number in stream if origin == source]
        assert sorted(own[:count]) == sorted(own[count : 2 * count]) == list(range(count))
        assert own[:count] != own[count : 2 * count]
    alone = [
        one for step in steps for one in stream_of(order, range(step, step + 1), stock_tokenizer)
    ]
    assert alone == stream

    taken = order.select(steps)
    tokens = np.bincount(taken.sources, taken.examples["length"].to_numpy())
    assert tokens / tokens.sum() == pytest.approx([0.5, 0.4, 0.1], abs=0.01)
    assert unit == "tokens" or set(np.bincount(taken.steps)) == {size}


def test_a_step_in_which_no_example_starts_is_empty_and_harmless(job, paths):
    sources = [{"path": paths["long"], "weight": 1}] * 4
    orchestrator.run(job, {"data.train": sources, "batch.tokens": 32})
    assert 0 in [row["tokens"] for _, row in steps_of(folder_of(job))]


def test_rotating_shards_take_an_epoch_each(corpus, stock_tokenizer):
    order = Order.of(corpus, 25, "examples", 1, window_tokens=8000, rotate=True)
    assert [order.steps_in(epochs) for epochs in (1, 2, 3, 4)] == [36, 39, 39, 75]
    stream, epochs = iter(stream_of(order, range(1, 79), stock_tokenizer)), []
    for source, count in [*enumerate(COUNTS.values())] * 2:
        epochs.append([next(stream) for _ in range(count)])
        assert sorted(epochs[-1]) == [(source, number) for number in range(count)]
    assert epochs[0] != epochs[3]
    assert order.repeats(39 + 18) == [1.5, 1, 1]


def test_without_weights_the_sources_are_one_corpus(job, paths, tmp_path):
    joined = tmp_path / "joined.txt"
    joined.write_text("".join(Path(path).read_text() for path in paths.values()))
    listed = batch_of(job, f"data.train={list(paths.values())}", step=60)
    assert listed == batch_of(job, f"data.train={joined}", step=60)


def test_a_resumed_mixture_has_the_same_batches_and_tracks_each_source(job, paths, output):
    sources = [
        {"path": paths["short"], "weight": 3, "name": "web"},
        {"path": paths["few"], "weight": 1},
    ]
    job["data"] |= {"train": sources, "valid": {"near": paths["few"], "far": job["data"]["valid"]}}
    orchestrator.run(calm := job | {"name": "calm-mixture"})
    run_until(9, job)
    with pytest.raises(InputError, match=r"data\.train: its sources are not divided and weighted"):
        orchestrator.run(job, {"data.train": [source | {"weight": 1} for source in sources]})
    summary = orchestrator.run(job)
    ours, expected = (
        [(r["checksum"], r["sources"]) for _, r in steps_of(folder_of(j))] for j in (job, calm)
    )
    assert ours == expected

    tracked = mlflow_client(output).get_run(summary["mlflow_run_id"]).data.metrics
    assert tracked["train/tokens/web"] + tracked["train/tokens/few"] == tracked["train/tokens"]
    assert tracked["train/tokens/web"] == pytest.approx(12 * 384, abs=32)
    assert tracked["valid/near/loss"] != tracked["valid/far/loss"]


def test_adding_a_file_tokenizes_only_that_file(tmp_path, tokenizer, prose):
    def new_tokens():
        data = Dataset.of("data.train", [Source(path=str(tmp_path / "corpus"))], MASKED.fields)
        corpus, new = prepare(tmp_path / "cache", data, recipe(tokenizer), lambda _: map)
        return corpus.tally.tokens, new

    write_lines(tmp_path / "corpus" / "b.txt", prose[:20])
    first, new = new_tokens()
    assert (new, new_tokens()) == (first, (first, 0))
    write_lines(tmp_path / "corpus" / "a.txt", prose[20:30])
    total, new = new_tokens()
    assert new == total - first > 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("{train: [{path: A, weight: 1}, B]}", "only some of its sources have a weight"),
        ("{train: [{path: A, weight: 0}]}", "weight: it must be greater"),
        ("{train: [{path: A, weight: 1}, {path: B, weight: 1}], rotate: true}", "take no turns"),
        ("{train: A, rotate: true}", "list each shard as a source"),
        ("{train: A, valid: {path: B, weight: 1}}", "valid: it is read whole"),
        (
            "{train: [{path: A, weight: 1}, {path: B, weight: 1}]}",
            "its source blank gives no example",
        ),
    ],
)
def test_a_mixture_that_cannot_be_is_refused(job, paths, tmp_path, data, message):
    blank = write_lines(tmp_path / "blank.txt", [""])
    with pytest.raises(InputError, match=message):
        batch_of(job, "data=" + data.replace("A", paths["few"]).replace("B", str(blank)))
