import pickle

import pytest

from pipelines.errors import InputError
from tests.support import dataset, texts, write_lmdb

RECORDS = [f"récord {number}." for number in range(1234)]


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_unicore_corpus_is_read_in_numeric_order(tmp_path, protocol):
    values = [pickle.dumps(text, protocol) for text in RECORDS]
    assert texts(write_lmdb(tmp_path / "train.lmdb", values)) == RECORDS


def test_a_folder_of_plain_text_reads_alike_however_it_is_cut(tmp_path, monkeypatch):
    records = [*RECORDS, "Mrs.", "N.", "."]  # the last three are valid pickle streams
    path = write_lmdb(tmp_path / "train", [text.encode() for text in records], subdir=True)
    monkeypatch.setattr("pipelines.dataset.PIECE_BYTES", 2000)
    data = dataset(path)
    assert len(data.cut(data.files[0])) > 10
    assert texts(path) == records


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_any_other_pickle_is_refused_and_never_run(tmp_path, protocol):
    for number, value in enumerate([Toucher(tmp_path / "ran"), {"text": "a"}, ["a"], b"a", 7]):
        values = [pickle.dumps("fine"), pickle.dumps(value, protocol)]
        with pytest.raises(InputError, match=f"{number}.lmdb, key 1: the value is a pickle of"):
            texts(write_lmdb(tmp_path / f"{number}.lmdb", values))
    assert not (tmp_path / "ran").exists()


def test_a_truncated_file_is_refused(tmp_path):
    path = write_lmdb(tmp_path / "train.lmdb", [text.encode() for text in RECORDS])
    path.write_bytes(path.read_bytes()[:16384])
    with pytest.raises(InputError, match="not a whole LMDB file"):
        texts(path)
