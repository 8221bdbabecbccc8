"""When two records count as copies of each other."""

import re
import unicodedata

from pipelines.sources.records import Records

_ASCII_SPACES = bytes([*range(1, 33), 127])  # with the control characters, which tokenizers drop
# Accents, and the characters that have no width or only break a line.
_UNSEEN = re.compile("[\u0300-\u036f\x80-\x9f\xad\u200b-\u200f\u2028\u2029\u2060\ufeff]")


def exact_texts(records: Records) -> list[bytes]:
    """Return each record's text, without its outer spaces."""
    return ["\n".join(row).strip().encode() for row in zip(*records.texts, strict=True)]


def normalized_texts(records: Records) -> list[bytes]:
    """Return each record's text without letter case, accents or spaces, as a tokenizer may see it.

    The texts of a pair have a NUL between them.
    """
    return [_normalized("\0".join(row)) for row in zip(*records.texts, strict=True)]


def _normalized(text: str) -> bytes:
    if not text.isascii():
        text = _UNSEEN.sub("", unicodedata.normalize("NFKD", text).casefold())
    return text.encode().lower().translate(None, _ASCII_SPACES)
