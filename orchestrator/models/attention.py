"""Attention over examples that lie end to end in one row, for transformers' AttentionInterface."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

PACKED = "samestep_packed"


def use_attention(model: Any, name: str) -> None:
    """With `PACKED`, `model` needs the keyword `example_lengths`, and builds no attention mask."""
    transformers.AttentionInterface.register(PACKED, packed_attention)
    model.set_attn_implementation(name)


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, head width], as are key and value
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    example_lengths: Sequence[int],
    source_lengths: Sequence[int] | None = None,  # in a decoder that attends to an encoder
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Neighbours of equal length are a rectangle as they lie, so nothing is padded or gathered."""
    if query.is_cpu:
        # On rectangles this small, the CPU's bf16 kernel takes twice as long as its fp32 one.
        query, key, value = query.float(), key.float(), value.float()
    causal = getattr(module, "is_causal", False)
    key_lengths = example_lengths if causal or source_lengths is None else source_lengths
    pairs = groupby(zip(example_lengths, key_lengths, strict=True))
    counts, shapes = zip(*((len(list(run)), shape) for shape, run in pairs), strict=True)
    queries, keys = zip(*shapes, strict=True)
    band = _band(max(example_lengths), sliding_window, query.device)
    options: dict[str, Any] = {"scale": scaling, "enable_gqa": key.shape[1] < query.shape[1]}

    outputs = []
    sides = ((query, queries), (key, keys), (value, keys))
    with torch.autocast("cpu", enabled=False):
        for q, k, v in zip(*(_rectangles(*side, counts) for side in sides), strict=True):
            mask = None if band is None else band[: q.shape[2], : q.shape[2]]
            attended = scaled_dot_product_attention(q, k, v, mask, dropout, causal, **options)
            outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None], None  # [1, tokens, heads, head width]


def _rectangles(
    states: torch.Tensor, lengths: Sequence[int], counts: Sequence[int]
) -> list[torch.Tensor]:
    """[1, heads, tokens, head width] -> for each run, [count, heads, length, head width]"""
    shapes = list(zip(counts, lengths, strict=True))
    # One split, as each slice would make a gradient of the whole tensor's size.
    runs = states.squeeze(0).transpose(0, 1).split([count * length for count, length in shapes])
    return [
        run.unflatten(0, shape).transpose(1, 2) for run, shape in zip(runs, shapes, strict=True)
    ]


def _band(length: int, window: int | None, device: torch.device) -> torch.Tensor | None:
    """Which pairs of positions are less than `window` apart; None if all are."""
    if window is None or length <= window:
        return None
    return (
        torch.ones(length, length, dtype=torch.bool, device=device)
        .triu(1 - window)
        .tril(window - 1)
    )
