"""Attention over examples that lie end to end in one row, for transformers' AttentionInterface."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from orchestrator.models.rectangle_attention import attend_in_rectangles

PACKED = "samestep_packed"


@dataclass(frozen=True)
class Packing:
    """Where the examples lie in the row."""

    lengths: np.ndarray  # [examples]
    offsets: torch.Tensor  # [examples + 1], in int32 and on the model's device
    longest: int


def use_attention(model: Any, name: str) -> None:
    """With `PACKED`, `model` needs the keyword `examples`, and builds no attention mask."""
    transformers.AttentionInterface.register(PACKED, packed_attention)
    model.set_attn_implementation(name)


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, head width], as are key and value
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    examples: Packing,
    sources: Packing | None = None,  # of the keys, if those are not the queries' own tokens
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Gives [1, tokens, heads, head width]. Tokens `sliding_window` apart do not see each other."""
    causal = getattr(module, "is_causal", False)
    keys = examples if causal or sources is None else sources
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if not has_flash(value):
        settings = (causal, sliding_window, scale, dropout)
        return attend_in_rectangles(q, k, v, examples, keys, *settings)[None], None
    reach = None if sliding_window is None else sliding_window - 1
    # `torch.nn.attention.varlen` calls this same kernel, but offers none of its dropout.
    attended, *_rest = torch.ops.aten._flash_attention_forward(
        *(q.to(v.dtype), k.to(v.dtype), v),  # Llama's rotation leaves those two in fp32.
        *(examples.offsets, keys.offsets, examples.longest, keys.longest),
        dropout_p=dropout,
        is_causal=causal,
        return_debug_mask=False,
        scale=scale,
        window_size_left=reach,
        window_size_right=reach,
    )
    return attended[None], None


def has_flash(value: torch.Tensor) -> bool:
    """The kernel needs Ampere or later, and with dropout's gradient heads of at most 192."""
    return (
        value.is_cuda
        and value.dtype == torch.bfloat16
        and value.shape[-1] in range(8, 193, 8)
        and torch.cuda.get_device_properties(value.device).major >= 8
    )
