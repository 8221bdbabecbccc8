"""A stock masked language model, asked only about the positions that matter."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from orchestrator.models.attention import use_packed_attention
from pipelines.errors import InputError, one_line
from pipelines.ragged import Ragged
from pipelines.tokenization import Tokenizer

# The architectures that run unpadded, and what each does after its last layer.
_HEADS: dict[str, Callable[[Any, torch.Tensor], torch.Tensor]] = {
    "albert": lambda stock, hidden: stock.predictions(hidden),
    "bert": lambda stock, hidden: stock.cls(hidden),
    "modernbert": lambda stock, hidden: stock.decoder(stock.head(hidden)),
    "roberta": lambda stock, hidden: stock.lm_head(hidden),
}
_MIN_FILL = 0.75  # of a padded rectangle's width, by each example in it
_PROBE_TOKENS = 192
_PROBE_TOLERANCE = 1e-4


def first_position(stock: Any) -> int:
    """RoBERTa and its kin number positions from just past the padding id."""
    table = getattr(getattr(stock.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


class MaskedLanguageModel(torch.nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock
        self.packed = False

    @property
    def device(self) -> torch.device:
        return self.stock.device

    def forward(self, ids: Ragged, places: np.ndarray) -> torch.Tensor:
        """Logits [places, vocabulary] at some of the flat places in `ids`, which ascend."""
        if self.packed:
            return _HEADS[self.stock.config.model_type](self.stock, self._hidden(ids, places))
        return torch.cat([self._padded(ids, places, rows) for rows in _rectangles(ids.lengths)])

    def loss(self, ids: Ragged, places: np.ndarray, labels: torch.Tensor) -> torch.Tensor:
        """The sum of the cross-entropies at `places`."""
        return cross_entropy(self(ids, places), labels, reduction="sum")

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
        places = np.arange(0, len(ids.values), 3)
        self.eval()
        try:
            expected = self(ids, places)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"model.config: {architecture} cannot run with these values: {one_line(error)}."
            ) from None
        padded = "runs on length-sorted padded micro-batches"
        if architecture not in _HEADS:
            return f"{architecture} {padded}. Only {', '.join(_HEADS)} run unpadded."

        stock_attention = self.stock.config._attn_implementation
        use_packed_attention(self.stock)
        self.packed = True
        gap = (self(ids, places) - expected).abs().max()
        if gap <= _PROBE_TOLERANCE * expected.abs().max():
            return f"{architecture} runs unpadded; its logits match the stock forward pass."
        self.stock.set_attn_implementation(stock_attention)
        self.packed = False
        return f"{architecture} {padded}: unpadded, its logits were {gap:.2g} off the stock ones."

    def _hidden(self, ids: Ragged, places: np.ndarray) -> torch.Tensor:
        hidden = self.stock.base_model(
            input_ids=self._tensor(ids.values)[None],
            position_ids=self._tensor(ids.positions + first_position(self.stock))[None],
            example_lengths=ids.lengths.tolist(),
        )[0]  # [1, tokens, width]
        return hidden.squeeze(0).index_select(0, self._tensor(places))

    def _padded(self, ids: Ragged, places: np.ndarray, rows: slice) -> torch.Tensor:
        start, stop = ids.offsets[[rows.start, rows.stop]]
        real = np.arange(ids.lengths[rows].max()) < ids.lengths[rows, None]  # [rows, width]
        grid = np.full(real.shape, self.stock.config.pad_token_id or 0)
        grid[real] = ids.values[start:stop]
        logits = self.stock(input_ids=self._tensor(grid), attention_mask=self._tensor(real)).logits
        wanted = np.flatnonzero(real)[places[(start <= places) & (places < stop)] - start]
        return logits[:, : real.shape[1]].flatten(0, 1).index_select(0, self._tensor(wanted))

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.long, device=self.device)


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
    lengths = np.minimum([longest, 24, 24, 9], longest)
    values = np.random.default_rng(0).choice(tokenizer.ordinary_ids, lengths.sum())
    return Ragged.from_lengths(values, lengths)
