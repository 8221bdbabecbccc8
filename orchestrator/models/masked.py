"""A stock masked language model, asked only about the positions that matter."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy, gelu

from orchestrator.models.chunked_loss import chunked_cross_entropy
from orchestrator.models.encoders import Encoder
from pipelines.ragged import Ragged

# What each architecture does between its last layer and its projection onto the vocabulary.
_TRANSFORMS: dict[str, Callable[[Any, torch.Tensor], torch.Tensor]] = {
    "albert": lambda m, x: (head := m.predictions).LayerNorm(head.activation(head.dense(x))),
    "bert": lambda m, x: m.cls.predictions.transform(x),
    "modernbert": lambda m, x: m.head(x),
    "roberta": lambda m, x: m.lm_head.layer_norm(gelu(m.lm_head.dense(x))),
}


class MaskedLanguageModel(Encoder):
    def forward(
        self, ids: Ragged, places: np.ndarray, types: np.ndarray | None = None
    ) -> torch.Tensor:
        """Logits [places, vocabulary] at some of the flat places in `ids`, which ascend."""
        if self.packed:
            return self.stock.get_output_embeddings()(self.features(ids, places, types))
        return torch.cat(
            [
                logits[:, : cells.shape[1]]
                .flatten(0, 1)
                .index_select(0, self.tensor(np.flatnonzero(np.isin(cells, places))))
                for logits, cells in self.padded(ids, types)
            ]
        )

    def features(self, ids: Ragged, places: np.ndarray, types: np.ndarray | None) -> torch.Tensor:
        """What the projection takes [places, width], on the unpadded path."""
        return _TRANSFORMS[self.stock.config.model_type](
            self.stock, self.hidden(ids, places, types)
        )

    def loss(self, ids: Ragged, places: np.ndarray, labels: torch.Tensor) -> torch.Tensor:
        """The sum over the places."""
        if not self.packed:
            return cross_entropy(self(ids, places), labels, reduction="sum")
        head = self.stock.get_output_embeddings()
        features = self.features(ids, places, None)
        return chunked_cross_entropy(features, head.weight, head.bias, labels, softmax=self.softmax)

    def probe(self, ids: Ragged, types: np.ndarray) -> torch.Tensor:
        return self(ids, np.arange(0, len(ids.values), 3), types)
