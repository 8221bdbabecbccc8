import gzip
import lzma

import pytest
import zstandard

from pipelines.errors import InputError
from tests.support import case, texts


def test_a_zstd_file_with_a_long_window_is_read(tmp_path):
    assert len(texts(case("zstd-long-window", tmp_path) / "train.jsonl.zst")) == 60


def test_zstd_frames_are_read_in_turn_and_a_cut_inside_any_is_refused(tmp_path):
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0four"  # as pzstd writes before each frame
    first = skippable + zstandard.compress(b"one\n" * 100_000)
    last = zstandard.compress(b"two\n")
    path = tmp_path / "a.txt.zst"
    path.write_bytes(first + last)
    assert texts(path) == ["one"] * 100_000 + ["two"]
    for size in range(1, len(last)):
        path.write_bytes(zstandard.compress(b"one\n") + last[:size])
        with pytest.raises(InputError, match="not a whole zstd file"):
            texts(path)


def test_gzip_members_may_be_padded_with_zeros(tmp_path):
    path = tmp_path / "a.txt.gz"
    padding = bytes(100_000)
    path.write_bytes(gzip.compress(b"word " * 10**6) + padding + gzip.compress(b"end") + padding)
    assert texts(path) == ["word " * 10**6 + "end"]


def test_the_format_before_xz_is_read(tmp_path):
    path = tmp_path / "a.txt.lzma"
    path.write_bytes(lzma.compress(b"one\n", lzma.FORMAT_ALONE))
    assert texts(path) == ["one"]
