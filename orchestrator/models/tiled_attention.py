"""Triton kernels for self-attention within packed examples. Importing this needs Triton.

FlashAttention gives each example tiles of 128 tokens of its own, which short examples and narrow
windows leave mostly empty. Here a tile is any run of the packed row, across examples, and it visits
only the keys that one of its tokens sees. The softmax is FlashAttention's online one, in base 2.

Queries, keys, values and their gradients are [tokens, heads, head width]. `bounds` is [tokens, 2]:
where each token's example starts and stops. A query sees `back` keys before it, and `ahead` after.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

_LOG2_E = tl.constexpr(math.log2(math.e))
# A program owns OWN tokens, and meets OTHER tokens at a time. These were the fastest on an H100.
_TILES = {"OWN": 64, "OTHER": 32, "num_warps": 4, "num_stages": 3}


@triton.jit
def _load(states, stride, head, first, tokens, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """[COUNT, WIDTH] of one head, from the token `first` on."""
    rows = tl.arange(0, COUNT)[:, None]
    start = states + tl.cast(first, tl.int64) * stride + head * WIDTH
    places = rows * stride + tl.arange(0, WIDTH)[None, :]
    return tl.load(start + places, mask=first + rows < tokens, other=0.0)


@triton.jit
def _store(states, tile, stride, head, first, tokens, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.arange(0, COUNT)[:, None]
    start = states + tl.cast(first, tl.int64) * stride + head * WIDTH
    places = rows * stride + tl.arange(0, WIDTH)[None, :]
    tl.store(start + places, tile.to(states.dtype.element_ty), mask=first + rows < tokens)


@triton.jit
def _spans(bounds, first, tokens, back, ahead, COUNT: tl.constexpr):
    """For each token of a tile, the first token that it meets, and the one after its last."""
    own = tl.minimum(first + tl.arange(0, COUNT), tokens - 1)
    starts = tl.maximum(tl.load(bounds + 2 * own), own - back)
    stops = tl.minimum(tl.load(bounds + 2 * own + 1), own + ahead + 1)
    return starts, stops


@triton.jit
def _scores(own, others, first, starts, stops, scale, OTHER: tl.constexpr):
    """[OWN, OTHER], in base 2, with -inf where two tokens do not meet."""
    columns = first + tl.arange(0, OTHER)[None, :]
    meet = (columns >= starts[:, None]) & (columns < stops[:, None])
    return tl.where(meet, tl.dot(own, tl.trans(others)) * (scale * _LOG2_E), float("-inf"))


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    query, key, value, bounds, output, logsumexp,
    tokens, q_stride, k_stride, v_stride, back, ahead,
    SCALE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) % HEADS
    first = tl.program_id(0) // HEADS * OWN
    starts, stops = _spans(bounds, first, tokens, back, ahead, OWN)
    q = _load(query, q_stride, head, first, tokens, OWN, WIDTH)

    highest = tl.full([OWN], -1e30, tl.float32)  # finite, as a query may see no key of a tile
    total = tl.zeros([OWN], tl.float32)
    attended = tl.zeros([OWN, WIDTH], tl.float32)
    for other in range(tl.min(starts), tl.max(stops), OTHER):
        k = _load(key, k_stride, head // GROUP, other, tokens, OTHER, WIDTH)
        v = _load(value, v_stride, head // GROUP, other, tokens, OTHER, WIDTH)
        scores = _scores(q, k, other, starts, stops, SCALE, OTHER)
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - raised[:, None])
        shrink = tl.exp2(highest - raised)
        total = total * shrink + tl.sum(weights, 1)
        attended = tl.dot(weights.to(v.dtype), v, attended * shrink[:, None])
        highest = raised

    _store(output, attended / total[:, None], HEADS * WIDTH, head, first, tokens, OWN, WIDTH)
    own = first + tl.arange(0, OWN)
    tl.store(logsumexp + head * tokens + own, highest + tl.log2(total), mask=own < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _backward_to_queries(
    query, key, value, bounds, output, logsumexp, grad_output, means, grad_query,
    tokens, q_stride, k_stride, v_stride, back, ahead,
    SCALE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
):  # fmt: skip
    """Also writes `means`: what softmax's gradient takes from each query's row."""
    head = tl.program_id(0) % HEADS
    first = tl.program_id(0) // HEADS * OWN
    starts, stops = _spans(bounds, first, tokens, back, ahead, OWN)
    q = _load(query, q_stride, head, first, tokens, OWN, WIDTH)
    attended = _load(output, HEADS * WIDTH, head, first, tokens, OWN, WIDTH)
    grad_attended = _load(grad_output, HEADS * WIDTH, head, first, tokens, OWN, WIDTH)
    own = first + tl.arange(0, OWN)
    normalizer = tl.load(logsumexp + head * tokens + own, mask=own < tokens, other=0.0)
    mean = tl.sum(attended.to(tl.float32) * grad_attended.to(tl.float32), 1)
    tl.store(means + head * tokens + own, mean, mask=own < tokens)

    grad_q = tl.zeros([OWN, WIDTH], tl.float32)
    for other in range(tl.min(starts), tl.max(stops), OTHER):
        k = _load(key, k_stride, head // GROUP, other, tokens, OTHER, WIDTH)
        v = _load(value, v_stride, head // GROUP, other, tokens, OTHER, WIDTH)
        weights = tl.exp2(_scores(q, k, other, starts, stops, SCALE, OTHER) - normalizer[:, None])
        grad_scores = weights * (tl.dot(grad_attended, tl.trans(v)) - mean[:, None])
        grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q)
    grad_q *= SCALE
    _store(grad_query, grad_q, HEADS * WIDTH, head, first, tokens, OWN, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _backward_to_keys(
    query, key, value, bounds, logsumexp, grad_output, means, grad_key, grad_value,
    tokens, q_stride, k_stride, v_stride, back, ahead,
    SCALE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
):  # fmt: skip
    """A program owns keys, so scores are [keys, queries], and `back` and `ahead` change places."""
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    key_head = tl.program_id(0) % KEY_HEADS
    first = tl.program_id(0) // KEY_HEADS * OWN
    starts, stops = _spans(bounds, first, tokens, ahead, back, OWN)
    k = _load(key, k_stride, key_head, first, tokens, OWN, WIDTH)
    v = _load(value, v_stride, key_head, first, tokens, OWN, WIDTH)

    grad_k = tl.zeros([OWN, WIDTH], tl.float32)
    grad_v = tl.zeros([OWN, WIDTH], tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        for other in range(tl.min(starts), tl.max(stops), OTHER):
            q = _load(query, q_stride, head, other, tokens, OTHER, WIDTH)
            grad_attended = _load(grad_output, HEADS * WIDTH, head, other, tokens, OTHER, WIDTH)
            asking = other + tl.arange(0, OTHER)
            normalizer = tl.load(logsumexp + head * tokens + asking, asking < tokens, other=0.0)
            mean = tl.load(means + head * tokens + asking, asking < tokens, other=0.0)
            scores = _scores(k, q, other, starts, stops, SCALE, OTHER)
            weights = tl.exp2(scores - normalizer[None, :])
            grad_v = tl.dot(weights.to(v.dtype), grad_attended, grad_v)
            grad_scores = weights * (tl.dot(v, tl.trans(grad_attended)) - mean[None, :])
            grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k)
    grad_k *= SCALE
    _store(grad_key, grad_k, KEY_HEADS * WIDTH, key_head, first, tokens, OWN, WIDTH)
    _store(grad_value, grad_v, KEY_HEADS * WIDTH, key_head, first, tokens, OWN, WIDTH)


def _launch(
    kernel: Any,
    owned_heads: int,
    tensors: tuple[torch.Tensor, ...],  # the first three are the queries, keys and values
    back: int,
    ahead: int,
    scale: float,
) -> None:
    tokens, heads, width = tensors[0].shape
    programs = triton.cdiv(tokens, _TILES["OWN"]) * owned_heads
    kernel[(programs,)](
        *tensors,
        tokens,
        *(states.stride(0) for states in tensors[:3]),
        back,
        ahead,
        SCALE=scale,
        HEADS=heads,
        GROUP=heads // tensors[1].shape[1],
        WIDTH=width,
        **_TILES,
    )


def _with_adjacent_heads(states: torch.Tensor) -> torch.Tensor:
    """Only the tokens may have a stride, as those of a slice of one joint projection do."""
    return states if states[:1].is_contiguous() else states.contiguous()


@torch.library.custom_op("samestep::tiled_attention", mutates_args=())
def tiled_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bounds: torch.Tensor,
    back: int,
    ahead: int,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The attended values, and what the backward pass needs of the softmax."""
    output, logsumexp = _empty_results(query)
    tensors = *map(_with_adjacent_heads, (query, key, value)), bounds, output, logsumexp
    _launch(_forward, query.shape[1], tensors, back, ahead, scale)
    return output, logsumexp


@torch.library.custom_op("samestep::tiled_attention_backward", mutates_args=())
def _gradients(
    grad_output: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bounds: torch.Tensor,
    output: torch.Tensor,
    logsumexp: torch.Tensor,
    back: int,
    ahead: int,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    grad_query, grad_key, grad_value = _empty_gradients(grad_output, query, key, value)
    inputs = *map(_with_adjacent_heads, (query, key, value)), bounds
    shared = logsumexp, grad_output.contiguous(), torch.empty_like(logsumexp)
    tensors = *inputs, output, *shared, grad_query
    _launch(_backward_to_queries, query.shape[1], tensors, back, ahead, scale)
    tensors = *inputs, *shared, grad_key, grad_value
    _launch(_backward_to_keys, key.shape[1], tensors, back, ahead, scale)
    return grad_query, grad_key, grad_value


@tiled_attention.register_fake
def _empty_results(query: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, heads, _width = query.shape
    return query.new_empty(query.shape), query.new_empty((heads, tokens), dtype=torch.float32)


@_gradients.register_fake
def _empty_gradients(grad_output: torch.Tensor, *inputs: Any) -> tuple[torch.Tensor, ...]:
    return tuple(states.new_empty(states.shape) for states in inputs[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.settings = inputs[4:]


def _backward(ctx: Any, grad_output: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
    return *_gradients(grad_output, *ctx.saved_tensors, *ctx.settings), None, None, None, None


tiled_attention.register_autograd(_backward, setup_context=_save)
