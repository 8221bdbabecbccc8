"""Tokenizers built from a list of tokens: a `dict.txt`, a `vocab.txt`, or a trained vocabulary."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from pipelines.dictionaries import read_dictionary
from pipelines.errors import InputError
from pipelines.sources.synthetic import vocabulary
from pipelines.tokenization import BERT_TOKENS, FAIRSEQ_TOKENS

_MARKER = re.compile(r"\[.+\]|<.+>")
_IMPLIED = {role: FAIRSEQ_TOKENS[role] for role in ("cls", "pad", "sep", "unk")}


def from_dictionary(path: Path) -> tokenizers.Tokenizer:
    """BERT's WordPiece if the file lists [UNK]; otherwise whole words, as in fairseq."""
    dictionary = read_dictionary(path, implied=list(_IMPLIED.values()))
    tokens = dictionary.tokens
    if dictionary.has_implied:
        return _whole_words(tokens, FAIRSEQ_TOKENS)
    if BERT_TOKENS["unk"] in tokens:
        words = (token for token in tokens if not _MARKER.fullmatch(token))
        return wordpiece(tokens, lowercase=not any(re.search("[A-Z]", word) for word in words))
    if not dictionary.has_counts and any(re.fullmatch(r"##\w+", token) for token in tokens):
        raise InputError(f"{path} holds ##word pieces but no [UNK]. Add a line with [UNK].")
    if FAIRSEQ_TOKENS["unk"] not in tokens:
        tokens = [token for token in _IMPLIED.values() if token not in tokens] + tokens
    return _whole_words(tokens, FAIRSEQ_TOKENS)


def for_synthetic(words: int) -> tokenizers.Tokenizer:
    """fairseq's four special tokens, and words up to a multiple of 8, which suits a GPU."""
    size = -(-(words + len(_IMPLIED)) // 8) * 8
    return _whole_words([*_IMPLIED.values(), *vocabulary(size - len(_IMPLIED))], _IMPLIED)


def _whole_words(tokens: Sequence[str], special: Mapping[str, str]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.WordLevel(_number(tokens, special), special["unk"]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return with_special_tokens(backend, special)


def wordpiece(tokens: Sequence[str], *, lowercase: bool) -> tokenizers.Tokenizer:
    ids = _number(tokens, BERT_TOKENS)
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=BERT_TOKENS["unk"]))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return with_special_tokens(backend, BERT_TOKENS)


def with_special_tokens(
    backend: tokenizers.Tokenizer, names: Mapping[str, str]
) -> tokenizers.Tokenizer:
    # A mask takes the space before it, as the word that it stands for would.
    backend.add_special_tokens(
        [AddedToken(token, special=True, lstrip=role == "mask") for role, token in names.items()]
    )
    add_frame(backend, names["cls"], names["sep"])
    return backend


def add_frame(backend: tokenizers.Tokenizer, opening: str, closing: str) -> None:
    backend.post_processor = processors.TemplateProcessing(
        single=f"{opening} $A {closing}",
        pair=f"{opening} $A {closing} $B:1 {closing}:1",
        special_tokens=[(token, backend.token_to_id(token)) for token in (opening, closing)],
    )


def _number(tokens: Sequence[str], special: Mapping[str, str]) -> dict[str, int]:
    """Ids by place in the list. Missing special tokens go last, so that no id moves."""
    return {token: i for i, token in enumerate(dict.fromkeys([*tokens, *special.values()]))}
