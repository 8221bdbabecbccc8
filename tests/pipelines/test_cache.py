import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from pipelines.cache import build
from pipelines.dataset import Share
from pipelines.errors import InputError, JobError
from pipelines.recipes.masked_lm import MaskedLMRecipe
from tests.support import MASKED, corpus_of, dataset, recipe, write_lines


def everything(corpus):
    return corpus.read(range(len(corpus.blocks)))["input_ids"].to_pylist()


def test_the_cache_holds_the_stock_ids_in_file_order(
    tmp_path, prose, tokenizer, stock_tokenizer, monkeypatch
):
    monkeypatch.setattr("pipelines.dataset.PIECE_BYTES", 30_000)
    monkeypatch.setattr("pipelines.cache.BLOCK_TOKENS", 2000)
    corpus = corpus_of(tmp_path, prose, recipe(tokenizer, max_length=4096))
    expected = stock_tokenizer(prose)["input_ids"]
    assert len(corpus.blocks) > len(corpus.blocks["shard"].unique()) > 5
    assert everything(corpus) == expected
    assert corpus.statistics["tokens"] == sum(map(len, expected))


def test_the_key_follows_content_and_encoding_and_nothing_else(tmp_path, tokenizer):
    def key(folder, lines, **options):
        data = dataset(write_lines(tmp_path / folder / "a.txt", lines))
        return build(tmp_path / "cache", data, recipe(tokenizer, **options)).key

    first = key("here", ["a b"])
    assert key("moved", ["a b"]) == key("here", ["a b"], mask_prob=0.5) == first
    assert first not in (key("here", ["a c"]), key("here", ["a b"], max_length=8))


def test_only_what_is_new_or_lost_is_tokenized(tmp_path, tokenizer):
    def shards():
        build(tmp_path / "cache", dataset(tmp_path / "data"), recipe(tokenizer))
        return {(path, path.stat().st_ino) for path in tmp_path.glob("cache/shards/*.arrow")}

    write_lines(tmp_path / "data" / "b.txt", ["b"])
    before = shards()
    write_lines(tmp_path / "data" / "a.txt", ["a"])
    assert before < shards()
    shutil.rmtree(tmp_path / "cache" / "shards")
    assert len(shards()) == 2


def test_a_damaged_shard_is_never_read_as_data(tmp_path, prose, tokenizer):
    corpus = corpus_of(tmp_path, prose, recipe(tokenizer))
    (shard,) = tmp_path.glob("cache/shards/*.arrow")
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(JobError, match="is damaged"):
        everything(corpus)


def test_a_shard_whose_marker_is_damaged_is_made_anew(tmp_path, prose, tokenizer):
    sound = corpus_of(tmp_path, prose, recipe(tokenizer)).manifest
    expected, (marker,) = sound.read_bytes(), tmp_path.glob("cache/shards/*.json")
    marker.write_text(marker.read_text().replace('"tokens": ', '"tokens": 1'))
    sound.unlink()
    assert corpus_of(tmp_path, prose, recipe(tokenizer)).manifest.read_bytes() == expected


def test_two_jobs_may_build_one_cache_at_once(tmp_path, prose, tokenizer, stock_tokenizer):
    data, both = dataset(write_lines(tmp_path / "a.txt", prose)), Barrier(2, timeout=60)

    class Together(MaskedLMRecipe):
        def encode(self, records):
            both.wait()  # Each is now in the middle of the same shard.
            return super().encode(records)

    with ThreadPoolExecutor(2) as jobs:
        one, other = jobs.map(
            lambda _: build(tmp_path, data, Together(MASKED, tokenizer, 4096)), "ab"
        )
    assert one == other
    assert everything(one) == stock_tokenizer(prose)["input_ids"]
    assert not list(tmp_path.rglob("*.partial"))


def test_a_half_written_shard_is_removed_once_no_job_can_be_writing_it(tmp_path, tokenizer):
    old, new = (write_lines(tmp_path / f"cache/shards/.{name}.partial", ["x"]) for name in "ab")
    os.utime(old, (0, 0))
    corpus_of(tmp_path, ["text"], recipe(tokenizer))
    assert (old.exists(), new.exists()) == (False, True)


def test_a_corpus_without_text_is_refused(tmp_path, tokenizer):
    with pytest.raises(InputError, match="there is no text"):
        corpus_of(tmp_path, ["", " "], recipe(tokenizer))


def test_a_share_divides_the_records_and_keeps_copies_together(tmp_path, prose):
    path = write_lines(tmp_path / "a.txt", prose * 2)
    train, valid = (
        [t for records in dataset(path, Share(0.2, side)).records() for t in records["text"]]
        for side in (False, True)
    )
    assert sorted(train + valid) == sorted(prose * 2)
    assert not set(train) & set(valid)
    assert len(valid) / len(prose * 2) == pytest.approx(0.2, abs=0.04)
