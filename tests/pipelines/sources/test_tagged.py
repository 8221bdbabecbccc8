import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.errors import InputError
from tests.support import labelled, write_lines


def test_every_clients_first_and_last_records_are_kept_whole(tmp_path):
    (tmp_path / "1.txt").write_bytes("\ufeff<<<good>>>好 >>> 的\r\nmore\r\n\r\n<<<xin>>>b".encode())
    write_lines(tmp_path / "2.txt", ["", "<<<good>>>", "c <<<not>>> a tag"])
    expected = [("好 >>> 的\nmore", "good"), ("b", "xin"), ("c <<<not>>> a tag", "good")]
    assert labelled(tmp_path, format="tagged") == labelled(tmp_path) == expected


def test_text_before_the_first_tag_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.txt, line 2: this text comes before the first"):
        labelled(write_lines(tmp_path / "a.txt", ["", "stray", "<<<a>>>b"]), format="tagged")


def test_plain_text_has_no_labels(tmp_path):
    with pytest.raises(InputError, match="plain text, which has no labels"):
        labelled(write_lines(tmp_path / "a.txt", ["text\tlabel"]))


TEXTS = st.text("a>\n字", max_size=12).map(lambda text: text.strip("\n"))


@given(st.lists(st.tuples(TEXTS, st.sampled_from("01")), max_size=8), st.integers(1, 40))
def test_records_do_not_depend_on_where_a_file_is_cut(tmp_path_factory, rows, size):
    lines = [f"<<<{label}>>>{text}" for text, label in rows]
    path = write_lines(tmp_path_factory.getbasetemp() / "tagged.txt", lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipelines.dataset.PIECE_BYTES", size)
        assert labelled(path, format="tagged") == rows
