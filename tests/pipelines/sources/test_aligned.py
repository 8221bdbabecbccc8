import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines import dataset as datasets
from pipelines.dataset import Dataset
from pipelines.errors import InputError
from pipelines.recipes.translation import TranslationOptions
from pipelines.sources import aligned as reader
from pipelines.sources.source import Source
from tests.support import MASKED, aligned, write_csv, write_lines

TRANSLATION = TranslationOptions(type="translation")


def data_of(task=TRANSLATION, **source):
    return Dataset.of("data.train", [Source(**source)], task.fields)


def pairs(**source):
    return [row for chunk in data_of(**source).records() for row in zip(*chunk.texts, strict=True)]


def written(folder, source, target):
    (folder / "a.src").write_bytes(source)
    (folder / "a.tgt").write_bytes(target)
    return aligned(folder, "a")


line = st.text("aé \u2028\u0085\f\v\x1c\r", max_size=12).map(lambda text: text.rstrip("\r"))


@given(rows=st.lists(st.tuples(line, line), min_size=1, max_size=30), size=st.integers(1, 300))
def test_only_a_line_feed_ends_a_line_wherever_the_files_are_cut(tmp_path_factory, rows, size):
    folder = tmp_path_factory.mktemp("aligned")
    for side, lines in zip(("src", "tgt"), zip(*rows, strict=True), strict=True):
        write_lines(folder / f"a.{side}", lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets, "PIECE_BYTES", size)
        patch.setattr(reader, "CHUNK_BYTES", 7)
        assert pairs(**aligned(folder, "a")) == rows


@pytest.mark.parametrize(
    "source",
    [b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n", b"a\nb", b"a\nb\n\n \r\n"],
    ids=["clean", "BOM and CRLF", "no last line feed", "blank lines at the end"],
)
def test_one_side_may_be_saved_differently(tmp_path, source):
    assert pairs(**written(tmp_path, source, b"A\nB\n")) == [("a", "A"), ("b", "B")]


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (b"a\nb\nc\n", b"A\nB\n", r"a.src has 3 lines, but \S+a.tgt has 2\."),
        (b"a\n", b"A\n\nC", r"a.src has 1 lines, but \S+a.tgt has 3\."),
        (b"", b"A\n", "has 0 lines"),
        (b"a\nb\n", "A\nB\n".encode("utf-16"), "a.tgt, line 1: .* UTF-16"),
        (b"a\rb\r", b"A\nB\n", "a.src, line 1: the lines end in a bare carriage return"),
        (b"a\nb\n", b"A\n\xe4\n", "a.tgt, line 2: byte 0xe4"),
    ],
)
def test_files_that_do_not_line_up_are_refused_with_the_cause(tmp_path, source, target, message):
    with pytest.raises(InputError, match=message):
        pairs(**written(tmp_path, source, target))


def test_the_key_follows_the_target_too(tmp_path):
    keys = {data_of(**written(tmp_path, b"a\n", target)).key for target in (b"A\n", b"B\n")}
    assert len(keys) == 2


def test_globs_are_paired_by_name(tmp_path):
    for stem in ("b", "a", "a.b"):
        write_lines(tmp_path / f"{stem}.en", [stem])
        write_lines(tmp_path / f"{stem}.ar", [stem.upper()])
    source = aligned(tmp_path, "*", "en", "ar")
    assert sorted(pairs(**source)) == [("a", "A"), ("a.b", "A.B"), ("b", "B")]
    (tmp_path / "b.ar").rename(tmp_path / "c.ar")
    with pytest.raises(InputError, match=r"b\.en"):
        pairs(**source)


def test_two_columns_of_a_table_are_pairs(tmp_path):
    path = str(write_csv(tmp_path / "a.csv", [["id", "DE", "en"], [1, "ja", "yes"]]))
    assert pairs(path=path, source="en", target="de") == [("yes", "ja")]
    with pytest.raises(InputError, match="source: COLUMN, target: COLUMN"):
        pairs(path=path)
    write_csv(tmp_path / "a.csv", [["Target", "src"], ["ja", "yes"]])
    assert pairs(path=path) == [("yes", "ja")]


def test_a_source_of_the_wrong_kind_for_its_task_is_refused(tmp_path):
    source = written(tmp_path, b"a\n", b"A\n")
    with pytest.raises(InputError, match="only translation reads"):
        data_of(MASKED, **source)
    with pytest.raises(InputError, match="Name two aligned files"):
        data_of(path=source["source"])
