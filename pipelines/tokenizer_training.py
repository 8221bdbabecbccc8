"""Training a tokenizer on the corpus, so that the same text always gives the same one."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, Self

import tokenizers
from pydantic import Field, model_validator
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from pipelines.section import Section, bad_key
from pipelines.tokenization import BERT_TOKENS, FAIRSEQ_TOKENS
from pipelines.vocabularies import with_special_tokens, wordpiece

# The trainers take time by the square of a word's length, so they see a longer one in parts.
_LONGEST_TRAINED_WORD = 256


class TrainedTokenizer(Section):
    train: Literal["wordpiece", "bpe"]
    """The kind to train on `data.train`."""
    size: int = Field(8192, ge=16, le=1 << 20)
    """Its number of tokens."""
    lowercase: bool | None = None
    """By default WordPiece lowercases, except in translation, and BPE does not."""

    @model_validator(mode="after")
    def _holds_every_byte(self) -> Self:
        if self.train == "bpe" and self.size < (least := 256 + len(FAIRSEQ_TOKENS)):
            raise bad_key("size", f"BPE has a token for every byte, so it needs at least {least}.")
        return self

    def fit(self, texts: Sequence[str]) -> tokenizers.Tokenizer:
        if self.train == "bpe":
            return _fit_bpe(texts, self.size, self.lowercase is True)
        return _fit_wordpiece(texts, self.size, self.lowercase is not False)


def _fit_bpe(texts: Sequence[str], size: int, lowercase: bool) -> tokenizers.Tokenizer:
    """Byte-level, as RoBERTa's, so no text is unknown."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Lowercase() if lowercase else None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(FAIRSEQ_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    _train(backend, texts, trainer)
    return with_special_tokens(backend, FAIRSEQ_TOKENS)


def _fit_wordpiece(texts: Sequence[str], size: int, lowercase: bool) -> tokenizers.Tokenizer:
    # The trainer breaks ties between merges by token id, and both trims the alphabet and numbers
    # the ##characters in hash-table order. Handing it those tokens ready-made makes it repeatable.
    backend = wordpiece([], lowercase=lowercase)
    reserved = [*BERT_TOKENS.values(), *_alphabet(backend, texts, (size - len(BERT_TOKENS)))]
    characters = [token for token in reserved if len(token) == 1]
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=reserved,
        initial_alphabet=characters,
        limit_alphabet=len(characters),
        show_progress=False,
    )
    _train(backend, texts, trainer)
    vocabulary = backend.get_vocab(with_added_tokens=False)
    return wordpiece(sorted(vocabulary, key=vocabulary.__getitem__), lowercase=lowercase)


def _train(backend: tokenizers.Tokenizer, texts: Sequence[str], trainer: trainers.Trainer) -> None:
    into_words = backend.pre_tokenizer
    into_parts = pre_tokenizers.FixedLength(_LONGEST_TRAINED_WORD)
    backend.pre_tokenizer = pre_tokenizers.Sequence([into_words, into_parts])
    backend.train_from_iterator(texts, trainer)
    backend.pre_tokenizer = into_words


def _alphabet(backend: tokenizers.Tokenizer, texts: Sequence[str], room: int) -> list[str]:
    """The commonest characters, with a ## form for those that can continue a word."""
    written: Counter[str] = Counter()
    for text in texts:
        written.update(text)
    counts: Counter[str] = Counter()
    for character, count in written.items():
        for normal in "".join(backend.normalizer.normalize_str(character).split()):
            counts[normal] += count

    tokens: list[str] = []
    for character in sorted(counts, key=lambda c: (-counts[c], c)):
        words = backend.pre_tokenizer.pre_tokenize_str(
            backend.normalizer.normalize_str(f"a{character}")
        )
        forms = [character, f"##{character}"] if len(words) == 1 else [character]
        if len(tokens) + len(forms) > room:
            break
        tokens += forms
    return tokens
