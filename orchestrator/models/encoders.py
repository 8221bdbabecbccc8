"""Driving a stock encoder without padding, or with little where its architecture is unknown."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from orchestrator.models.driver import Driver, probe_examples
from orchestrator.models.last_layer import Wanted, narrow_last_layer
from pipelines.ragged import Ragged
from pipelines.tokenization import Tokenizer


def first_position(stock: Any) -> int:
    """RoBERTa and its kin number positions from just past the padding id."""
    table = getattr(getattr(stock.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def token_types(config: Any) -> int:
    return getattr(config, "type_vocab_size", 0) or 1


class Encoder(Driver, ABC):
    """A subclass puts its head on `hidden` if `packed`, and otherwise reads `padded`.

    `types` are the token types, flat as `ids.values` are; None is all zeros.
    """

    unpadded = ("albert", "bert", "modernbert", "roberta")

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._is_narrow = narrow_last_layer(stock.base_model)

    @abstractmethod
    def probe(self, ids: Ragged, types: np.ndarray) -> torch.Tensor:
        """Some logits for any examples, by the path that `packed` chooses."""

    def hidden(self, ids: Ragged, places: np.ndarray, types: np.ndarray | None) -> torch.Tensor:
        """The last layer's states [places, width] at some flat places, which ascend."""
        run = partial(
            self.stock.base_model,
            **self.inputs(ids.values[None], None if types is None else types[None]),
            position_ids=self.tensor(ids.positions + first_position(self.stock))[None],
            examples=self.packing(ids.offsets),
        )
        if not (self._is_narrow and len(places)):
            return run()[0].squeeze(0).index_select(0, self.tensor(places))
        among_examples = self.packing(np.searchsorted(places, ids.offsets))
        return run(wanted=Wanted(self.tensor(places), among_examples))[0].squeeze(0)

    def padded(
        self, ids: Ragged, types: np.ndarray | None
    ) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
        """For each rectangle, the stock logits and each cell's flat place, or -1 for padding."""
        for rows in self.rectangles(ids.lengths):
            columns = np.arange(ids.lengths[rows].max())
            real = columns < ids.lengths[rows, None]  # [rows, width]
            places = np.where(real, ids.offsets[rows, None] + columns, -1)
            grid = np.where(real, ids.values[places], self.stock.config.pad_token_id or 0)
            inputs = self.inputs(grid, None if types is None else types[places] * real)
            yield self.stock(**inputs, attention_mask=self.tensor(real)).logits, places

    def inputs(self, ids: np.ndarray, types: np.ndarray | None) -> dict[str, torch.Tensor]:
        """Keywords for the stock model. One that has no token types does not take even zeros."""
        typed = {"token_type_ids": self.tensor(types)} if types is not None and types.any() else {}
        return {"input_ids": self.tensor(ids), **typed}

    def padding(self, ids: Ragged) -> int:
        return 0 if self.packed else self.padding_in(ids.lengths)

    def choose_path(self, tokenizer: Tokenizer, max_length: int) -> str:
        """Goes unpadded if that gives the stock logits on a few examples. Says which it chose."""
        ids = probe_examples(tokenizer, max_length)
        types = (ids.positions >= 5) * min(1, token_types(self.stock.config) - 1)
        with self.trying():
            expected = self.probe(ids, types)
        return self.pack_if_equal(expected, lambda: self.probe(ids, types))
