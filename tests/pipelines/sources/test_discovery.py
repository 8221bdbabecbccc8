import pytest

from pipelines.errors import InputError
from tests.support import texts, write_lines


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "corpus [2024] é"
    for name in ["b.txt", "a.txt", "deep/c.txt", ".DS_Store", "_SUCCESS"]:
        write_lines(folder / name, [name])
    return folder


def test_folders_and_globs_give_their_data_files_in_order_of_name(folder):
    assert texts(folder) == texts(folder / "**" / "*.txt") == ["a.txt", "b.txt", "deep/c.txt"]
    assert texts(folder / "*.txt") == ["a.txt", "b.txt"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.text", "does not exist. Did you mean a.txt"), ("*.jsonl", "no file matches")],
)
def test_a_source_with_no_file_is_refused(folder, name, message):
    with pytest.raises(InputError, match=message):
        texts(folder / name)


def test_a_folder_of_mixed_formats_is_refused(folder):
    write_lines(folder / "d.jsonl", ['{"text": "d"}'])
    with pytest.raises(InputError, match="mixes text"):
        texts(folder)


@pytest.mark.parametrize("name", ["a.xlsx", "a.tar.gz", "a.ZIP"])
def test_a_format_that_is_not_supported_is_not_taken_for_text(tmp_path, name):
    with pytest.raises(InputError, match="files cannot be read"):
        texts(write_lines(tmp_path / name, ["a,b"]))
