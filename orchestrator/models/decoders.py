"""Driving a stock model that predicts each next token, with or without an encoder before it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint

from orchestrator.models.chunked_loss import CHUNK, chunked_cross_entropy
from orchestrator.models.driver import Driver, difference
from pipelines.masking import NO_TARGET
from pipelines.ragged import Ragged


@dataclass(frozen=True)
class Sequences:
    ids: Ragged  # what the decoder is given
    answers: Ragged  # what it must say at each of those, or NO_TARGET
    source: Ragged | None = None  # what the encoder is given

    @property
    def sides(self) -> list[np.ndarray]:
        """The lengths of each."""
        return [side.lengths for side in (self.source, self.ids) if side is not None]

    @property
    def targets(self) -> np.ndarray:
        """The flat places that have an answer."""
        return np.flatnonzero(self.answers.values != NO_TARGET)

    def take(self, rows: np.ndarray | slice) -> "Sequences":
        source = None if self.source is None else self.source.take(rows)
        return Sequences(self.ids.take(rows), self.answers.take(rows), source)

    def longest_first(self) -> "Sequences":
        """By the decoder's length, and then by the encoder's."""
        return self.take(np.lexsort([-lengths for lengths in self.sides]))


class Decoder(Driver, ABC):
    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.has_plain_head = False  # whether the logits are a linear layer's output, unchanged
        self._probe: Sequences | None = None

    @abstractmethod
    def run_packed(self, batch: Sequences) -> None:
        """The stock forward pass, on one row."""

    @abstractmethod
    def run_padded(self, batch: Sequences) -> torch.Tensor:
        """The stock logits [examples, longest, vocabulary]."""

    def loss(self, batch: Sequences, smoothing: float = 0.0) -> torch.Tensor:
        """The sum over the targets."""
        batch = batch.longest_first()
        if not self.has_plain_head:
            if self.in_one_pass:
                return self._stock_loss(batch, smoothing)
            # Small rectangles, each computed again for its gradient, keep the logits as few.
            parts = map(batch.take, self.rectangles(*batch.sides, tokens=CHUNK))
            losses = (
                checkpoint(self._stock_loss, p, smoothing, use_reentrant=False) for p in parts
            )
            return torch.stack(list(losses)).sum()
        features = self.features(batch).index_select(0, self.tensor(targets := batch.targets))
        answers = self.tensor(batch.answers.values[targets])
        return chunked_cross_entropy(features, *self._head(), answers, smoothing, self.softmax)

    def padding(self, batch: Sequences) -> int:
        if self.packed:
            return 0
        tokens = np.inf if self.has_plain_head else CHUNK
        return self.padding_in(*batch.longest_first().sides, tokens=tokens)

    def features(self, batch: Sequences) -> torch.Tensor:
        """What the head is given [tokens, width]. The head itself then gets no token."""
        given: list[torch.Tensor] = []

        def intercept(head: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            given.append(inputs[0])
            return inputs[0][:, :0]

        with self.stock.get_output_embeddings().register_forward_pre_hook(intercept):
            if self.packed:
                self.run_packed(batch)
                return given[0].squeeze(0)
            parts = [batch.take(rows) for rows in self.rectangles(*batch.sides)]
            for part in parts:
                self.run_padded(part)
        return torch.cat(list(map(self._unpad, given, parts)))

    def logits(self, batch: Sequences) -> torch.Tensor:
        """All of them [tokens, vocabulary], by the path that the loss takes."""
        if self.has_plain_head:
            return linear(self.features(batch), *self._head())
        return self._stock_logits(batch)

    def choose_path_on(self, batch: Sequences) -> str:
        """Takes each short cut that gives the stock logits on `batch`. Says which it took."""
        self._probe = batch
        with self.trying():
            expected = self._stock_logits(batch)
            self.has_plain_head = self._is_head_plain(batch.take(slice(-1, None)))
            if self.has_plain_head and self.stock.config.model_type not in self.unpadded:
                self.has_plain_head = not difference(self.logits(batch), expected)
        if not self.has_plain_head:
            return (
                f"{self.stock.config.model_type} changes its logits after its last layer, so it "
                "runs on small padded micro-batches, and twice for each gradient."
            )
        return self.pack_if_equal(expected, lambda: self.logits(batch))

    def probe_loss(self) -> torch.Tensor:
        return self.loss(self._probe) if self._probe else super().probe_loss()

    def _head(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        head = self.stock.get_output_embeddings()
        # BART and its kin keep their bias beside the head.
        beside = getattr(self.stock, "final_logits_bias", None)
        return head.weight, head.bias if beside is None else beside[0]

    def _is_head_plain(self, batch: Sequences) -> bool:
        """Fresh logits are too small to show a cap on them, so the head must give large ones."""
        if not isinstance(head := self.stock.get_output_embeddings(), torch.nn.Linear):
            return False
        shapes = []

        def saturate(head: torch.nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            shapes.append(output.shape)
            return torch.full_like(output, 100)

        with head.register_forward_hook(saturate):
            logits = self.run_padded(batch)
        plain = 100 + getattr(self.stock, "final_logits_bias", 0)
        return shapes == [logits.shape] and bool((logits == plain).all())

    def _stock_logits(self, batch: Sequences) -> torch.Tensor:
        return self._unpad(self.run_padded(batch), batch)

    def _stock_loss(self, batch: Sequences, smoothing: float) -> torch.Tensor:
        logits, answers = self._stock_logits(batch).float(), self.tensor(batch.answers.values)
        losses = cross_entropy(logits, answers, reduction="none", label_smoothing=smoothing)
        return losses.double().sum()

    def _unpad(self, grid: torch.Tensor, batch: Sequences) -> torch.Tensor:
        """[examples, longest, any] -> [tokens, any]"""
        places = batch.ids.rows * grid.shape[1] + batch.ids.positions
        return grid.flatten(0, 1).index_select(0, self.tensor(places))
