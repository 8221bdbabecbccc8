"""sacrebleu's scores for a validation set's translations, and a sample of them."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from sacrebleu.metrics import BLEU, CHRF

_SAMPLES = 50


class Translated(NamedTuple):
    source: str
    reference: str
    translation: str


def scores(rows: Sequence[Translated], tokenize: str) -> dict[str, float]:
    metrics = _metrics([row.reference for row in rows], tokenize)
    translations = [row.translation for row in rows]
    return {name: one.corpus_score(translations, None).score for name, one in metrics.items()}


def signatures(tokenize: str) -> dict[str, str]:
    return {name: str(one.get_signature()) for name, one in _metrics([""], tokenize).items()}


def sample(rows: Sequence[Translated]) -> list[Translated]:
    """Chosen by their sources, so every run on the same data shows the same sentences."""
    return sorted(rows, key=lambda row: (zlib.crc32(row.source.encode()), row))[:_SAMPLES]


def _metrics(references: list[str], tokenize: str) -> dict[str, Any]:
    # Without `force`, sacrebleu logs a warning at each evaluation of tokenized text.
    bleu = BLEU(tokenize=tokenize, force=True, references=[references])
    return {"bleu": bleu, "chrf": CHRF(references=[references])}
