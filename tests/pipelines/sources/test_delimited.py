import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.errors import InputError
from tests.support import labelled, texts, write_csv, write_lines

ROWS = [("007", "0"), ("NA", "null"), ('say "hi", then;\ngo\tnow', "1"), (" é ", "1")]
CLEAN = [("one two", "a"), ("three", "b")]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("name", ["a.csv", "a.TSV"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_cells_stay_text_and_quoted_ones_span_lines(tmp_path, name, delimiter, quoting):
    path = write_csv(
        tmp_path / name, [("text", "label"), *ROWS], delimiter=delimiter, quoting=quoting
    )
    assert labelled(path) == ROWS


@pytest.mark.parametrize(
    "sentences",
    [
        ['"Go," he said', 'a 5" disk', '"unclosed'],
        ['"opens here', "in between", 'and closes here"'],
        ['"all in quotes"', "plain"],
        ["plain", '"last, and unclosed'],
    ],
)
@pytest.mark.parametrize("layout", ["{0}\t{1}", "{1}\t{0}"])
def test_in_glues_tsv_a_quote_is_text(tmp_path, sentences, layout):
    lines = [layout.format(*row) for row in [("sentence", "label"), *((s, 1) for s in sentences)]]
    assert labelled(write_lines(tmp_path / "a.tsv", lines)) == [(s, "1") for s in sentences]


@pytest.mark.parametrize(
    "content",
    [
        "\ufefftext,label\r\none two,a\r\nthree,b",
        " Text ; LABEL \none two;a\n\n;\nthree;b\n\n",
        "Reviews, exported today\n\ntext,label\none two,a\nthree,b\n",
        "Reviews,,\n,,\n,text,label\n0,one two,a\n1,three,b\n",
        "sep=;\ntext;label\none two;a\nthree;b\n",
        "text,label,,\none two,a\nthree,b,,,\n",
        "text,label\none two,a\ntext,label\nthree,b\n",
        ",label,review\n0,a,one two\n1,b,three\n",
        "sentence,stars\none two,a\nthree,b\n",
        'label, text\na, "one two"\nb, three\n',
    ],
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "a.csv").write_bytes(content.encode())
    assert [row for row in labelled(path) if any(row)] == CLEAN


def test_a_spreadsheets_empty_row_is_an_empty_record(tmp_path):
    lone = write_lines(tmp_path / "a.csv", ["text", "a; b", '""', "", "c"])
    wide = write_lines(tmp_path / "b.csv", ["id,text", "1,a; b", "2,", ",", "", "4,c"])
    assert texts(lone) == texts(wide) == ["a; b", "", "", "c"]


def test_columns_are_named_by_the_source(tmp_path):
    path = write_lines(tmp_path / "a.csv", ["label,Premise,hypothesis,gold", "x,a,b,1"])
    assert labelled(path, text=["premise", "hypothesis"], label="gold") == [("a", "b", "1")]
    assert labelled(path, text="label", label="gold") == [("x", "1")]
    with pytest.raises(InputError, match='reads the column "label" as two things'):
        labelled(path, text="label")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["id,body,label"], 'no column is called "text"; it has id, body, label. .* text: COLUMN'),
        (
            ["text,stars,id"],
            'no column is called "label"; it has text, stars, id. .* label: COLUMN',
        ),
        (["Review_ID,label"], 'no column is called "text"'),
        (["fine film,1", "dull,0"], "If that row is data, name the columns"),
        (["text,text,label"], 'more than one column is called "text"'),
        (
            ["text,label", '"a\nb",1', "", "c, d,1"],
            "row 4: it has 3 cells, but the header has 2",
        ),
        (["text,label", "a"], "row 2: it has 1 cell,"),
        (["text,label", "a,1", '"b,1', "c,0"], "row 3: a cell opens with a quote"),
        (["text,label", '"b,1', '"c",0'], "row 2: a cell opens with a quote"),
        (["text,label", "a\rb,1"], "row 2: a cell holds a carriage return"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(tmp_path, lines, message):
    with pytest.raises(InputError, match=f"a.csv.*{message}"):
        labelled(write_lines(tmp_path / "a.csv", lines))


@given(
    st.lists(st.tuples(st.text('a,"\n é', max_size=8), st.sampled_from("01")), max_size=9),
    st.sampled_from([("a.csv", ","), ("a.tsv", "\t")]),
    st.integers(1, 40),
)
def test_rows_do_not_depend_on_where_a_table_is_cut(tmp_path_factory, rows, kind, size):
    path = tmp_path_factory.getbasetemp() / kind[0]
    write_csv(path, [("text", "label"), *rows], delimiter=kind[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipelines.dataset.PIECE_BYTES", size)
        assert labelled(path) == rows
