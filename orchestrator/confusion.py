"""How often each label was taken for each other, and the metrics and picture that follow."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Confusion = Mapping[tuple[int, int], int]
"""(true label, predicted label) -> examples. Sparse, as there may be thousands of labels."""

_DRAWN_LABELS = 30


def scores(confusion: Confusion) -> dict[str, float]:
    """As scikit-learn defines them: F1 is averaged over the labels that occur or are predicted."""
    actual, predicted = _totals(confusion)
    total, hits = actual.total(), sum(confusion.get((label, label), 0) for label in actual)
    f1 = [2 * confusion.get((one, one), 0) / count for one, count in (actual + predicted).items()]

    def covariance(agreed: int, one: Counter[int], other: Counter[int]) -> int:
        return agreed * total - sum(count * other[label] for label, count in one.items())

    spread = covariance(total, actual, actual) * covariance(total, predicted, predicted)
    return {
        "accuracy": hits / total,
        "macro_f1": math.fsum(f1) / len(f1),
        "matthews": covariance(hits, actual, predicted) / math.sqrt(spread) if spread else 0.0,
    }


def draw(confusion: Confusion, labels: Sequence[str]) -> Figure:
    from matplotlib.figure import Figure

    actual, predicted = _totals(confusion)
    ranked = sorted(range(len(labels)), key=lambda label: -actual[label] - predicted[label])
    shown = sorted(ranked[:_DRAWN_LABELS])
    counts = np.array([[confusion.get((row, column), 0) for column in shown] for row in shown])
    shares = counts / np.array([[actual[label] or 1] for label in shown])

    side = 3.5 + 0.45 * len(shown)
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour, fontsize=9)
    # The font lacks many scripts, so such a label has its number too. A $ in one is no formula.
    names = [labels[i] if labels[i].isascii() else f"{i}: {labels[i]}" for i in shown]
    names = [name if len(name) <= 24 else f"{name[:23]}…" for name in names]
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    some = f" of the commonest {len(shown)} labels" if len(shown) < len(labels) else ""
    axes.set(xlabel="predicted", ylabel="true", title=f"{counts.sum():,} examples{some}")
    return figure


def _totals(confusion: Confusion) -> tuple[Counter[int], Counter[int]]:
    actual, predicted = Counter[int](), Counter[int]()
    for (label, guess), count in confusion.items():
        actual[label] += count
        predicted[guess] += count
    return actual, predicted
