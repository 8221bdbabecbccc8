"""The masked-language-model losses that token frequencies alone achieve."""

from collections.abc import Iterable

import numpy as np

from pipelines.cache import Corpus
from pipelines.masking import NO_TARGET, Masking, require_targets
from pipelines.ragged import Ragged
from pipelines.recipes import Examples

_COUNTED_BLOCKS = 256


def masked_baselines(
    masking: Masking, train: Corpus, valid: Iterable[Examples]
) -> dict[str, float]:
    """`unigram` sees nothing. `context_blind` sees the one token at the target's place.

    That token is often the answer, since masking leaves some targets as they are, and so a model
    can get well below the unigram loss without reading any context.
    """
    tokenizer = masking.tokenizer
    prior = _frequencies(train, tokenizer.is_special)
    kept, swapped = (
        masking.leave_unmasked_prob,
        masking.random_token_prob / len(tokenizer.ordinary_ids),
    )
    unigram = evidence = targets = 0.0
    for examples in valid:
        labels = Ragged.from_arrow(examples["labels"]).values
        seen = Ragged.from_arrow(examples["input_ids"]).values[labels != NO_TARGET]
        labels = labels[labels != NO_TARGET]
        targets += len(labels)
        unigram -= np.log(prior[labels]).sum()
        # Bayes: P(label | seen) = P(label) P(seen | label) / P(seen). A mask tells nothing.
        shown = seen != tokenizer.roles["mask"]
        seen, labels = seen[shown], labels[shown]
        evidence += np.log(
            (kept * (seen == labels) + swapped) / (kept * prior[seen] + swapped)
        ).sum()
    require_targets(targets)
    return {
        "unigram": float(unigram / targets),
        "context_blind": float((unigram - evidence) / targets),
    }


def _frequencies(corpus: Corpus, is_special: np.ndarray) -> np.ndarray:
    """Add-one estimates, from blocks spread evenly over a corpus that is too large to count."""
    counts = np.ones(len(is_special))
    total = len(corpus.blocks)
    for block in np.linspace(0, total - 1, min(total, _COUNTED_BLOCKS)).round().astype(int):
        ids = Ragged.from_arrow(corpus.read([block])["input_ids"]).values
        counts += np.bincount(ids, minlength=len(counts))
    counts[is_special] = 0
    return counts / counts.sum()
