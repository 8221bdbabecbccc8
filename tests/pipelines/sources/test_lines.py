import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.errors import InputError
from pipelines.sources import FORMATS, lines
from tests.support import dataset, texts, write_lines


@pytest.mark.parametrize(
    "content",
    [b"one\ntwo\n", b"one\ntwo", b"one\r\ntwo\r\n", b"\xef\xbb\xbfone\ntwo\n"],
    ids=["clean", "no final newline", "CRLF", "BOM"],
)
def test_text_reads_alike_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "a.txt").write_bytes(content)
    assert texts(path) == ["one", "two"]


def test_only_a_line_feed_ends_a_record(tmp_path):
    records = ["a\rb", "c\u2028d", "e\x85f", "g\x0ch"]
    assert texts(write_lines(tmp_path / "a.txt", records)) == records


@given(st.lists(st.text("ab é字", max_size=9), max_size=12), st.integers(1, 30))
def test_records_do_not_depend_on_where_a_file_is_cut(tmp_path_factory, records, size):
    (file,) = dataset(write_lines(tmp_path_factory.getbasetemp() / "cut.txt", records)).files
    chunks = (
        c for span in FORMATS["text"].cut(file, size) for c in FORMATS["text"].read(file, span)
    )
    assert [text for chunk in chunks for text in chunk["text"]] == records


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\ncaf\xe9\n", "line 2: byte 0xe9 is not UTF-8"),
        ("one\ntwo\n".encode("utf-16"), "line 1: it is UTF-16, but is read as UTF-8"),
        (b"one\rtwo\r", "line 1: the lines end in a bare carriage return"),
    ],
)
def test_text_that_would_be_misread_is_refused(tmp_path, content, message):
    (path := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"a.txt, {message}"):
        texts(path)


def test_a_record_past_the_limit_is_refused(tmp_path):
    path = write_lines(tmp_path / "a.txt", ["fine", "x" * (lines.MAX_RECORD_BYTES + 1)])
    with pytest.raises(InputError, match="line 2: the record is over 32 MiB"):
        texts(path)


def test_json_lines_keep_text_as_text(tmp_path):
    rows = [{"Text": "007", "id": 1}, {"Text": None, "id": "x"}, {"Text": "a\nb", "id": [{}]}]
    (path := tmp_path / "a.JSONL").write_text(
        "\ufeff" + "\r\n".join(map(json.dumps, rows)), "utf-8"
    )
    assert texts(path) == ["007", "", "a\nb"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "not JSON"),
        ("[1]", "not an object"),
        ('{"text": 7}', '"text" is 7, not text'),
        ('{"body": "x"}', 'no column is called "text"; it has body'),
        ('{"text": "\\ud800"}', "half a character"),
        ("[" * 100_000, "nested over 200 levels"),
    ],
    ids=range(6),
)
def test_a_bad_json_line_is_named(tmp_path, line, message):
    path = write_lines(tmp_path / "a.jsonl", ['{"text": "fine"}', "", line])
    with pytest.raises(InputError, match=f"a.jsonl, line 3: .*{message}"):
        texts(path)
