"""Choosing the targets of a masked language model, and hiding them."""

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

        unit = np.cumsum(opens_unit) - 1  # [tokens]
        targets = np.flatnonzero(maskable)
        targets = targets[chosen[unit[targets]]]
        rows = ids.rows[targets]
        fate = draws.per_token("fate", rows, ids.positions[heads[unit[targets]]])
        ordinary = self.tokenizer.ordinary_ids
        pick = draws.per_token("replacement", rows, ids.positions[targets]) * len(ordinary)

        inputs, labels = ids.values.copy(), np.full_like(ids.values, NO_TARGET)
        labels[targets] = ids.values[targets]
        inputs[targets] = np.select(
            [
                fate < self.leave_unmasked_prob,
                fate < self.leave_unmasked_prob + self.random_token_prob,
            ],
            [ids.values[targets], ordinary[pick.astype(np.int64)]],
            default=self.tokenizer.roles["mask"],
        )
        return ids.with_values(inputs), ids.with_values(labels)


def require_targets(count: float) -> None:
    if not count:
        raise InputError("The validation data is so small that no token is masked. Use more.")


def _choose(rows: np.ndarray, positions: np.ndarray, share: float, draws: Draws) -> np.ndarray:
    """Marks floor(share * n + u) of each example's n units, every subset being equally likely."""
    units = Ragged.from_lengths(positions, np.bincount(rows, minlength=len(draws.keys)))
    quota = np.floor(share * units.lengths + draws.per_example("quota"))
    lots = (draws.per_token("choice", rows, positions) * 2**32).astype(np.int64)
    # One sort shuffles inside every example. Being stable, it breaks ties alike on all machines.
    shuffled = np.argsort(rows << 32 | lots, kind="stable")
    chosen = np.zeros(len(rows), bool)
    chosen[shuffled[units.positions < quota[rows]]] = True
    return chosen
