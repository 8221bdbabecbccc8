import numpy as np
import pytest

from orchestrator.tokenizer import for_data, open_tokenizer
from pipelines.draws import Draws, mix
from pipelines.frame import Frame
from pipelines.ragged import Ragged
from pipelines.recipes.classification import ClassificationRecipe
from pipelines.sources.columns import PAIR
from tests.support import hub, records


def recipe(tokenizer, max_length=32, overflow="keep_start", noise=0.0, pair=False):
    frame = Frame.pair(tokenizer, 2) if pair else Frame.single(tokenizer)
    return ClassificationRecipe(tokenizer, frame, ("x", "y"), max_length, overflow, noise)


def collated(recipe, firsts, seconds=None):
    given = records(text=firsts, label=["y"] * len(firsts), **({PAIR: seconds} if seconds else {}))
    examples, _ = recipe.encode(given)
    return recipe.collate(examples, Draws(mix(0, np.arange(len(examples)))))


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
@pytest.mark.parametrize(("overflow", "side"), [("keep_start", "right"), ("keep_end", "left")])
@pytest.mark.parametrize("max_length", [63, 64])
def test_pairs_have_the_stock_separators_types_and_cuts(name, overflow, side, max_length, prose):
    stock = open_tokenizer(hub(name))
    ours = recipe(for_data(stock), max_length, overflow, pair=True)
    stock.truncation_side = side
    short = [text for text in prose if len(stock.tokenize(text)) < 60]
    firsts, seconds = short[:200], short[200:400]
    batch = collated(ours, firsts, seconds)
    expected = stock(
        firsts, seconds, truncation=True, max_length=max_length, return_token_type_ids=True
    )
    assert 20 < batch["length"].to_pylist().count(max_length) < 180
    for column in ("input_ids", "token_type_ids"):
        assert batch[column].to_pylist() == expected[column]


def test_empty_records_are_skipped_and_cut_ones_counted(tokenizer):
    given = records(text=["a b c d", " ", None, "e"], label=["x", "y", None, "y"])
    examples, tally = recipe(tokenizer, 5).encode(given)
    assert examples["labels"].to_pylist() == [[0], [1]]
    assert tally.report().items() >= {"records": 4, "skipped": 2, "truncated_rate": 0.5}.items()


def test_a_cyclic_window_starts_anywhere_and_wraps_round(tokenizer, stock_tokenizer):
    batch = collated(recipe(tokenizer, 5, "cyclic"), ["a b c d e"] * 2000 + ["x y z"])
    *windows, fitting = stock_tokenizer.batch_decode(batch["input_ids"].to_pylist())
    kinds, counts = np.unique(windows, return_counts=True)
    texts = ["a b c", "b c d", "c d e", "d e a", "e a b"]
    assert [*kinds, fitting] == [f"[CLS] {text} [SEP]" for text in [*texts, "x y z"]]
    np.testing.assert_allclose(counts, 400, atol=60)
    assert batch.column_names == ["length", "input_ids", "token_type_ids", "labels"]


def test_each_text_of_a_pair_has_a_window_of_its_own(tokenizer, stock_tokenizer):
    batch = collated(recipe(tokenizer, 7, "cyclic", pair=True), ["a b c"] * 200, ["x y z"] * 200)
    assert set(stock_tokenizer.batch_decode(batch["input_ids"].to_pylist())) == {
        f"[CLS] {first} [SEP] {second} [SEP]"
        for first in ("a b", "b c", "c a")
        for second in ("x y", "y z", "z x")
    }
    assert {tuple(row) for row in batch["token_type_ids"].to_pylist()} == {(0, 0, 0, 0, 1, 1, 1)}


def test_noise_is_independent_and_spares_the_ends_and_separators(tokenizer):
    texts = ["a " * 9 + "字"] * 8000
    clean, noisy = (
        Ragged.from_arrow(
            collated(recipe(tokenizer, noise=noise, pair=True), texts, texts)["input_ids"]
        ).values.reshape(8000, 23)
        for noise in (0.0, 0.15)
    )
    changed, masked = clean != noisy, noisy == tokenizer.roles["mask"]
    assert not changed[:, [0, 11, 22]].any()
    np.testing.assert_allclose(np.delete(changed.mean(0), [0, 11, 22]), 0.15 * 0.9, atol=0.015)
    assert masked.sum() / changed.sum() == pytest.approx(8 / 9, abs=0.01)
    assert not set(noisy[changed & ~masked]) & set(tokenizer.special_ids)
    assert changed.sum(1).var() == pytest.approx(20 * 0.135 * 0.865, rel=0.06)  # binomial
