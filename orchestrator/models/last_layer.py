"""An encoder's last layer, computed only at the places that its head reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from orchestrator.models import attention
from orchestrator.models.attention import Packing


@dataclass(frozen=True)
class Wanted:
    places: torch.Tensor  # flat and ascending
    packing: Packing  # of those places among the examples


def narrow_last_layer(encoder: Any) -> bool:
    """If it can, makes `encoder` take the keyword `wanted`, and give the states only there."""
    match encoder.config.model_type:
        case "bert" | "roberta" if not encoder.config.is_decoder:
            layer, narrow = encoder.encoder.layer[-1], _bert
        case "modernbert":
            layer, narrow = encoder.layers[-1], _modernbert
        case _:
            return False
    layer.forward = partial(_forward, layer, narrow)
    return True


def _forward(
    layer: Any,
    narrow: Callable[..., torch.Tensor],
    states: torch.Tensor,  # [1, tokens, width]
    *others: Any,
    wanted: Wanted | None = None,
    **keywords: Any,
) -> torch.Tensor:
    if wanted is None:
        return type(layer).forward(layer, states, *others, **keywords)
    return narrow(layer, states, wanted, **keywords)


def _bert(
    layer: Any, states: torch.Tensor, wanted: Wanted, *, examples: Packing, **_: Any
) -> torch.Tensor:
    """Every token is a key, but only those wanted ask."""
    own, kept = layer.attention.self, states.index_select(1, wanted.places)
    projected = own.query(kept), own.key(states), own.value(states)
    query, key, value = (
        x.unflatten(2, (own.num_attention_heads, -1)).transpose(1, 2) for x in projected
    )
    attended, _weights = attention.packed_attention(
        *(own, query, key, value, None),
        examples=wanted.packing,
        sources=examples,
        dropout=own.dropout.p if own.training else 0.0,
    )
    return layer.feed_forward_chunk(layer.attention.output(attended.flatten(2), kept))


def _modernbert(layer: Any, states: torch.Tensor, wanted: Wanted, **keywords: Any) -> torch.Tensor:
    """Its attention stays whole, as no kernel has a window round scattered queries."""
    attended, _ = layer.attn(layer.attn_norm(states), **keywords)
    kept = (states + attended).index_select(1, wanted.places)
    return kept + layer.mlp(layer.mlp_norm(kept))
