"""Tokenizing each distinct word once, for the tokenizers that give the same ids that way.

A text is cut before each space that has no white space on either side, and for most tokenizers
also where ASCII punctuation meets a letter or a digit. So a *word* here keeps its leading space,
and runs of white space stay whole inside one.
"""

import json
import re
import string
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers

from pipelines.ragged import Ragged

MAX_MEMO_BYTES = 64 << 20
_ENTRY_BYTES = 150  # Python's, beyond the word and its ids

# By pre-tokenizer, the normalizers that cannot move its cuts.
_NORMALIZERS = {
    "BertPreTokenizer": (None, "BertNormalizer", "Lowercase", "NFC"),
    "WhitespaceSplit": (None, "BertNormalizer", "Lowercase", "NFC"),
    "ByteLevel": (None, "Lowercase", "NFC"),
}
_SPACES = [chr(code).encode() for code in range(0x3001) if chr(code).isspace() or code == 0x180E]


def _in_a_space(place: int) -> np.ndarray:
    return np.isin(np.arange(256), [space[place] for space in _SPACES])


_MAY_OPEN_A_SPACE, _MAY_CLOSE_A_SPACE = _in_a_space(0), _in_a_space(-1)
# By byte. The apostrophe is neither, as GPT-2 reads 's as one.
_KINDS = np.zeros(256, np.uint8)
_KINDS[list((string.ascii_letters + string.digits).encode())] = _LETTER = 1
_KINDS[list(string.punctuation.replace("'", "").encode())] = _PUNCTUATION = 2


def reads_words_alone(parts: Mapping[str, Any]) -> bool:
    """Whether no rule of this tokenizer.json can reach across a cut."""
    splitter, normalizer = parts["pre_tokenizer"] or {}, parts["normalizer"] or {}
    return (
        normalizer.get("type") in _NORMALIZERS.get(splitter.get("type", ""), ())
        and splitter.get("use_regex", True)
        and all(map(_stays_in_a_word, parts["added_tokens"]))
    )


def _stays_in_a_word(token: Mapping[str, Any]) -> bool:
    """ModernBERT has tokens for runs of spaces, which are never cut."""
    pattern = r"[!-~]+| {2,}" if token["normalized"] else r"\S+| {2,}"
    is_plain = not (token["rstrip"] or token["single_word"])
    return is_plain and bool(re.fullmatch(pattern, token["content"]))


def _splits_at_punctuation(parts: Mapping[str, Any]) -> bool:
    """Special tokens do not count, as no text can spell one."""
    splitter, added = parts["pre_tokenizer"], parts["added_tokens"]
    return (
        splitter["type"] != "WhitespaceSplit"
        and not splitter.get("add_prefix_space")
        and all(token["special"] or token["content"].isspace() for token in added)
    )


class WordMemo:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._ids, self._bytes = backend, dict[str, bytes](), 0
        self._at_punctuation = backend.encode_special_tokens and _splits_at_punctuation(
            json.loads(backend.to_str())
        )

    def encode(self, texts: Sequence[str]) -> Ragged:
        words, firsts = _cut(pa.array(texts, pa.large_string()), self._at_punctuation)
        distinct = words.dictionary_encode()
        ids = self._look_up(distinct.dictionary.to_pylist()).take(distinct.indices.to_numpy())
        return Ragged(ids.values, ids.offsets[firsts])

    def _look_up(self, words: list[str]) -> Ragged:
        if self._bytes > MAX_MEMO_BYTES:
            self._ids, self._bytes = {}, 0
        known = self._ids
        new = [word for word in words if word not in known]
        encoded = self._backend.encode_batch_fast(new, add_special_tokens=False)
        for word, encoding in zip(new, encoded, strict=True):
            known[word] = ids = array("i", encoding.ids).tobytes()
            self._bytes += len(word) + len(ids) + _ENTRY_BYTES
        found = [known[word] for word in words]
        lengths = np.fromiter(map(len, found), np.int64, len(found)) // 4
        return Ragged.from_lengths(np.frombuffer(b"".join(found), np.int32), lengths)


def _cut(
    texts: pa.LargeStringArray, at_punctuation: bool
) -> tuple[pa.LargeStringArray, np.ndarray]:
    """The words, on the texts' own memory; and the number of each text's first, and of all."""
    _, offsets, content = texts.buffers()
    starts = np.frombuffer(offsets, np.int64, len(texts) + 1)
    raw = np.frombuffer(content, np.uint8, starts[-1])
    spaces = np.flatnonzero(raw[1:-1] == ord(" ")) + 1
    is_cut = np.zeros(len(raw) + 1, bool)
    if at_punctuation:
        kinds = _KINDS[raw]
        is_cut[1:-1] = kinds[:-1] + kinds[1:] == _LETTER + _PUNCTUATION
    is_cut[spaces] = ~(_MAY_CLOSE_A_SPACE[raw[spaces - 1]] | _MAY_OPEN_A_SPACE[raw[spaces + 1]])
    is_cut[starts] = True
    cuts = np.flatnonzero(is_cut)
    words = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), content)
    return words, np.searchsorted(cuts, starts)
