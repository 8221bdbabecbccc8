import pytest

from orchestrator.tokenizer import for_data, open_tokenizer
from pipelines.errors import InputError
from tests.support import case, lines_of, write_lines


def fairseq_ids(lines):
    """The steps of fairseq's `Dictionary.add_from_file` and `add_symbol`."""
    symbols = ["<s>", "<pad>", "</s>", "<unk>"]
    indices = {symbol: index for index, symbol in enumerate(symbols)}
    for line in lines:
        word, field = line.rstrip().rsplit(" ", 1)
        if field == "#fairseq:overwrite":
            word, field = word.rsplit(" ", 1)
        else:
            assert word not in indices
        int(field)
        indices[word] = len(symbols)
        symbols.append(word)
    return indices, len(symbols)


def assert_has_fairseqs_ids(path):
    indices, size = fairseq_ids(lines_of(path))
    words = [word for word in indices if word.split() == [word] and word[0] != "<"]
    tokenizer = for_data(open_tokenizer(str(path)))
    assert tokenizer.encode(words).values.tolist() == [indices[word] for word in words]
    assert tokenizer.encode(["unlisted"]).values.tolist() == [3]
    assert (tokenizer.opening, tokenizer.closing, tokenizer.roles["pad"]) == ((0,), (2,), 1)
    assert tokenizer.roles["mask"] == size


def test_overwritten_special_tokens_take_an_id_each(tmp_path):
    assert_has_fairseqs_ids(case("fairseq-overwrite", tmp_path) / "dict.txt")


@pytest.mark.parametrize(
    "odd",
    [
        "a 2 #fairseq:overwrite",
        "z 2 #fairseq:overwrite",
        "two words 3",
        "x -1",
        "x\ty 4",
        "##tag 2",
        "\u00a0 6",
        "\u3000 6",
        "  5",
        " 5",
        "x 1_000 ",
    ],
)
def test_every_line_that_fairseq_reads_has_its_id(tmp_path, odd):
    assert_has_fairseqs_ids(write_lines(tmp_path / "dict.txt", ["a 9", "5 8", odd, "b 1"]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a 2", "line 3: 'a' is on line 2 too.* end it with #fairseq:overwrite"),
        ("<s> 2", "line 3: fairseq adds <s> by itself"),
        ("c", "line 3: expected `token count`"),
    ],
)
def test_a_line_that_fairseq_refuses_is_named(tmp_path, line, message):
    path = write_lines(tmp_path / "dict.txt", ["<unk> 1 #fairseq:overwrite", "a 9", line, "b 1"])
    with pytest.raises(InputError, match=message):
        open_tokenizer(str(path))
