from dataclasses import replace
from itertools import count, islice

import numpy as np
import pyarrow as pa
import pytest

from pipelines.feed import Feed, checksum, deal, micro_batches
from pipelines.order import Order
from tests.support import corpus_of, examples_of, recipe

EXAMPLES = 600


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, tokenizer):
    """Example n spells the number n, and the lengths vary."""
    lines = [" ".join(f"{number:03}") + " a" * (number * 7 % 23) for number in range(EXAMPLES)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipelines.cache.BLOCK_TOKENS", 66)
        patch.setattr("pipelines.segments.SEGMENT_TOKENS", 100)
        return corpus_of(tmp_path_factory.mktemp("order"), lines, recipe(tokenizer))


@pytest.fixture
def numbers(stock_tokenizer):
    def numbers(examples):
        rows = examples["input_ids"].to_pylist()
        return [int("".join(stock_tokenizer.convert_ids_to_tokens(ids[1:4]))) for ids in rows]

    return numbers


@pytest.mark.parametrize("window_tokens", [10**9, 1500])
@pytest.mark.parametrize(("size", "unit"), [(200, "tokens"), (7, "examples"), (25_000, "tokens")])
def test_every_epoch_has_every_example_once_in_a_new_order(
    corpus, numbers, size, unit, window_tokens
):
    order = Order.of(corpus, size, unit, 1, window_tokens)
    stream = (number for step in count(1) for number in numbers(examples_of(order, step)))
    epochs = [tuple(islice(stream, EXAMPLES)) for _ in range(3)]
    assert all(sorted(epoch) == list(range(EXAMPLES)) for epoch in epochs)
    assert len(set(epochs)) == 3


def test_a_step_has_the_size_asked_for(corpus):
    by_tokens, by_examples = Order.of(corpus, 200, "tokens", 1), Order.of(corpus, 7, "examples", 1)
    sizes = np.array(
        [examples_of(by_tokens, step)["length"].to_numpy().sum() for step in range(1, 200)]
    )
    assert np.abs(np.cumsum(sizes - 200)).max() < 32
    assert {len(examples_of(by_examples, step)) for step in range(1, 200)} == {7}


def test_a_sorted_corpus_is_mixed_within_each_window(corpus, numbers):
    first = numbers(examples_of(Order.of(corpus, 1000, "tokens", 1, window_tokens=1500), 1))
    assert {number * 4 // EXAMPLES for number in first} == {0, 1, 2, 3}


def test_a_batch_is_a_function_of_the_seed_and_the_step(corpus, tokenizer):
    def batch(seed, step):
        return Feed(
            Order.of(corpus, 200, "tokens", seed), recipe(tokenizer), range(0)
        ).global_batch(step)

    far = batch(1, 10**12)
    assert batch(2, 10**12) != far != batch(1, 3)
    assert batch(1, 10**12) == far


@pytest.mark.parametrize("seed", [1, None])
@pytest.mark.parametrize(("size", "unit"), [(200, "tokens"), (7, "examples"), (9000, "tokens")])
def test_steps_that_are_collated_together_are_as_each_is_alone(corpus, tokenizer, size, unit, seed):
    order = Order.of(corpus, size, unit, seed, window_tokens=1500)
    feed = Feed(order, recipe(tokenizer), range(1, order.steps_in(2.5 if seed else 1) + 1))
    for batch in feed.local():
        assert [batch.examples] == deal(feed.global_batch(batch.step), 1)


def test_batches_are_those_of_every_release(corpus, tokenizer):
    """A resumed run relies on this. Only lengths and places are pinned, not a vocabulary."""
    feed = Feed(Order.of(corpus, 3, "examples", 1, 1500), recipe(tokenizer), range(0))
    labels = feed.global_batch(1000)["labels"].to_pylist()
    assert [(len(row), np.flatnonzero(np.array(row) >= 0).tolist()) for row in labels] == [
        (13, [5, 11]),
        (20, [5, 12]),
        (9, [3, 4]),
    ]


def test_masks_are_fresh_each_epoch_and_ignore_the_batch_size(corpus, tokenizer):
    def masked(size, steps):
        feed = Feed(Order.of(corpus, size, "examples", 1), recipe(tokenizer), range(0))
        return pa.concat_batches([feed.global_batch(step) for step in steps])["labels"].to_pylist()

    first = masked(EXAMPLES, [1])
    assert first == masked(EXAMPLES // 3, [1, 2, 3])
    assert sorted(first) != sorted(masked(EXAMPLES, [2]))


def test_evaluation_is_one_pass_in_file_order(corpus, numbers):
    order = Order.of(corpus, 700, "tokens", None, window_tokens=1500)
    steps = range(1, order.steps_in(1) + 1)
    assert [n for step in steps for n in numbers(examples_of(order, step))] == list(range(EXAMPLES))


@pytest.mark.parametrize("ranks", [1, 3, 40])
def test_the_ranks_together_get_the_global_batch_in_even_shares(corpus, tokenizer, ranks):
    feed = Feed(Order.of(corpus, 300, "tokens", 1), recipe(tokenizer), range(5, 140), ranks)
    assert feed.stretches == 2
    for step, *shares in zip(feed.steps, *map(feed.local, range(ranks)), strict=True):
        whole = feed.global_batch(step)
        rows = [row for share in shares for row in share.examples.to_pylist()]
        assert sorted(rows, key=str) == sorted(whole.to_pylist(), key=str)
        assert {share.step for share in shares} == {step}
        assert np.ptp([share.examples["length"].to_numpy().sum() for share in shares]) <= 32
        assert sum(checksum(share.examples) for share in shares) % 2**32 == checksum(whole)


@pytest.mark.parametrize("steps", [1, 10**4, 10**8, 10**12])
def test_the_tasks_of_a_feed_are_few_and_short_however_long_the_run(corpus, tokenizer, steps):
    whole = Feed(Order.of(corpus, 4096, "tokens", 1), recipe(tokenizer), range(1, steps + 8), 4)
    feed = whole.after(7)
    assert (feed.steps.start, len(feed.steps)) == (8, min(steps, 2**40 // 4096))
    assert [task.start for task in feed.tasks[1:]] == [task.stop for task in feed.tasks[:-1]]
    assert feed.tasks[-1].stop == feed.stretches
    assert len(feed.tasks) <= 16384
    assert len(feed.tasks[0]) * feed.stretch_steps * 4096 <= feed.order.window_tokens


def test_the_checksum_tells_masks_apart(corpus, tokenizer):
    feed = Feed(Order.of(corpus, EXAMPLES, "examples", 1), recipe(tokenizer), range(0))
    assert checksum(feed.global_batch(1)) != checksum(feed.global_batch(2))


def test_a_row_out_of_turn_stops_the_run(corpus, tokenizer):
    feed = Feed(Order.of(corpus, 300, "tokens", 1), recipe(tokenizer), range(1, 4))
    (rows,) = feed.stretch(0)
    for wrong in (
        rows.take([0, 2, 1]),
        rows.slice(0, 2),
        replace(feed, ranks=2).stretch(0)[1],
    ):
        with pytest.raises(RuntimeError, match=r"[Rr]ank 0"):
            list(feed.receive([wrong], 0))


def test_micro_batches_cover_a_batch_within_their_bound(corpus):
    examples = examples_of(Order.of(corpus, 500, "tokens", 1), 1)
    parts = list(micro_batches(examples, 64))
    assert pa.concat_batches(parts) == examples
    assert max(part["length"].to_numpy().sum() for part in parts) <= 64
