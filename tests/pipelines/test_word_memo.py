import json
from functools import cache

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers, pre_tokenizers

from jobs.python_help import paragraphs
from orchestrator.tokenizer import open_tokenizer
from pipelines import word_memo
from pipelines.tokenization import Tokenizer
from pipelines.tokenizer_training import TrainedTokenizer
from pipelines.word_memo import WordMemo, reads_words_alone
from tests.support import hub, shared

SPACES = [chr(code) for code in range(0x3001) if chr(code).isspace()]
PARTS = [
    *[" "] * 12,
    *["  ", "   ", "\n\n", *SPACES, "\u180e", "\u200b", "\ufeff", "\ufffd", "\x00", "\x07"],
    *[
        "the",
        "of",
        "a",
        "New",
        "York",
        "'s",
        "'",
        "12",
        "...",
        "_",
        "<",
        "\u0338",
        "|||ID|||",
        "<mask>",
        "[SEP]",
    ],
    *["\u0301", "e\u0301", "¨", "à", "ΟΔΟΣ", "İ", "да", "東", "한", "\u1100", "🙂", "x" * 101],
]
TEXTS = st.lists(
    st.lists(st.sampled_from(PARTS) | st.text(max_size=2), max_size=14).map("".join), max_size=5
)


def trained(kind, *added, **parts):
    backend = tokenizers.Tokenizer.from_str(_definition(kind))
    backend.add_tokens(list(added))
    for name, part in parts.items():
        setattr(backend, name, part)
    return backend


@cache
def _definition(kind):
    return TrainedTokenizer(train=kind, size=600).fit([*paragraphs(), "".join(PARTS) * 50]).to_str()


EXACT = {
    "bert": lambda: open_tokenizer(hub("google-bert/bert-base-uncased")).backend_tokenizer,
    "roberta": lambda: open_tokenizer(hub("FacebookAI/roberta-base")).backend_tokenizer,
    "wordpiece": lambda: trained("wordpiece", "|||ID|||"),
    "bpe": lambda: trained("bpe", "  ", normalizer=normalizers.NFC()),
    "words": lambda: trained(
        "wordpiece", pre_tokenizer=pre_tokenizers.WhitespaceSplit(), normalizer=normalizers.NFC()
    ),
    "as modernbert's": lambda: trained(
        "bpe",
        "  ",
        "   ",
        "mask",
        AddedToken("|||ID|||", lstrip=True),
        normalizer=normalizers.NFC(),
    ),
    "with a first space": lambda: trained(
        "bpe",
        pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True),
        normalizer=normalizers.Lowercase(),
    ),
}
INEXACT = {
    "a token of two words": lambda: trained("wordpiece", "New York"),
    "a token that takes the next space": lambda: trained("bpe", AddedToken("New", rstrip=True)),
    "a rule across words": lambda: trained("bpe", normalizer=normalizers.Replace("w Y", "_")),
    "a rule for the ends": lambda: trained("bpe", normalizer=normalizers.Strip()),
}


def stock_ids(backend, texts):
    return [encoding.ids for encoding in backend.encode_batch(texts, add_special_tokens=False)]


@pytest.mark.parametrize("make", EXACT.values(), ids=EXACT)
def test_the_short_cut_gives_the_stock_ids_for_any_text(make):
    backend = make()
    backend.encode_special_tokens = True
    assert reads_words_alone(json.loads(backend.to_str()))
    memo = WordMemo(backend)

    @settings(max_examples=300)
    @given(TEXTS)
    def check(texts):
        assert memo.encode(texts).to_arrow().to_pylist() == stock_ids(backend, texts)

    check()


@pytest.mark.parametrize("make", INEXACT.values(), ids=INEXACT)
def test_the_short_cut_is_not_taken_where_it_would_be_wrong(make):
    backend, texts = make(), ["in New York and the"]
    expected = stock_ids(backend, texts)
    assert WordMemo(backend).encode(texts).to_arrow().to_pylist() != expected
    assert Tokenizer.of(backend, {}).encode(texts).to_arrow().to_pylist() == expected


def test_a_full_memo_starts_anew_and_gives_the_same_ids(monkeypatch):
    monkeypatch.setattr(word_memo, "MAX_MEMO_BYTES", 100_000)
    memo = WordMemo(backend := EXACT["roberta"]())
    lines = shared("wikitext2/wiki.valid.raw").read_text("utf-8").split("\n")
    for start in range(0, 1000, 20):
        texts = lines[start : start + 20]
        assert memo.encode(texts).to_arrow().to_pylist() == stock_ids(backend, texts)
        assert len(memo._ids) < 2000
