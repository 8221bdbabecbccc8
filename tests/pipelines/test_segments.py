"""The order follows the examples, however their files are saved, cut and cached."""

import gzip
import random
from itertools import accumulate

import pytest

from orchestrator.inputs import Inputs
from orchestrator.job_file import load_job
from orchestrator.terminal import Terminal
from pipelines.cache import build
from pipelines.dataset import Dataset
from pipelines.feed import Feed
from pipelines.order import Order
from pipelines.sources.source import Source
from tests.support import MASKED, corpus_of, dataset, recipe, write_lines

SEGMENT = 100


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr("pipelines.dataset.PIECE_BYTES", 3000)
    monkeypatch.setattr("pipelines.cache.BLOCK_TOKENS", 70)
    monkeypatch.setattr("pipelines.cache._MEASURED_BLOCKS", 7)
    monkeypatch.setattr("pipelines.segments.SEGMENT_TOKENS", SEGMENT)


@pytest.fixture
def lines():
    """A few are longer than two segments."""
    draw = random.Random(0)
    counts = draw.choices([1, 3, 8, 20, 260], [20, 20, 20, 20, 1], k=500)
    return [" ".join(draw.choices("abcdefgh", k=count)) for count in counts]


def test_a_segment_ends_at_each_multiple_and_with_its_source(tmp_path, tokenizer, lines):
    even = ["a " * (SEGMENT // 2 - 2)] * 4
    sources = [lines[:200], [""], even, lines[200:]]
    paths = [str(write_lines(tmp_path / f"{n}.txt", some)) for n, some in enumerate(sources)]
    data = Dataset.of("data.train", [Source(path=path) for path in paths], MASKED.fields)
    corpus = build(tmp_path / "cache", data, recipe(tokenizer, 512))

    lengths, edges = [], [0]
    for some in sources:
        count = 0
        for line in filter(None, some):
            lengths.append(len(line.split()) + 2)
            count, before = count + lengths[-1], count
            if count // SEGMENT > before // SEGMENT:
                edges.append(len(lengths))
        edges += [len(lengths)] * (edges[-1] < len(lengths))
    found, tokens = corpus.segments(range(len(sources))), [0, *accumulate(lengths)]
    assert found.examples.tolist() == edges
    assert found.tokens.tolist() == [tokens[edge] for edge in edges]


@pytest.mark.parametrize(("size", "unit"), [(300, "tokens"), (9, "examples")])
def test_every_form_has_the_same_batches_in_many_windows(tmp_path, tokenizer, lines, size, unit):
    def batches(path):
        corpus = build(tmp_path / "cache", dataset(path), encoding := recipe(tokenizer, 512))
        order = Order.of(corpus, size, unit, 1, window_tokens=1000)
        feed = Feed(order, encoding, range(1, order.steps_in(2)))
        return corpus.sizes("tokens").tolist(), [batch.examples for batch in feed.local()]

    blocks, expected = batches(clean := write_lines(tmp_path / "a.txt", lines))
    (tmp_path / "crlf.txt").write_bytes(clean.read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(clean.read_bytes()))
    for start in range(0, len(lines), 3):
        write_lines(tmp_path / "parts" / f"{start:03}.txt", lines[start : start + 3])
    for name in ("crlf.txt", "a.txt.gz", "parts"):
        other_blocks, other = batches(tmp_path / name)
        assert other_blocks != blocks
        assert other == expected


def test_runs_of_examples_are_read_across_blocks(tmp_path, tokenizer, lines):
    corpus = corpus_of(tmp_path, lines, recipe(tokenizer, 512))
    whole = corpus.read(range(len(corpus.blocks))).to_pylist()
    read = corpus.read_runs([0, 1, 90, 499], [1, 77, 91, 500]).to_pylist()
    assert read == whole[:77] + whole[90:91] + whole[499:]


def test_a_damaged_shard_that_a_new_corpus_shares_is_made_anew(job, tmp_path, lines, capsys):
    def prepare():
        return Inputs.of(load_job(job), Terminal()).corpus("train", map, Terminal())

    job["data"] = {"train": str(tmp_path / "text"), "cache": str(tmp_path / "cache")}
    write_lines(tmp_path / "text" / "a.txt", lines[:50])
    prepare()
    (shard,) = tmp_path.glob("cache/shards/*.arrow")
    shard.write_bytes((sound := shard.read_bytes())[:-20])
    write_lines(tmp_path / "text" / "b.txt", lines[50:])
    prepare()
    assert shard.read_bytes() == sound
    assert "Indexing data.train" in capsys.readouterr().err
