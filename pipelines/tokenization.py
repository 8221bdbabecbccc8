"""A tokenizer as the data tasks need it: light to ship, and with users' text kept as text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Self

import numpy as np
import tokenizers

from pipelines.ragged import Ragged
from pipelines.storage import digest
from pipelines.word_memo import WordMemo, reads_words_alone

BERT_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
FAIRSEQ_TOKENS = {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>", "mask": "<mask>"}


@dataclass(frozen=True)
class Tokenizer:
    definition: str  # the text of a tokenizer.json
    size: int
    roles: Mapping[str, int]  # the ids of "mask", "pad", "unk" and so on, where they exist
    special_ids: tuple[int, ...]
    opening: tuple[int, ...]  # the special ids before a text
    closing: tuple[int, ...]  # and after it

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, roles: Mapping[str, int]) -> Self:
        # Published files may ask for truncation, padding or BPE dropout. Each would alter the data.
        parts = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
        if "dropout" in parts["model"]:
            parts["model"]["dropout"] = None
        definition = json.dumps(parts, sort_keys=True)
        special = {token["id"] for token in parts["added_tokens"] if token["special"]}
        probe = tokenizers.Tokenizer.from_str(definition).encode("a")
        text = np.flatnonzero(np.equal(probe.special_tokens_mask, 0))
        opening, closing = probe.ids[: text[0]], probe.ids[text[-1] + 1 :]
        return cls(
            definition,
            size=max(backend.get_vocab().values()) + 1,
            roles=dict(roles),
            special_ids=tuple(sorted({*special, *roles.values(), *opening, *closing})),
            opening=tuple(opening),
            closing=tuple(closing),
        )

    @cached_property
    def digest(self) -> str:
        return digest(self.definition, self.special_ids)

    @property
    def end(self) -> int:
        """The id with which a decoder ends a text. Raises KeyError if there is none."""
        return self.roles["eos" if "eos" in self.roles else "sep"]

    @cached_property
    def is_special(self) -> np.ndarray:
        return np.isin(np.arange(self.size), self.special_ids)

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        return np.flatnonzero(~self.is_special)

    def encode(self, texts: Sequence[str], *, recognize: tuple[int, ...] = ()) -> Ragged:
        """The ids of the texts alone. Only the special tokens in `recognize` are read as such."""
        if not recognize and (memo := _memo(self.definition, self.special_ids)):
            return memo.encode(texts)
        encoded = self._backend(recognize).encode_batch_fast(texts, add_special_tokens=False)
        return Ragged.from_lists([encoding.ids for encoding in encoded])

    def encode_words(self, texts: Sequence[str]) -> tuple[Ragged, Ragged]:
        """The ids, and for each whether it starts a word."""
        encoded = self._backend().encode_batch(texts, add_special_tokens=False)
        words = Ragged.from_lists([encoding.word_ids for encoding in encoded])
        starts = (words.positions == 0) | (words.values != np.roll(words.values, 1))
        return Ragged.from_lists([encoding.ids for encoding in encoded]), words.with_values(starts)

    def room(self, length: int) -> int:
        """How many tokens of text fit in `length`, between the opening and closing ones."""
        return length - len(self.opening) - len(self.closing)

    def count_unknown(self, ids: np.ndarray) -> int:
        """GPT-2 knows every text, and lists its end-of-text token as the unknown one."""
        unknown = self.roles.get("unk", -1)
        return 0 if unknown == self.roles.get("eos") else int(np.count_nonzero(ids == unknown))

    def pair_layout(self) -> list[tuple[int | None, int]]:
        """The id and token type of each token of a pair, with None for each of the two texts."""
        probe = _parse(self.definition).encode("a", "a")
        tokens = zip(probe.ids, probe.type_ids, probe.sequence_ids, strict=True)
        layout: list[tuple[int | None, int]] = []
        for (text, kind), run in groupby(tokens, lambda token: (token[2], token[1])):
            layout += [(token[0], kind) for token in run] if text is None else [(None, kind)]
        return layout

    def decode(self, ids: Sequence[int]) -> str:
        return str(_parse(self.definition).decode(ids, skip_special_tokens=False))

    def _backend(self, recognize: tuple[int, ...] = ()) -> tokenizers.Tokenizer:
        return _text_only(self.definition, self.special_ids, recognize)


@lru_cache(maxsize=2)
def _parse(definition: str) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(definition)


@lru_cache(maxsize=2)
def _memo(definition: str, special_ids: tuple[int, ...]) -> WordMemo | None:
    is_exact = reads_words_alone(json.loads(definition))
    return WordMemo(_text_only(definition, special_ids, ())) if is_exact else None


@lru_cache(maxsize=4)
def _text_only(
    definition: str, special_ids: tuple[int, ...], recognize: tuple[int, ...]
) -> tokenizers.Tokenizer:
    """A backend with the same ids, in which no text can spell a special token."""
    parts = json.loads(definition)
    hidden = set(special_ids) - set(recognize)
    for token in parts["added_tokens"]:
        token["special"] = token["id"] in hidden

    # `encode_special_tokens` only stops the search for added tokens. A model that looks whole
    # words up would still find "</s>" in its own vocabulary, so there it gets another spelling.
    model = parts["model"]

    def respell(token: str, token_id: int) -> str:
        return f" {token}" if token_id in hidden and token != model.get("unk_token") else token

    if model["type"] == "Unigram":
        model["vocab"] = [[respell(t, i), score] for i, (t, score) in enumerate(model["vocab"])]
    elif model["type"] != "BPE":
        model["vocab"] = {respell(token, i): i for token, i in model["vocab"].items()}
    if model["type"] != "BPE":
        for token in parts["added_tokens"]:
            token["content"] = respell(token["content"], token["id"])

    backend = tokenizers.Tokenizer.from_str(json.dumps(parts))
    backend.encode_special_tokens = True
    return backend
