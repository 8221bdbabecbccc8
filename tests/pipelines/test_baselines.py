from collections import Counter
from math import log
from statistics import mean

import pytest

from pipelines.baselines import masked_baselines
from pipelines.feed import Feed
from pipelines.order import Order
from tests.support import corpus_of, recipe


def test_baselines_equal_a_direct_calculation(tmp_path, prose, tokenizer, stock_tokenizer):
    masked = recipe(tokenizer, leave_unmasked_prob=0.2, random_token_prob=0.3)
    train = corpus_of(tmp_path / "train", prose[:300], masked)
    valid = Order.of(corpus_of(tmp_path / "valid", prose[300:330], masked), 10**6, "tokens", None)
    batch = Feed(valid, masked, range(1, 2)).global_batch(1)

    words = range(5, tokenizer.size)
    counts = Counter(words)
    for ids in stock_tokenizer(prose[:300], add_special_tokens=False)["input_ids"]:
        counts.update(ids)

    def chance(seen, word):
        return (
            0.5
            if seen == stock_tokenizer.mask_token_id
            else 0.2 * (seen == word) + 0.3 / len(words)
        )

    pairs = zip(
        *(batch[name].flatten().to_pylist() for name in ("input_ids", "labels")), strict=True
    )
    targets = [(seen, label) for seen, label in pairs if label != -100]
    expected = {
        "unigram": mean(-log(counts[label] / counts.total()) for _, label in targets),
        "context_blind": mean(
            -log(
                counts[label]
                * chance(seen, label)
                / sum(counts[w] * chance(seen, w) for w in words)
            )
            for seen, label in targets
        ),
    }
    assert masked_baselines(masked.masking, train, [batch]) == pytest.approx(expected)
