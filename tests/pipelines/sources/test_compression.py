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
