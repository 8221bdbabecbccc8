"""Hiding tokens: the targets of a masked language model, and noise for a classifier."""

from dataclasses import dataclass

import numpy as np

from pipelines.draws import Draws
from pipelines.errors import InputError
from pipelines.ragged import Ragged
from pipelines.tokenization import Tokenizer

NO_TARGET = -100


@dataclass(frozen=True)
class Masking:
    tokenizer: Tokenizer
    mask_prob: float
    leave_unmasked_prob: float
    random_token_prob: float

    def apply(
        self, ids: Ragged, draws: Draws, word_starts: np.ndarray | None = None
    ) -> tuple[Ragged, Ragged]:
        """Returns the inputs and the labels.

        A *unit* is chosen and hidden as one: a token, or with `word_starts` a whole word.
        """
        maskable = ~self.tokenizer.is_special[ids.values]
        opens_unit = maskable
        if word_starts is not None:
            follows_text = np.roll(maskable, 1) & (ids.positions > 0)
            opens_unit = maskable & (word_starts | ~follows_text)
        heads = np.flatnonzero(opens_unit)  # [units]
        chosen = _choose(ids.rows[heads], ids.positions[heads], self.mask_prob, draws)

        targets = leaders = heads[chosen]
        if word_starts is not None:
            unit = np.cumsum(opens_unit) - 1  # [tokens]
            targets = np.flatnonzero(maskable)
            targets = targets[chosen[unit[targets]]]
            leaders = heads[unit[targets]]
        labels = np.full_like(ids.values, NO_TARGET)
        labels[targets] = ids.values[targets]
        return self.hide(ids, targets, leaders, draws), ids.with_values(labels)

    def hide(self, ids: Ragged, targets: np.ndarray, heads: np.ndarray, draws: Draws) -> Ragged:
        """Masks, replaces or keeps the flat places `targets`. Those with one head share a fate."""
        rows, ordinary = ids.rows[targets], self.tokenizer.ordinary_ids
        fate = draws.per_token("fate", rows, ids.positions[heads])
        pick = draws.per_token("replacement", rows, ids.positions[targets]) * len(ordinary)
        inputs = ids.values.copy()
        is_replaced = fate < self.leave_unmasked_prob + self.random_token_prob
        hidden = np.where(
            is_replaced, ordinary[pick.astype(np.int64)], self.tokenizer.roles["mask"]
        )
        inputs[targets] = np.where(fate < self.leave_unmasked_prob, ids.values[targets], hidden)
        return ids.with_values(inputs)


def add_noise(ids: Ragged, tokenizer: Tokenizer, share: float, draws: Draws) -> Ragged:
    """Picks each token independently, but for an example's ends and the separators in it."""
    is_inside = (ids.positions > 0) & (ids.positions < ids.lengths[ids.rows] - 1)
    is_text = ~tokenizer.is_special[ids.values] | (ids.values == tokenizer.roles.get("unk", -1))
    is_drawn = draws.per_token("noise", ids.rows, ids.positions) < share
    picked = np.flatnonzero(is_inside & is_text & is_drawn)
    masking = Masking(tokenizer, share, leave_unmasked_prob=0.1, random_token_prob=0.1)
    return masking.hide(ids, picked, picked, draws)


def require_targets(count: float) -> None:
    if not count:
        raise InputError("The validation data is so small that no token is masked. Use more.")


def _choose(rows: np.ndarray, positions: np.ndarray, share: float, draws: Draws) -> np.ndarray:
    """Marks floor(share * n + u) of each example's n units, every subset being equally likely."""
    units = Ragged.from_lengths(positions, np.bincount(rows, minlength=len(draws.keys)))
    quota = np.floor(share * units.lengths + draws.per_example("quota"))
    lots = (draws.per_token("choice", rows, positions) * 2**32).astype(np.int64)
    # One sort shuffles inside every example, and shows the highest lot that wins there.
    keys, quota = rows << 32 | lots, np.minimum(quota, units.lengths).astype(np.int64)
    bars = np.full(len(quota), -1)
    bars[quota > 0] = np.sort(keys)[(units.offsets[:-1] + quota - 1)[quota > 0]]
    chosen = keys <= bars[rows]
    if np.count_nonzero(chosen) > quota.sum():  # Of equal lots, the earlier wins.
        chosen[np.argsort(keys, kind="stable")[units.positions >= quota[rows]]] = False
    return chosen
