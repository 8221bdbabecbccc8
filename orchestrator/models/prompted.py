"""A masked language model as a classifier: soft tokens in, and the verbalizer's words out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

from orchestrator.models.masked import MaskedLanguageModel
from pipelines.ragged import Ragged
from pipelines.tokenization import Tokenizer


class PromptedModel(MaskedLanguageModel):
    def __init__(
        self, stock: Any, tokenizer: Tokenizer, words: Sequence[Sequence[int]], soft_tokens: int
    ) -> None:
        """`words` are the token ids for each label."""
        super().__init__(stock)
        self._mask, self._first_soft = tokenizer.roles["mask"], tokenizer.size
        self._words = Ragged.from_lists(words)
        # They start as words, so that the first steps see inputs of a kind that the model knows.
        drawn = torch.randperm(len(tokenizer.ordinary_ids)).numpy()
        starts = self.tensor(np.resize(tokenizer.ordinary_ids[drawn], soft_tokens))
        vectors = stock.get_input_embeddings()(starts).detach()
        self.soft = torch.nn.Parameter(vectors) if soft_tokens else None

    def forward(self, ids: Ragged, types: np.ndarray) -> torch.Tensor:  # type: ignore[override]
        """Logits [examples, labels]: for each label, the mean of its words' at the mask."""
        return self._at(ids, np.flatnonzero(ids.values == self._mask), types)

    def probe(self, ids: Ragged, types: np.ndarray) -> torch.Tensor:
        return self._at(ids, np.arange(0, len(ids.values), 3), types)

    def inputs(self, ids: np.ndarray, types: np.ndarray | None) -> dict[str, torch.Tensor]:
        if self.soft is None:
            return super().inputs(ids, types)
        is_soft = ids >= self._first_soft
        inputs = super().inputs(np.where(is_soft, self._mask, ids), types)
        vectors = self.stock.get_input_embeddings()(inputs.pop("input_ids"))
        places = tuple(map(self.tensor, np.nonzero(is_soft)))
        soft = self.soft.index_select(0, self.tensor(ids[is_soft] - self._first_soft))
        return inputs | {"inputs_embeds": vectors.index_put(places, soft)}

    def _at(self, ids: Ragged, places: np.ndarray, types: np.ndarray) -> torch.Tensor:
        words = self.tensor(self._words.values)
        if self.packed:
            features, head = self.features(ids, places, types), self.stock.get_output_embeddings()
            bias = None if head.bias is None else head.bias.index_select(0, words)
            # Trained logits are large and their differences small, which bf16 would round away.
            with torch.autocast(self.device.type, enabled=False):
                logits = linear(features.float(), head.weight.index_select(0, words), bias)
        else:
            logits = super().forward(ids, places, types).index_select(1, words).float()
        by_label = logits.split(self._words.lengths.tolist(), dim=1)
        return torch.stack([each.mean(1) for each in by_label], dim=1)
