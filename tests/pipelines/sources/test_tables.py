import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.errors import InputError
from tests.support import dataset, labelled, texts

ROWS = [f"row {number}" for number in range(50)] + [""]


def write_ipc(opener):
    def write(table, path):
        with opener(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=7)

    return write


WRITERS = {
    "a.parquet": lambda table, path: pq.write_table(table, path, row_group_size=7),
    "file.arrow": write_ipc(pa.ipc.new_file),
    "stream.arrow": write_ipc(pa.ipc.new_stream),
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    def write(**columns):
        WRITERS[request.param](pa.table(columns), path := tmp_path / request.param)
        return path

    return write


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())]
)
def test_a_table_gives_its_text_column_however_it_is_cut(write, kind, monkeypatch):
    path = write(number=range(len(ROWS)), body=pa.array([*ROWS[:-1], None], kind))
    assert texts(path, text="body") == ROWS
    monkeypatch.setattr("pipelines.dataset.PIECE_BYTES", 20)
    data = dataset(path, text="body")
    assert len(data.cut(data.files[0])) > 1
    assert texts(path, text="body") == ROWS


def test_a_missing_column_is_named_with_those_there_are(write):
    with pytest.raises(InputError, match='no column is called "text"; it has title, body'):
        texts(write(title=["a"], body=["b"]))


def test_a_column_of_numbers_is_refused(write):
    with pytest.raises(InputError, match="it holds int64, not text"):
        texts(write(text=[1]))


@pytest.mark.parametrize("labels", [[0, 1], [0.0, 1.0], ["0", "1"]])
def test_labels_may_be_numbers(write, labels):
    assert labelled(write(label=labels, review=["a", "b"], __index_level_0__=[5, 2])) == [
        ("a", "0"),
        ("b", "1"),
    ]


def test_a_truncated_table_is_an_error_and_not_a_shorter_corpus(write):
    path = write(text=ROWS)
    path.write_bytes(path.read_bytes()[:-101])
    with pytest.raises(InputError, match="is not a whole"):
        texts(path)


@pytest.mark.parametrize("counts", [(9, 9), (50, 3), (3, 50), (7, 14), (9, 0), (9, 9, 9)])
def test_tables_that_are_joined_end_to_end_are_refused(write, counts):
    parts = [write(text=pa.array(ROWS[:count], pa.string())).read_bytes() for count in counts]
    (path := write(text=ROWS)).write_bytes(b"".join(parts))
    with pytest.raises(InputError, match=r"joined end to end|does not end where the file does"):
        texts(path)


@pytest.mark.parametrize("options", [{}, {"write_page_index": True}, {"use_dictionary": False}])
def test_parquet_is_joined_only_where_a_footer_ends(tmp_path, options):
    rows, path = ["PAR1PAR1 is text", "and so is PAR1PAR1"] * 50, tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": rows}), path, 7, compression="none", **options)
    assert texts(path) == rows
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(InputError, match="joined end to end"):
        texts(path)
