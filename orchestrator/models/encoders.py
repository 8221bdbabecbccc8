"""Driving a stock encoder without padding, or with little where its architecture is unknown."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from orchestrator.models.attention import use_packed_attention
from pipelines.errors import InputError, one_line
from pipelines.ragged import Ragged
from pipelines.tokenization import Tokenizer

UNPADDED = ("albert", "bert", "modernbert", "roberta")
_MIN_FILL = 0.75  # of a padded rectangle's width, by each example in it
_PROBE_TOKENS = 192
_PROBE_TOLERANCE = 1e-4


def first_position(stock: Any) -> int:
    """RoBERTa and its kin number positions from just past the padding id."""
    table = getattr(getattr(stock.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def token_types(config: Any) -> int:
    return getattr(config, "type_vocab_size", 0) or 1


class Encoder(torch.nn.Module, ABC):
    """A subclass puts its head on `hidden` if `packed`, and otherwise reads `padded`.

    `types` are the token types, flat as `ids.values` are; None is all zeros.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock
        self.packed = False

    @property
    def device(self) -> torch.device:
        return self.stock.device

    @abstractmethod
    def probe(self, ids: Ragged, types: np.ndarray) -> torch.Tensor:
        """Some logits for any examples, by the path that `packed` chooses."""

    def hidden(self, ids: Ragged, types: np.ndarray | None) -> torch.Tensor:
        """The last layer's states [tokens, width]."""
        return self.stock.base_model(
            **self.inputs(ids.values[None], None if types is None else types[None]),
            position_ids=self.tensor(ids.positions + first_position(self.stock))[None],
            example_lengths=ids.lengths.tolist(),
        )[0].squeeze(0)

    def padded(
        self, ids: Ragged, types: np.ndarray | None
    ) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
        """For each rectangle, the stock logits and each cell's flat place, or -1 for padding."""
        for rows in _rectangles(ids.lengths):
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

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.long, device=self.device)

    def padding(self, ids: Ragged) -> int:
        if self.packed:
            return 0
        groups = (ids.lengths[rows] for rows in _rectangles(ids.lengths))
        return sum(int((lengths.max() - lengths).sum()) for lengths in groups)

    @torch.no_grad()
    def choose_path(self, tokenizer: Tokenizer, max_length: int) -> str:
        """Goes unpadded if that gives the stock logits on a few examples. Says which it chose."""
        architecture = self.stock.config.model_type
        ids = _probe(tokenizer, min(max_length, _PROBE_TOKENS))
        types = (ids.positions >= 5) * min(1, token_types(self.stock.config) - 1)
        self.eval()
        try:
            expected = self.probe(ids, types)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"model.config: {architecture} cannot run with these values: {one_line(error)}."
            ) from None
        padded = "runs on length-sorted padded micro-batches"
        if architecture not in UNPADDED:
            return f"{architecture} {padded}. Only {', '.join(UNPADDED)} run unpadded."

        stock_attention = self.stock.config._attn_implementation
        use_packed_attention(self.stock)
        self.packed = True
        gap = (self.probe(ids, types) - expected).abs().max()
        if gap <= _PROBE_TOLERANCE * expected.abs().max():
            return f"{architecture} runs unpadded; its logits match the stock forward pass."
        self.stock.set_attn_implementation(stock_attention)
        self.packed = False
        return f"{architecture} {padded}: unpadded, its logits were {gap:.2g} off the stock ones."


def _rectangles(lengths: np.ndarray) -> Iterator[slice]:
    """Runs of examples that are no longer than their first, and not much shorter."""
    start = 0
    for row, length in enumerate(lengths):
        if not _MIN_FILL * lengths[start] <= length <= lengths[start]:
            yield slice(start, row)
            start = row
    yield slice(start, len(lengths))


def _probe(tokenizer: Tokenizer, longest: int) -> Ragged:
    """Examples that would show a leak between neighbours, a lost window or a shifted position."""
    room = longest - len(tokenizer.opening) - len(tokenizer.closing)
    lengths = np.minimum([room, 22, 22, 7], room)
    values = np.random.default_rng(0).choice(tokenizer.ordinary_ids, lengths.sum())
    return Ragged.from_lengths(values, lengths).framed(tokenizer.opening, tokenizer.closing)
