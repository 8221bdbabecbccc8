"""Attention over examples that lie end to end in one row, for transformers' AttentionInterface."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

PACKED = "samestep_packed"


def use_packed_attention(model: Any) -> None:
    """From now on `model` needs the keyword `example_lengths`, and builds no attention mask."""
    transformers.AttentionInterface.register(PACKED, packed_attention)
    model.set_attn_implementation(PACKED)


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, head width], as are key and value
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    example_lengths: Sequence[int],
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Neighbours of equal length are a rectangle as they lie, so nothing is padded or gathered."""
    if query.is_cpu:
        # On rectangles this small, the CPU's bf16 kernel takes twice as long as its fp32 one.
        query, key, value = query.float(), key.float(), value.float()
    shapes = [(len(list(run)), length) for length, run in groupby(example_lengths)]
    sizes = [rows * length for rows, length in shapes]
    # One split, as each slice would make a gradient of the whole tensor's size.
    runs = (states[0].transpose(0, 1).split(sizes) for states in (query, key, value))
    band = _band(max(example_lengths), sliding_window, query.device)

    outputs = []
    for (rows, length), *states in zip(shapes, *runs, strict=True):
        # [rows * length, heads, head width] -> [rows, heads, length, head width]
        q, k, v = (state.unflatten(0, (rows, length)).transpose(1, 2) for state in states)
        mask = None if band is None else band[:length, :length]
        with torch.autocast("cpu", enabled=False):
            attended = scaled_dot_product_attention(q, k, v, mask, dropout, scale=scaling)
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None], None  # [1, tokens, heads, head width]


def _band(length: int, window: int | None, device: torch.device) -> torch.Tensor | None:
    """Which pairs of positions are less than `window` apart; None if all are."""
    if window is None or length <= window:
        return None
    return (
        torch.ones(length, length, dtype=torch.bool, device=device)
        .triu(1 - window)
        .tril(window - 1)
    )
