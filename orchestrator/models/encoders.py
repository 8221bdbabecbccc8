"""Driving a stock encoder without padding, or with little where its architecture is unknown."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch

from orchestrator.models.configs import text_config
from orchestrator.models.driver import Driver, difference
from orchestrator.models.last_layer import Wanted, narrow_last_layer
from pipelines.ragged import Ragged
from pipelines.tokenization import Tokenizer


def first_position(stock: Any) -> int:
    """RoBERTa and its kin number positions from just past the padding id."""
    table = getattr(getattr(stock.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def token_types(config: Any) -> int:
    count = getattr(config, "type_vocab_size", None)
    return count if isinstance(count, int) and count > 0 else 1


def _least_width(config: Any) -> int:
    """Funnel and CANINE pool their tokens, and fail on a row that is too short for that."""
    if config.model_type == "funnel":
        return 2 ** (len(config.block_sizes) - 1) + 1
    return config.downsampling_rate if config.model_type == "canine" else 1


class Encoder(Driver, ABC):
    """A subclass puts its head on `hidden` if `packed`, and otherwise reads `padded`.

    `types` are the token types, flat as `ids.values` are; None is all zeros.
    """

    unpadded = ("albert", "bert", "modernbert", "roberta")

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._is_narrow = narrow_last_layer(stock.base_model)
        self._pad_id = getattr(text_config(stock.config), "pad_token_id", None) or 0
        self._least_width = _least_width(stock.config)
        # A decoder that classifies would otherwise keep its keys and values, as if to generate.
        self._options = (
            {"use_cache": False} if "use_cache" in signature(stock.forward).parameters else {}
        )
        self._probe: tuple[Ragged, np.ndarray] | None = None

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
            columns = np.arange(max(ids.lengths[rows].max(), self._least_width))
            real = columns < ids.lengths[rows, None]  # [rows, width]
            places = np.where(real, ids.offsets[rows, None] + columns, -1)
            grid = np.where(real, ids.values[places], self._pad_id)
            inputs = self.inputs(grid, None if types is None else types[places] * real)
            output = self.stock(**inputs, attention_mask=self.tensor(real), **self._options)
            yield output.logits, places

    def inputs(self, ids: np.ndarray, types: np.ndarray | None) -> dict[str, torch.Tensor]:
        """Keywords for the stock model. One that has no token types does not take even zeros."""
        typed = {"token_type_ids": self.tensor(types)} if types is not None and types.any() else {}
        return {"input_ids": self.tensor(ids), **typed}

    def padding(self, ids: Ragged) -> int:
        return 0 if self.packed else self.padding_in(ids.lengths)

    def choose_path(self, tokenizer: Tokenizer, max_length: int) -> str:
        """Goes unpadded if that gives the stock logits on a few examples. Says which it chose."""
        ids = self.probe_examples(tokenizer, max_length)
        types = (ids.positions >= 5) * min(1, token_types(self.stock.config) - 1)
        self._probe = ids, types
        architecture = self.stock.config.model_type
        with self.trying():
            if architecture not in self.unpadded and self._reads_padding(ids):
                self.min_fill = 1
                return f"{architecture} reads its padding, so it runs on one length at a time."
            expected = self.probe(ids, types)
        return self.pack_if_equal(expected, lambda: self.probe(ids, types))

    def probe_loss(self) -> torch.Tensor:
        return self.probe(*self._probe).sum() if self._probe else super().probe_loss()

    def _reads_padding(self, ids: Ragged) -> bool:
        """Whether an example's logits change beside a longer one, as FNet's and XLNet's do."""
        pair = ids.take(np.array([1, 3]))
        ((alone, _),) = self.padded(pair.take(slice(1, 2)), None)
        self.in_one_pass = True
        ((together, _),) = self.padded(pair, None)
        self.in_one_pass = False
        return bool(difference(together[1:, : alone.shape[1]], alone))
