"""PaddleNLP's IWSLT15 model: an LSTM encoder, and a decoder with Luong attention and input feeding.

Importing this module makes `lstm` an architecture that transformers can save and load.
"""

from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn.functional import dropout

from orchestrator.models.chunked_loss import chunked_cross_entropy
from orchestrator.models.decoders import Sequences
from orchestrator.models.driver import Driver
from pipelines.ragged import Ragged
from pipelines.tokenization import Tokenizer


class LstmConfig(transformers.PreTrainedConfig):
    model_type = "lstm"

    vocab_size: int = 8
    decoder_vocab_size: int = 8
    hidden_size: int = 512
    num_hidden_layers: int = 2
    dropout: float | int = 0.2
    initializer_range: float = 0.1
    is_encoder_decoder: bool = True


class LstmWeights(transformers.PreTrainedModel):
    config_class = LstmConfig
    _input_embed_layer = "source_embedding"

    def __init__(self, config: LstmConfig) -> None:
        super().__init__(config)
        width, layers = config.hidden_size, range(config.num_hidden_layers)
        self.source_embedding = nn.Embedding(config.vocab_size, width)
        self.target_embedding = nn.Embedding(config.decoder_vocab_size, width)
        self.encoder = nn.ModuleList(nn.LSTMCell(width, width) for _ in layers)
        # The decoder's first layer is also fed what attention gave at the step before.
        self.decoder = nn.ModuleList(nn.LSTMCell(width * (1 if n else 2), width) for n in layers)
        self.attention_in = nn.Linear(width, width, bias=False)
        self.attention_out = nn.Linear(2 * width, width, bias=False)
        self.lm_head = nn.Linear(width, config.decoder_vocab_size, bias=False)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        is_cell, config = isinstance(module, nn.LSTMCell), self.config
        bound = config.hidden_size**-0.5 if is_cell else config.initializer_range
        for weights in module.parameters(recurse=False):
            nn.init.uniform_(weights, -bound, bound)


transformers.AutoConfig.register(LstmConfig.model_type, LstmConfig)
transformers.AutoModelForSeq2SeqLM.register(LstmConfig, LstmWeights)


class LstmTranslator(Driver):
    """At each step in time the cells run only the sentences that are that long."""

    def loss(self, batch: Sequences, smoothing: float = 0.0) -> torch.Tensor:
        """The sum over the targets."""
        batch = batch.longest_first()
        assert batch.source is not None
        decoding, (places, counts) = self.decoding(batch.source), _by_time(batch.ids)
        features = []
        for words in self.stock.target_embedding(self.tensor(batch.ids.values[places])).split(
            counts
        ):
            if len(words) < len(decoding.fed):
                decoding.keep(slice(len(words)))
            features.append(decoding.advance(words))
        head, answers = self.stock.lm_head.weight, self.tensor(batch.answers.values[places])
        return chunked_cross_entropy(torch.cat(features), head, None, answers, smoothing)

    def padding(self, batch: Sequences) -> int:
        return 0

    def choose_path(self, source: Tokenizer, target: Tokenizer, max_length: int) -> str:
        return "lstm runs unpadded."

    def decoding(self, source: Ragged) -> "_Decoding":
        stock, (places, counts) = self.stock, _by_time(source)
        shape = (len(source), 2 * len(stock.encoder), stock.config.hidden_size)
        states = [torch.zeros(shape, device=self.device)]
        for words in stock.source_embedding(self.tensor(source.values[places])).split(counts):
            states.append(_step(stock, stock.encoder, words, states[-1][: len(words)]))
        by_time, rows = torch.cat(states[1:]), source.with_values(np.argsort(places))
        grid, real = self.pad(rows)  # [sentences, longest]
        memory = stock.attention_in(by_time[:, -2]).index_select(0, grid.flatten())
        last = by_time.index_select(0, self.tensor(rows.values[rows.offsets[1:] - 1]))
        return _Decoding(stock, last, memory.unflatten(0, grid.shape), real == 0)


class _Decoding:
    def __init__(self, stock: Any, state: torch.Tensor, memory: torch.Tensor, absent: torch.Tensor):
        """`memory` is [rows, longest source, width], and `absent` is true past a source's end."""
        self._stock, self._state, self._memory, self._absent = stock, state, memory, absent
        self.fed = torch.zeros_like(state[:, 0])

    def advance(self, words: torch.Tensor) -> torch.Tensor:
        """From embedded tokens to what the head takes, both [rows, width]."""
        stock = self._stock
        self._state = _step(stock, stock.decoder, torch.cat([words, self.fed], 1), self._state)
        query = dropout(self._state[:, -2], stock.config.dropout, stock.training)
        scores = (query[:, None] @ self._memory.mT).masked_fill(self._absent[:, None], -torch.inf)
        context = (scores.softmax(2) @ self._memory).squeeze(1)
        self.fed = stock.attention_out(torch.cat([context, query], 1))
        return self.fed

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._stock.lm_head(self.advance(self._stock.target_embedding(tokens)))

    def keep(self, rows: torch.Tensor | slice) -> None:
        self._state, self.fed = self._state[rows], self.fed[rows]
        self._memory, self._absent = self._memory[rows], self._absent[rows]


def _step(
    stock: Any, cells: nn.ModuleList, below: torch.Tensor, state: torch.Tensor
) -> torch.Tensor:
    """A state [rows, 2 * layers, width] holds each layer's output and then its cell."""
    before, after = state.unbind(1), list[torch.Tensor]()
    for layer, cell in enumerate(cells):
        after += cell(below, before[2 * layer : 2 * layer + 2])
        if layer + 1 < len(cells):
            below = dropout(after[-2], stock.config.dropout, stock.training)
    return torch.stack(after, 1)


def _by_time(ids: Ragged) -> tuple[np.ndarray, list[int]]:
    """The flat places by step in time, longest sentence first; and how many each step has."""
    places = np.lexsort([-ids.lengths[ids.rows], ids.positions])
    return places, np.bincount(ids.positions).tolist()
