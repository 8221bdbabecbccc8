import numpy as np
import pytest

from pipelines.draws import Draws, mix
from pipelines.ragged import Ragged
from tests.support import recipe, records


def mask(recipe, lines, seed=0):
    examples, _ = recipe.encode(records(text=lines))
    batch = recipe.collate(examples, Draws(mix(seed, np.arange(len(examples)))))
    columns = examples["input_ids"], batch["input_ids"], batch["labels"]
    return [Ragged.from_arrow(column) for column in columns]


def test_each_example_has_its_share_of_targets_rounded_at_random(tokenizer):
    _, _, labels = mask(recipe(tokenizer), ["the " * 10] * 4000)
    counts = np.bincount(labels.rows[labels.values != -100], minlength=4000)
    assert set(counts) == {1, 2}
    assert counts.mean() == pytest.approx(1.5, abs=0.03)
    by_place = np.bincount(labels.positions[labels.values != -100], minlength=12) / 4000
    np.testing.assert_allclose(by_place, [0, *[0.15] * 10, 0], atol=0.02)


def test_of_equal_lots_the_earlier_wins(tokenizer, monkeypatch):
    monkeypatch.setattr(Draws, "per_token", lambda _, __, rows, positions: positions % 2 / 2)
    _, _, labels = mask(recipe(tokenizer, mask_prob=0.25), ["the " * 8, "the " * 12])
    assert labels.positions[labels.values != -100].tolist() == [2, 4, 2, 4, 6]


def test_targets_are_masked_swapped_and_kept_as_80_10_10(tokenizer, prose):
    original, inputs, labels = (r.values for r in mask(recipe(tokenizer), prose * 3))
    target = labels != -100
    np.testing.assert_array_equal(labels[target], original[target])
    np.testing.assert_array_equal(inputs[~target], original[~target])
    masked, kept = inputs[target] == tokenizer.roles["mask"], inputs[target] == original[target]
    assert masked.mean() == pytest.approx(0.8, abs=0.01)
    assert kept.mean() == pytest.approx(0.1, abs=0.01)
    assert not set(labels[target]) & set(tokenizer.special_ids)
    assert set(inputs[target][~masked & ~kept]) == set(range(5, tokenizer.size))


def test_whole_words_are_chosen_and_hidden_together(tokenizer, stock_tokenizer, prose):
    original, inputs, labels = mask(recipe(tokenizer, whole_word=True), prose)
    pieces = stock_tokenizer.convert_ids_to_tokens(original.values.tolist())
    continues = np.flatnonzero(np.char.startswith(pieces, "##") & (original.positions > 1))
    target, masked = labels.values != -100, inputs.values == tokenizer.roles["mask"]
    np.testing.assert_array_equal(target[continues], target[continues - 1])
    np.testing.assert_array_equal(masked[continues], masked[continues - 1])
    assert target[continues].mean() == pytest.approx(0.15, abs=0.015)


@pytest.mark.parametrize(
    ("overflow", "pieces"),
    [("split", ["a b c", "d e f", "g"]), ("keep_start", ["a b c"]), ("keep_end", ["e f g"])],
)
def test_long_records_are_cut_framed_and_counted(tokenizer, stock_tokenizer, overflow, pieces):
    given = records(text=["a b c d e f g", "", None, " \t", "\u200b", "x y z"])
    examples, tally = recipe(tokenizer, 5, overflow).encode(given)
    assert examples["input_ids"].to_pylist() == stock_tokenizer([*pieces, "x y z"])["input_ids"]
    report = tally.report()
    assert (report["records"], report["skipped"]) == (6, 4)
    assert (report["split"], report["truncated"]) == ((1, 0) if overflow == "split" else (0, 1))


def test_unknown_tokens_are_counted(tokenizer):
    _, tally = recipe(tokenizer).encode(records(text=["a b c 字"]))
    assert tally.report()["unknown_rate"] == 0.25


def test_a_cyclic_window_keeps_its_words_whole_and_its_frame(tokenizer, stock_tokenizer):
    cyclic = recipe(tokenizer, 5, "cyclic", whole_word=True, mask_prob=1e-12)
    _, inputs, _ = mask(cyclic, ["a b c d"] * 100 + ["x y"])
    *windows, short = map(tuple, inputs.to_arrow().to_pylist())
    expected = stock_tokenizer(["a b c", "b c d", "c d a", "d a b", "x y"])["input_ids"]
    assert [*sorted(set(windows)), short] == [*sorted(map(tuple, expected[:4])), tuple(expected[4])]
