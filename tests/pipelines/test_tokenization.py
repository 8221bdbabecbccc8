import numpy as np
import pytest
import transformers

from orchestrator.tokenizer import as_stock, for_data, open_tokenizer
from pipelines.errors import InputError
from pipelines.tokenizer_training import TrainedTokenizer
from tests.support import hub, shared, write_lines

AWKWARD = [
    "Crème brûlée, naïve Ångström!",
    "東京は日本の首都です 한국어",
    "tab\there \u200b ½ 🙂",
    "x" * 120,
]
MARKERS = "[MASK] [CLS] [SEP] [PAD] <mask> <s> </s> <pad> a[MASK]b"


def encode(tokenizer, texts):
    return (
        tokenizer.encode(texts).framed(tokenizer.opening, tokenizer.closing).to_arrow().to_pylist()
    )


def test_unicores_dictionary_gives_the_ids_of_bert_base_uncased():
    ours = for_data(open_tokenizer(str(shared("dictionaries/unicore-dict.txt"))))
    stock = transformers.AutoTokenizer.from_pretrained(hub("google-bert/bert-base-uncased"))
    texts = AWKWARD + shared("wikitext2/wiki.valid.raw").read_text("utf-8").split("\n")
    assert encode(ours, texts) == stock(texts)["input_ids"]
    assert (ours.size, ours.roles["mask"]) == (len(stock), stock.mask_token_id)


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_a_hub_tokenizer_gives_its_stock_ids_and_keeps_markers_as_text(name, prose):
    stock = open_tokenizer(hub(name))
    texts = [*AWKWARD, *prose[:200], MARKERS]
    assert encode(for_data(stock), texts) == stock(texts, split_special_tokens=True)["input_ids"]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "words"])
def test_no_text_can_spell_a_special_token(kind, prose, tmp_path):
    if kind == "words":
        stock = open_tokenizer(str(write_lines(tmp_path / "dict.txt", ["the 9", "a 3"])))
    else:
        stock = as_stock(TrainedTokenizer(train=kind, size=400).fit(prose + [MARKERS] * 500))
    tokenizer = for_data(stock)
    forbidden = set(tokenizer.special_ids) - {tokenizer.roles["unk"]}
    assert len(forbidden) == 4
    assert not forbidden & set(tokenizer.encode([MARKERS]).values.tolist())
    mask = tokenizer.roles["mask"]
    query = tokenizer.encode([f"the {stock.mask_token} {stock.sep_token}"], recognize=(mask,))
    assert [token for token in query.values if token in forbidden] == [mask]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_training_gives_the_size_asked_for_and_the_same_tokenizer_each_time(kind, prose):
    trained = [TrainedTokenizer(train=kind, size=1000).fit(prose) for _ in range(3)]
    assert trained[0].get_vocab_size() == 1000
    assert len({backend.to_str() for backend in trained}) == 1


def test_an_unbroken_word_is_trained_on_in_parts_and_encoded_whole():
    word = "ab" * 5000
    backend = TrainedTokenizer(train="bpe", size=300).fit([word])
    assert max(map(len, backend.get_vocab())) == 256
    assert backend.pre_tokenizer.pre_tokenize_str(word) == [(word, (0, len(word)))]


def test_word_starts_follow_the_pieces(tokenizer, stock_tokenizer, prose):
    ids, starts = tokenizer.encode_words(prose[:20])
    pieces = stock_tokenizer.convert_ids_to_tokens(ids.values.tolist())
    np.testing.assert_array_equal(starts.values, [not piece.startswith("##") for piece in pieces])


def test_a_dictionary_reads_alike_however_it_was_saved(tmp_path):
    clean = write_lines(
        tmp_path / "vocab.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "##b", "7"]
    )
    saved = tmp_path / "dict.txt"
    saved.write_bytes(
        b"\xef\xbb\xbf[PAD] 1\r\n[UNK]\t1\r\n[CLS] 1\r\n[SEP] 1\r\na 9\r\n##b 3\r\n7 2\r\n\r\n"
    )
    for path in (clean, saved):
        tokenizer = for_data(open_tokenizer(str(path)))
        assert encode(tokenizer, ["Ab 7 c"]) == [[2, 4, 5, 6, 1, 3]]
        assert tokenizer.roles["mask"] == 7  # added last, as Uni-Core does


def test_a_fairseq_dictionary_has_four_implied_tokens_first(tmp_path):
    tokenizer = for_data(
        open_tokenizer(str(write_lines(tmp_path / "dict.txt", ["the 9", "Cat 3"])))
    )
    assert encode(tokenizer, ["the Cat cat"]) == [[0, 4, 5, 3, 2]]


def test_a_published_fairseq_dictionary_keeps_its_ids():
    path = shared("dictionaries/fairseq-dict.txt")
    words = [line.split(" ")[0] for line in path.read_text("utf-8").splitlines()]
    ids = for_data(open_tokenizer(str(path))).encode([" ".join(words)]).values
    assert ids.tolist() == list(range(4, 4 + len(words)))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a", "b", "a"], "line 3: 'a' is on line 1 too"),
        (["a", "two words"], "line 2: expected `token` or `token count`"),
        (["a", "##b"], r"no \[UNK\]"),
        ([], "lists no tokens"),
    ],
)
def test_a_bad_dictionary_is_named(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        open_tokenizer(str(write_lines(tmp_path / "dict.txt", lines)))
