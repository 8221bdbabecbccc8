"""A stock sequence classifier."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from orchestrator.models.encoders import Encoder
from orchestrator.models.weights import label_layer
from pipelines.ragged import Ragged

# From one state for each example [examples, width] to its logits.
_HEADS: dict[str, Callable[[Any, torch.Tensor], torch.Tensor]] = {
    "albert": lambda m, x: m.classifier(m.dropout(m.albert.pooler_activation(m.albert.pooler(x)))),
    "bert": lambda m, x: m.classifier(m.dropout(m.bert.pooler(x[:, None]))),
    "modernbert": lambda m, x: m.classifier(m.drop(m.head(x))),
    "roberta": lambda m, x: m.classifier(x[:, None]),
}


class Classifier(Encoder):
    def forward(self, ids: Ragged, types: np.ndarray) -> torch.Tensor:
        """Logits [examples, labels]."""
        if not self.packed:
            return torch.cat([logits for logits, _ in self.padded(ids, types)])
        config = self.stock.config
        if config.model_type == "modernbert" and config.classifier_pooling == "mean":
            hidden = self.hidden(ids, np.arange(len(ids.values)), types)
            pooled = torch.stack([states.mean(0) for states in hidden.split(ids.lengths.tolist())])
        else:
            pooled = self.hidden(ids, ids.offsets[:-1], types)
        return _HEADS[config.model_type](self.stock, pooled)

    def probe(self, ids: Ragged, types: np.ndarray) -> torch.Tensor:
        return self(ids, types)

    @torch.no_grad()
    def reorder_labels(self, order: list[int]) -> None:
        """Label i takes the row of the head that label `order[i]` had."""
        _, last = label_layer(self.stock)
        for weights in last.parameters():
            weights.copy_(weights[order])
