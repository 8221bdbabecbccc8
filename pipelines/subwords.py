"""Text that another tool has cut into subwords: telling by its marks, and joining it again."""

import re
from collections.abc import Sequence
from typing import Literal

SubwordMarks = Literal["subword_nmt", "sentencepiece", "opennmt", "none"]

_SPACE = "\u2581"
_JOINER = "\uffed"
_CONTINUED = re.compile(r"[^\s@]@@ \S")
_LEAST_MARKED_WORDS = 0.001  # A large vocabulary cuts few words.
_LEAST_MARKED_TEXTS = 0.9  # SentencePiece marks every word.


def find_marks(texts: Sequence[str]) -> SubwordMarks:
    """Return the tool whose marks a sample of texts has."""
    texts = [text for text in texts if text.strip()]
    with_spaces = sum(f" {_SPACE}" in f" {text}" for text in texts)
    if with_spaces > _LEAST_MARKED_TEXTS * len(texts):
        return "sentencepiece"
    joined = "\n".join(texts)
    least = _LEAST_MARKED_WORDS * len(joined.split())
    if len(_CONTINUED.findall(joined)) > least:
        return "subword_nmt"
    return "opennmt" if joined.count(_JOINER) > least else "none"


def join_subwords(text: str, marks: SubwordMarks) -> str:
    """Return the words, as fairseq's --post-process gives them."""
    if marks == "subword_nmt":
        return f"{text} ".replace("@@ ", "").strip()
    if marks == "sentencepiece":
        return text.replace(" ", "").replace(_SPACE, " ").strip()
    if marks == "opennmt":
        return re.sub(f" ?{_JOINER} ?", "", text)
    return text


def join_reference(text: str, marks: SubwordMarks) -> str:
    """Return the words of a text that may be in words already."""
    is_in_words = marks == "sentencepiece" and _SPACE not in text
    return text if is_in_words else join_subwords(text, marks)
