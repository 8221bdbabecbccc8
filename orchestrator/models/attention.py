"""Attention over examples that lie end to end in one row, for transformers' AttentionInterface."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from orchestrator.models.rectangle_attention import attend_in_rectangles

PACKED = "samestep_packed"
_LEAST_RECTANGLE_LENGTH = 256
_ANY_DISTANCE = 1 << 30
_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Packing:
    """Where the examples lie in the row."""

    lengths: np.ndarray  # [examples]
    offsets: torch.Tensor  # [examples + 1], in int32 and on the model's device
    longest: int
    is_rectangle: bool = False
    bounds: torch.Tensor | None = None  # [tokens, 2]: the offsets round each token's example


def is_rectangle(lengths: np.ndarray) -> bool:
    """Whether these examples suit cuDNN's attention, which on Hopper is the fastest by far.

    It needs equal lengths. It also takes 0.1 s to plan each new shape, so it gets only long
    examples of a round length: those that `data.max_length` has cut.
    """
    length = int(lengths[0])
    is_round = length >= _LEAST_RECTANGLE_LENGTH and length % _LEAST_RECTANGLE_LENGTH == 0
    return is_round and bool((lengths == length).all())


def without_cudnn_attention() -> AbstractContextManager[Any]:
    """torch prefers it, though padded batches and generation have a new shape in every call."""
    return sdpa_kernel(_ANY_SHAPE)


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

    q, k = q.to(v.dtype), k.to(v.dtype)  # Llama's rotation leaves those two in fp32.
    reach = None if sliding_window is None else sliding_window - 1
    if keys is examples and reach is None and examples.is_rectangle:
        attended = _in_one_rectangle(q, k, v, examples, causal, scale, dropout)
    elif keys is examples and not dropout and _suits_tiles(v, examples):
        back = _ANY_DISTANCE if reach is None else reach
        ahead = 0 if causal else back
        bounds = examples.bounds
        attended = torch.ops.samestep.tiled_attention(q, k, v, bounds, back, ahead, scale)[0]
    else:
        # `torch.nn.attention.varlen` calls this same kernel, but offers none of its dropout.
        attended = torch.ops.aten._flash_attention_forward(
            *(q, k, v, examples.offsets, keys.offsets, examples.longest, keys.longest),
            dropout_p=dropout,
            is_causal=causal,
            return_debug_mask=False,
            scale=scale,
            window_size_left=reach,
            window_size_right=reach,
        )[0]
    return attended[None], None


def _in_one_rectangle(
    query: torch.Tensor,  # [tokens, heads, head width], as are key, value and the result
    key: torch.Tensor,
    value: torch.Tensor,
    examples: Packing,
    causal: bool,
    scale: float,
    dropout: float,
) -> torch.Tensor:
    count = len(examples.offsets) - 1
    q, k, v = (states.unflatten(0, (count, -1)).transpose(1, 2) for states in (query, key, value))
    is_grouped = key.shape[1] != query.shape[1]
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *_ANY_SHAPE], set_priority=True):
        attended = scaled_dot_product_attention(
            q, k, v, None, dropout, causal, scale=scale, enable_gqa=is_grouped
        )
    return attended.transpose(1, 2).flatten(0, 1)


def _suits_tiles(value: torch.Tensor, examples: Packing) -> bool:
    """Only within a compiled layer, so that a machine without a compiler falls back with it."""
    return (
        torch.compiler.is_compiling()
        and examples.bounds is not None
        and value.shape[-1] in (16, 32, 64, 128)
    )


def has_flash(value: torch.Tensor) -> bool:
    """The kernel needs Ampere or later, and with dropout's gradient heads of at most 192."""
    return (
        value.is_cuda
        and value.dtype == torch.bfloat16
        and value.shape[-1] in range(8, 193, 8)
        and torch.cuda.get_device_properties(value.device).major >= 8
    )
