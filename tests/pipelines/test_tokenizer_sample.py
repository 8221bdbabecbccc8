import gzip
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.dataset import Dataset
from pipelines.sources.source import Source
from pipelines.tokenizer_sample import tokenizer_sample
from tests.support import MASKED, dataset, write_lines

SIZE = 20_000


def lines(name, count):
    """Each has 20 bytes, and says which tenth of its file it is in."""
    return [
        f"{name} {10 * number // count} {number * 7919 % 10**15:015}" for number in range(count)
    ]


def write(path, texts):
    if path.suffix == ".gz":
        rows = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        path.write_bytes(gzip.compress(rows.encode(), compresslevel=1))
    elif path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=len(texts) // 2)
    else:
        write_lines(path, texts)
    return path


def shares(sample, word):
    counts = Counter(text.split()[word] for text in sample if len(text) == 20)
    return {name: count / counts.total() for name, count in counts.items()}


def mixture(*paths):
    return Dataset.of("data.train", [Source(path=str(path)) for path in paths], MASKED.fields)


@pytest.mark.parametrize("ending", ["txt", "jsonl.gz", "parquet"])
def test_the_sample_is_of_all_of_the_length_of_every_file(tmp_path, ending, monkeypatch):
    monkeypatch.setattr("pipelines.tokenizer_sample._LEAST_SPAN_BYTES", 256)
    write(tmp_path / f"a.{ending}", lines("aa", 60_000))
    write(tmp_path / f"b.{ending}", lines("bb", 20_000))
    sample = tokenizer_sample(dataset(tmp_path), [], None, SIZE)
    assert sum(map(len, sample)) == SIZE
    assert shares(sample, 0) == pytest.approx({"aa": 0.75, "bb": 0.25}, abs=0.05)
    assert shares(sample, 1) == pytest.approx(dict.fromkeys("0123456789", 0.1), abs=0.05)
    assert sample == tokenizer_sample(dataset(tmp_path), [], None, SIZE)


def test_files_that_cost_too_much_to_read_to_their_end_still_have_their_share(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("pipelines.tokenizer_sample._WHOLE_BYTES", 1)
    monkeypatch.setattr("pipelines.tokenizer_sample._LEAST_WHOLE_FILES", 2)
    for name in "abcde":
        write(tmp_path / f"{name}.jsonl.gz", lines(name * 2, 15_000))
    sample = tokenizer_sample(dataset(tmp_path), [], None, SIZE)
    assert list(shares(sample, 0).values()) == pytest.approx([0.2] * 5, abs=0.05)


@pytest.mark.parametrize("counts", [(30_000, 30_000), (10, 30_000), (30_000, 10), (200, 100)])
def test_each_source_has_its_weight_whatever_its_size(tmp_path, counts):
    first = write(tmp_path / "a.txt", lines("aa", counts[0]))
    second = write(tmp_path / "b.jsonl.gz", lines("bb", counts[1]))
    sample = tokenizer_sample(mixture(first, second), [1, 3], None, SIZE)
    assert shares(sample, 0) == pytest.approx({"aa": 0.25, "bb": 0.75}, abs=0.01)
    assert sum(map(len, sample)) <= SIZE + 2


def test_a_corpus_that_fits_is_taken_whole(tmp_path):
    texts = lines("aa", 500)
    path = write_lines(tmp_path / "a.txt", ["", *texts, " "])
    assert sorted(tokenizer_sample(dataset(path), [], None, SIZE)) == sorted(texts)
