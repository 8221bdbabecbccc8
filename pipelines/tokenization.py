"""A tokenizer as the data tasks need it: light to ship, and strict about special tokens in text."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Self

import numpy as np
import tokenizers

from pipelines.ragged import Ragged
from pipelines.special_tokens import SpecialTokens, current_choice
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
    chat_template: str = ""
    splits_markers: bool = False  # as stock transformers does under `split_special_tokens`
    opens_every_piece: bool = True  # whether `opening` comes before each piece of a document
    special_tokens: SpecialTokens = field(default_factory=current_choice)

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

    @property
    def digest(self) -> str:
        """A name for all that decides the ids of a text."""
        recognized = self.recognized
        return digest(self._digest, recognized) if recognized else self._digest

    @cached_property
    def _digest(self) -> str:
        return digest(self.definition, self.special_ids)

    @property
    def recognized(self) -> tuple[int, ...]:
        """The special ids that the text which is now being read may spell."""
        choice = current_choice(self.special_tokens)
        if choice == "none":
            return ()
        return self.special_ids if choice == "all" else self.markers

    @cached_property
    def markers(self) -> tuple[int, ...]:
        """The special ids that neither mask, pad nor frame a text, and the chat template's."""
        if self.splits_markers:
            return ()
        reserved: set[int | None] = {*self.opening, *self.closing}
        reserved |= {self.roles.get(role) for role in ("mask", "pad", "unk", "bos", "eos")}
        reserved |= {token for token, _ in self.pair_layout()}
        if "eos" not in self.roles:
            reserved.add(self.roles.get("sep"))

        in_template = set()
        for role, token in self.roles.items():
            if re.search(rf"\b{role}_token\b", self.chat_template):
                in_template.add(token)
        for token, added in _parse(self.definition).get_added_tokens_decoder().items():
            if added.content in self.chat_template:
                in_template.add(token)
        return tuple(one for one in self.special_ids if one in in_template or one not in reserved)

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
        """Return the ids of the texts alone, without the opening and closing ones.

        The texts may spell the special tokens in `recognize`, besides those of their source.
        """
        recognize = tuple(sorted({*recognize, *self.recognized}))
        if not _may_spell(texts, self.definition, recognize):
            recognize = ()  # Without special tokens to look for, the memo cuts a text more finely.
        if memo := _memo(self.definition, self.special_ids, recognize):
            return memo.encode(texts)
        encoded = self._backend(recognize).encode_batch_fast(texts, add_special_tokens=False)
        return Ragged.from_lists([encoding.ids for encoding in encoded])

    def encode_words(self, texts: Sequence[str]) -> tuple[Ragged, Ragged]:
        """The ids, and for each whether it starts a word."""
        encoded = self._backend(self.recognized).encode_batch(texts, add_special_tokens=False)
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

    def _backend(self, recognize: tuple[int, ...]) -> tokenizers.Tokenizer:
        return _text_only(self.definition, self.special_ids, recognize)


@lru_cache(maxsize=2)
def _parse(definition: str) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(definition)


def _may_spell(texts: Sequence[str], definition: str, ids: tuple[int, ...]) -> bool:
    if not ids:
        return False
    joined = "".join(texts)
    return any(start in joined for start in _starts(definition, ids))


@lru_cache(maxsize=4)
def _starts(definition: str, ids: tuple[int, ...]) -> set[str]:
    """Return the first characters of those tokens, or none of one that has other spellings."""
    backend = _parse(definition)
    if not isinstance(backend.model, tokenizers.models.BPE):
        return {""}  # Other models look words up in their vocabulary after they are normalized.
    added = backend.get_added_tokens_decoder()
    starts = set()
    for token in map(added.get, ids):
        is_literal = token and not token.normalized
        starts.add(token.content[:2] if is_literal else "")
    return starts


@lru_cache(maxsize=4)
def _memo(
    definition: str, special_ids: tuple[int, ...], recognize: tuple[int, ...]
) -> WordMemo | None:
    is_exact = reads_words_alone(json.loads(definition))
    return WordMemo(_text_only(definition, special_ids, recognize)) if is_exact else None


@lru_cache(maxsize=4)
def _text_only(
    definition: str, special_ids: tuple[int, ...], recognize: tuple[int, ...]
) -> tokenizers.Tokenizer:
    """A backend with the same ids, in which text spells no special token but `recognize`."""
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
